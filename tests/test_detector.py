import shutil

import numpy as np
from checkpoint_files import write_detr
from conftest import small

from carjax.data.loading import load_dataset
from carjax.jobs.boxes import with_detected_boxes
from carjax.models.detector import Detector, choose, needs_more_pixels


def test_sure_boxes_come_largest_first_and_only_once():
    boxes = np.array(
        [[0, 0, 0.2, 0.2], [0.3, 0.3, 0.9, 0.9], [0.31, 0.3, 0.9, 0.9], [0, 0.5, 0.2, 0.9]]
    )
    assert choose(boxes, np.array([0.9, 0.8, 0.95, 0.5])) == [2, 0]
    assert choose(boxes, np.full(4, 0.3)) == []


def test_half_of_a_car_is_not_another_car_but_a_distant_one_is():
    boxes = np.array([[0.1, 0.1, 0.7, 0.7], [0.1, 0.1, 0.4, 0.7], [0.6, 0.1, 0.7, 0.2]])
    assert choose(boxes, np.array([0.99, 0.8, 0.8])) == [0, 2]


def test_a_doubted_box_counts_if_it_fills_the_photo():
    assert choose(np.array([[0.02, 0.05, 0.97, 0.95]]), np.array([0.3])) == [0]


def test_only_a_close_up_with_no_car_in_doubt_is_left_at_the_coarse_pass():
    near, far, speck = [0.1, 0.1, 0.8, 0.8], [0.8, 0.1, 1, 0.2], [0.9, 0.1, 0.95, 0.15]

    def again(*cars):
        return needs_more_pixels(*map(np.array, zip(*cars, strict=True)))

    assert not again((near, 0.9), (far, 0.9), (speck, 0.65), (near, 0.65))
    assert again((near, 0.9), (far, 0.65))
    assert again((far, 0.9))
    assert again((near, 0.1))


def test_training_boxes_come_from_the_detector_once(photos, tmp_path, monkeypatch):
    (tmp_path / "cars/a").mkdir(parents=True)
    shutil.copy(photos[0], tmp_path / "cars/a")
    changes = {
        "data.root": tmp_path / "cars",
        "data.crop": "detector",
        "data.detector": write_detr(tmp_path / "detr"),
    }
    for _ in range(2):
        settings = small("custom", changes).data
        table = with_detected_boxes(load_dataset(settings), settings).table
        assert table.select("x1", "y1", "x2", "y2").rows() == [(80, 60, 240, 180)]
        monkeypatch.setattr(Detector, "__call__", None)
