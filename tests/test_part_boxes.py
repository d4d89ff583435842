import json
import shutil

import numpy as np
import polars as pl
import pytest
import scipy.io
from conftest import small
from PIL import Image

from carjax.data.loading import load_dataset
from carjax.data.part_boxes import box_array, part_names
from carjax.data.sources import read_source
from carjax.data.table import BOX
from carjax.errors import CarjaxError


def settings(root):
    return small("part_rcnn", {"data.root": root}).data


def write_coco(file, photos, boxes, size=(200, 100), name="a.jpg"):
    names = list(dict.fromkeys(name for name, _ in boxes))
    for folder in (file.parent, photos):
        folder.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (200, 100)).save(photos / name)
    content = {
        "images": [{"id": 7, "file_name": name, "width": size[0], "height": size[1]}],
        "categories": [{"id": n, "name": name} for n, name in enumerate(names)],
        "annotations": [
            {"image_id": 7, "category_id": names.index(name), "bbox": box, "segmentation": []}
            for name, box in boxes
        ],
    }
    file.write_text(json.dumps(content), "utf-8-sig")


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_cub_boxes_are_the_authors(real, tmp_path, line_end):
    root = shutil.copytree(real / "annotations/cub", tmp_path / "cub")
    for file in root.rglob("*.txt"):
        file.write_text(file.read_text(), newline=line_end)
    dataset = read_source(settings(root))
    assert (dataset.split_name, dataset.table["model"].n_unique()) == ("official", 200)
    parts = {(id, name): box for id, name, *box in dataset.parts["id", "name", *BOX].rows()}
    ours = {
        image.rpartition("/")[2]: [split, box, *(parts.get((id, p)) for p in ("head", "body"))]
        for id, image, split, *box in dataset.table["id", "image", "split", *BOX].rows()
    }
    theirs = {}
    for split in ("train", "test"):
        file = next((real / "annotations").rglob(f"bird_{split}.mat"))
        for bird in scipy.io.loadmat(file, simplify_cells=True)["data"]:
            boxes = [bird[key].tolist() for key in ("bbox", "head", "body")]
            theirs[bird["im"].rpartition("/")[2]] = [
                split,
                *(b if b[0] >= 0 else None for b in boxes),
            ]
    assert len(theirs) == 11_788
    assert ours == theirs


def test_the_real_car_parts(real):
    dataset = read_source(settings(real / "car_parts"))
    assert dataset.split_sizes() == {"train": 400, "test": 100}
    assert len(part_names(dataset)) == 18
    content = json.loads((real / "car_parts/train/annotations.json").read_text())
    (hood,) = (category["id"] for category in content["categories"] if category["name"] == "hood")
    listed = [a["bbox"] for a in content["annotations"] if a["category_id"] == hood]
    read = dataset.parts.filter(name="hood").join(dataset.rows("train"), "id", "semi")
    np.testing.assert_allclose(sorted(read["x2"]), sorted(x + w for x, _, w, _ in listed))


@pytest.mark.parametrize(
    ("file", "photos", "split"),
    [
        ("train/_annotations.coco.json", "train", "train"),
        ("valid/_annotations.coco.json", "valid", "val"),
        ("annotations/instances_val2017.json", "val2017", "val"),
        ("annotations/instances_Test.json", "images/Test", "test"),
        ("testset/annotations.json", "testset/JPEGImages", "test"),
        ("result.json", "images", "train"),
    ],
)
def test_coco_as_the_tools_lay_it_out(file, photos, split, tmp_path):
    write_coco(tmp_path / file, tmp_path / photos, [("Front-Bumper ", [20, 50.0, 80, 25])])
    assert read_source(settings(tmp_path)).split_sizes() == {split: 1}
    for root in (tmp_path, tmp_path / file):
        boxes = box_array(load_dataset(settings(root)), ("front_bumper", "hood"))
        np.testing.assert_allclose(boxes, [[[0, 0, 1, 1], [0.1, 0.5, 0.5, 0.75], [np.nan] * 4]])


def test_parts_are_the_largest_cars_and_the_largest_of_their_name(tmp_path):
    cars = [("Car", [0, 0, 40, 40]), ("Car", [100, 0, 100, 100])]
    parts = [("hood", [0, 0, 30, 30]), ("wheel", [100, 0, 5, 5]), ("wheel", [150, 50, 9, 9])]
    write_coco(tmp_path / "all.json", tmp_path, cars + parts)
    dataset = load_dataset(settings(tmp_path))
    assert dataset.table.select(BOX).row(0) == (100, 0, 200, 100)
    assert dataset.parts["name", *BOX].rows() == [("wheel", 150, 50, 159, 59)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"size": (400, 200)}, "resized or turned"),
        ({"boxes": [("hood", [1, 2])]}, "not valid COCO"),
        ({"boxes": [("hood", None)]}, "not valid COCO"),
        ({"boxes": [("hood", [1, 2, float("nan"), 4])]}, "no bbox"),
        ({"boxes": [("hood", [9, 9, -3, -4])]}, "no bbox"),
    ],
)
def test_boxes_that_cannot_be_right_are_refused(changes, message, tmp_path):
    write_coco(tmp_path / "all.json", tmp_path, **{"boxes": [("hood", [1, 2, 3, 4])]} | changes)
    with pytest.raises(CarjaxError, match=message):
        box_array(load_dataset(settings(tmp_path)), ("hood",))


def test_the_samples_lights_are_where_its_boxes_say():
    dataset = read_source(settings(None))
    assert dataset.synthetic
    boxes = dataset.parts.join(dataset.table.select("id", "image"), "id")
    for image, *box in boxes.filter(name="back_left_light")["image", *BOX].rows()[:20]:
        red, green, _ = np.asarray(Image.open(image).crop(box), int).T
        assert (red > green + 60).any()
    across = boxes.pivot("name", index="id", values="x1")
    seen_from_ahead = across.filter(pl.col("front_bumper").is_not_null()).drop_nulls(
        ["front_left_light", "front_right_light"]
    )
    assert len(seen_from_ahead) > 20
    assert (seen_from_ahead["front_left_light"] > seen_from_ahead["front_right_light"]).all()
