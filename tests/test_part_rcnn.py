import json
import shutil

import numpy as np
import polars as pl
import pytest
from conftest import QUICK, small
from PIL import Image

import carjax
from carjax.config.defaults import CONSTRAINTS
from carjax.data.sources import read_source
from carjax.data.table import BOX
from carjax.errors import CarjaxError
from carjax.jobs.sweep import named_sweep
from carjax.models.boxes import iou

SETTINGS = QUICK | {"model.image_size": 64, "train.epochs": 15, "eval.every": 15}


@pytest.fixture(scope="module")
def part_run(tmp_path_factory):
    config = small("part_rcnn", SETTINGS | {"eval.report": True})
    return carjax.train(config, tmp_path_factory.mktemp("parts"))


@pytest.fixture(scope="module")
def tested():
    dataset = read_source(small("part_rcnn").data)
    return dataset.with_table(dataset.rows("test"))


@pytest.fixture(scope="module")
def cars(part_run, tested):
    return [record["cars"][0] for record in carjax.load(part_run).predict(tested.table["image"])]


def test_even_an_untrained_backbone_learns_the_drawn_parts(part_run):
    metrics = part_run.metrics
    for constraint in CONSTRAINTS:
        assert metrics[f"parts/{constraint}/pcp"] > 0.08
        assert metrics[f"parts/{constraint}/object/pcp"] > 0.8
        assert metrics[f"parts/given_box/{constraint}/object/pcp"] == 1
        assert f"val/parts/{constraint}/false_detections" in metrics
    assert metrics["parts/proposals/recall_50"] > metrics["parts/proposals/recall_70"] > 0
    assert {"test/year/top1", "without_parts/year/top1", "val/without_parts/year/top1"} < {*metrics}
    assert "Detected parts" in (part_run.workdir / "report.html").read_text()


def test_the_figures_are_those_of_predicts_boxes(part_run, tested, cars):
    truth = {(id, name): box for id, name, *box in tested.parts["id", "name", *BOX].rows()}
    rates = []
    for name in tested.parts["name"].unique():
        hits, false = [], []
        for id, car in zip(tested.table["id"], cars, strict=True):
            found = np.array([part["box"] for part in car["parts"] if part["name"] == name])
            if (id, name) in truth:
                hits.append(len(found) and iou(found[0], np.array(truth[id, name])) >= 0.5)
            else:
                false.append(len(found))
        rates.append([np.mean(hits), np.mean(false)])
    reported = [part_run.metrics[f"parts/neighbors/{n}"] for n in ("pcp", "false_detections")]
    np.testing.assert_allclose(np.mean(rates, 0), reported, atol=0.01)
    written = pl.read_csv(part_run.workdir / "predictions.csv")
    assert [car["model"]["label"] for car in cars] == written["predicted_model"].to_list()
    np.testing.assert_allclose([car["box"][2] for car in cars], written["object_x2"], atol=0.2)


def test_the_commands_print_draw_and_embed_parts(part_run, tested, cars, cli, tmp_path):
    photo, car = next(
        (p, c) for p, c in zip(tested.table["image"], cars, strict=True) if c["parts"]
    )
    name, run = car["parts"][0]["name"], ("--run", part_run.workdir)
    (bad := tmp_path / "bad.jpg").write_text("no photo")
    status, output, _ = cli("predict", *run, "--json", "--draw", tmp_path, photo, bad)
    record, failure = map(json.loads, output.splitlines())
    assert (status, record["cars"], "error" in failure) == (1, [car], True)
    bare = carjax.draw(photo, [car | {"parts": []}])
    assert abs(np.asarray(Image.open(record["drawn"]), int) - bare).max() > 100
    assert name in cli("predict", *run, photo)[1]
    assert pl.read_csv(cli("predict", *run, "--csv", photo)[1].encode())[name][0]
    assert cli("embed", *run, "--output", tmp_path / "x.npy", photo)[0] == 0
    assert np.load(tmp_path / "x.npy").shape == (1, 32 * 9)
    assert "part-based" in cli("verify", *run, photo, photo)[2]


def test_evaluating_a_saved_run_repeats_its_figures(part_run, tmp_path):
    metrics = carjax.evaluate(part_run, small("part_rcnn"), tmp_path).metrics
    for name in ("parts/mixture/pcp", "test/year/top5"):
        assert metrics[name] == part_run.metrics[name]


def test_detectors_serve_photos_that_have_no_parts(part_run, tested, cars, tmp_path):
    changes = SETTINGS | {"data.source": "compcars_surveillance"}
    with pytest.raises(CarjaxError, match="init_from"):
        carjax.train(small("part_rcnn", changes), tmp_path)
    run = carjax.train(small("part_rcnn", changes | {"init_from": part_run.workdir}), tmp_path)
    assert run.metrics["test/model/top5"] > 0.6
    assert not [name for name in run.metrics if name.startswith("parts/")]
    assert (
        carjax.load(run).predict(tested.table["image"][0])["cars"][0]["parts"] == cars[0]["parts"]
    )


@pytest.mark.slow
def test_the_sweep_trains_its_detectors_once_and_reports_again(part_run, cli, tmp_path):
    config = small("part_rcnn", SETTINGS | {"train.epochs": 1})
    points, _ = named_sweep("part_rcnn", "constraints", config)
    assert [point.get("init_from") for point in points] == [None, *["@0"] * 7]
    result = carjax.sweep(config, [points[0], points[-1]], tmp_path)
    assert (result.failures, result.table["test/model/top1"].count()) == ({}, 2)
    assert result.table["parts/neighbors/pcp"].n_unique() == 1
    table = (tmp_path / "sweep.csv").read_text()
    (tmp_path / "report.html").unlink()
    assert cli("report", tmp_path)[0] == 0
    assert (tmp_path / "sweep.csv").read_text() == table
    assert "parts.given_box" in (tmp_path / "report.html").read_text()


def test_a_run_resumes_after_its_detectors(part_run, tmp_path):
    workdir = shutil.copytree(part_run.workdir, tmp_path / "run")
    (workdir / "metrics.json").unlink()
    shutil.rmtree(workdir / "checkpoints/classifier")
    assert carjax.train(small("part_rcnn", SETTINGS), workdir).metrics == part_run.metrics


@pytest.mark.slow
def test_selective_search_and_a_tuned_backbone_on_parts_without_classes(sample, tmp_path):
    content = json.loads((sample / "part_boxes/test.json").read_text())
    content["images"] = [
        {"id": image["id"], "file_name": str(sample / "part_boxes" / image["file_name"])}
        for image in content["images"][:6]
    ]
    content["annotations"] = [a for a in content["annotations"] if a["image_id"] < 6]
    (file := tmp_path / "parts.json").write_text(json.dumps(content))
    changes = {"data.root": file, "model.image_size": 64, "parts.proposals": "selective_search"}
    run = carjax.train(small("part_rcnn:recipe=finetune", changes), tmp_path / "run")
    assert run.metrics["parts/proposals/object/recall_50"] == 1
    (car,) = carjax.load(run).predict(content["images"][0]["file_name"], detect=False)["cars"]
    assert (car["box"], set(car)) == ([0, 0, 320, 240], {"box", "parts"})
