"""`carjax export --format onnx`: the folder's files, run by ONNX Runtime, against carjax."""

import functools
import json
import runpy
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from checkpoint_files import write_detr, write_siglip
from PIL import Image

import carjax
from carjax import extras
from carjax.data.photo import Photo
from carjax.exporting.check import require_similar
from carjax.exporting.onnx_form import write_onnx_form
from carjax.models import detector, detr
from carjax.models.saved import SavedModel, Section
from carjax.onnx import arithmetic
from carjax.onnx.runtime import Session


@pytest.fixture(scope="module")
def small_detector(tmp_path_factory):
    """A shallow detector with two small shapes, since the real size takes a minute to check."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(detector, "SHAPES", np.array([(64, 32), (32, 64)]))
        patch.setattr(detr, "DetrSize", functools.partial(detr.DetrSize, resnet_depths=(1,)))
        yield str(write_detr(tmp_path_factory.mktemp("detector") / "detr"))


@pytest.fixture(scope="module")
def exported(run, small_detector, tmp_path_factory):
    return carjax.export(run, tmp_path_factory.mktemp("exported"), detector=small_detector)


def assert_same_answers(folder, predictor, photos):
    labels = json.loads((folder / "labels.json").read_bytes())
    crops = np.stack([Photo.open(photo).crop(predictor.embedder.cropper) for photo in photos])
    outputs = Session(folder / "model.onnx")(pixels=crops)
    records = predictor.predict(photos, detect=False, features=True, probabilities=True)
    assert labels == predictor.class_names
    for n, (car,) in enumerate(record["cars"] for record in records):
        np.testing.assert_allclose(outputs["features"][n], car["features"], atol=1e-4)
        for name in labels:
            np.testing.assert_allclose(outputs[name][n], car["probabilities"][name], atol=1e-4)
        assert car["name"].startswith(labels["model"][outputs["model/answer"][n]])
    return outputs, [record["cars"][0] for record in records]


def test_every_head_answers_as_in_carjax(exported, run, photos):
    outputs, cars = assert_same_answers(exported, carjax.load(run), photos[::60])
    speeds = [car["attributes"]["max_speed"]["value"] for car in cars]
    np.testing.assert_allclose(outputs["max_speed"], speeds, rtol=1e-4)
    np.testing.assert_allclose(outputs["familiarity"], [c["familiarity"] for c in cars], atol=1e-3)


def test_the_verifier_decides_as_in_carjax(exported, run, photos):
    predictor = carjax.load(run)
    first, second = predictor.embed([photos[0], photos[99]], detect=False)[:, None]
    verdict = predictor.verify(photos[0], photos[99], detect=False)
    outputs = Session(exported / "verifier.onnx")(first=first, second=second)
    outputs["threshold"] = json.loads((exported / "export.json").read_bytes())["verifier"][
        "threshold"
    ]
    for name in ("llr", "probability", "threshold"):
        assert outputs[name] == pytest.approx(verdict[name], abs=1e-3)


def test_the_example_needs_no_carjax_and_agrees_with_it(
    exported, run, small_detector, photos, tmp_path
):
    exif = Image.Exif()
    exif[0x0112] = 6  # It is stored on its side, as a phone does.
    Image.open(photos[0]).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    without_carjax = (
        "import runpy, sys; sys.modules.update(carjax=None, jax=None, onnx=None);"
        " sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    command = [sys.executable, "-c", without_carjax, exported / "example.py", tmp_path / "a.png"]
    (theirs,) = json.loads(subprocess.check_output(command))["cars"]
    (ours,) = carjax.load(run, detector=small_detector).predict(tmp_path / "a.png")["cars"]
    assert theirs["box"] == ours["box"]
    assert theirs["year"]["label"] == ours["name"]
    assert theirs["year"]["probability"] == pytest.approx(ours["year"]["probability"], abs=1e-3)


def test_the_example_keeps_the_boxes_that_carjax_keeps(exported):
    detect = runpy.run_path(str(exported / "example.py"))["detect"]
    rng = np.random.default_rng(0)
    for _ in range(30):
        boxes = np.sort(rng.beta(0.5, 0.5, (40, 2, 2)), 1).reshape(40, 4)
        scores = rng.uniform(size=40)
        detect.__globals__["run"] = lambda *_, b=boxes, s=scores, **__: {
            "boxes": [b],
            "scores": [s],
        }
        assert (
            detect(Image.new("RGB", (9, 9))).tolist()
            == boxes[detector.choose(boxes, scores)].tolist()
        )


def test_the_detectors_shapes_share_one_file_of_weights(exported):
    sizes = sorted(file.stat().st_size for file in exported.glob("detector*"))
    assert len(sizes) == 3 and sizes[1] < sizes[2] / 4


@pytest.mark.parametrize("options", [{}, {"labels": ["Audi A4", "Rover 25"]}], ids=str)
def test_zero_shot_exports(options, photos, tmp_path):
    options = options | {"backbone": str(write_siglip(tmp_path / "siglip"))}
    folder = carjax.export(None, tmp_path / "out", detector=None, **options)
    assert_same_answers(folder, carjax.load(**options, precision="float32"), photos[:2])
    assert not list(folder.glob("[dv]*.onnx"))
    assert str(tmp_path) not in (folder / "README.md").read_text("utf-8")


def test_a_wrong_graph_is_not_written(run, cli, tmp_path, monkeypatch):
    monkeypatch.setitem(arithmetic.ELEMENTWISE, "exp", "Sigmoid")
    status, _, errors = cli(
        "export", "--run", run.workdir, "--no-detect", "--output", tmp_path / "a"
    )
    assert status == 1 and "of model.onnx differs from carjax's" in errors
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("row", [[1, 0.3], [np.nan, 0]])
def test_int8_that_moves_the_features_is_refused(row):
    require_similar(np.array([[1, 0.1]]), np.array([[1.0, 0]]), "int8")
    with pytest.raises(carjax.CarjaxError, match="needs --precision float32"):
        require_similar(np.array([[1, 0], row]), np.array([[1.0, 0]] * 2), "int8")


def test_a_part_based_model_is_refused(run, tmp_path):
    predictor = carjax.load(run)
    predictor.model = replace(SavedModel.load(run.workdir), parts=Section({}, {}))
    with pytest.raises(carjax.CarjaxError, match="--format carjax"):
        write_onnx_form(predictor, tmp_path, "float32", None)


def test_a_missing_extra_is_named(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    assert 'pip install ".[export]"' in cli("export", "--output", tmp_path)[2]
