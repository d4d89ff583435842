import csv
import io
import itertools
import json
import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from conftest import small
from PIL import Image

import carjax
from carjax import CarjaxError
from carjax.evaluators.calibration import sharpened
from carjax.inference.embedder import NO_CAR, Embedder, embed_largest
from carjax.inference.recognizer import Recognizer


class SceneDetector:
    """Finds as many cars as the photo's width leaves over from 100."""

    key = "scene"

    def find(self, photo):
        boxes = [[10 * n, 0, 90, 80] for n in range(photo.width % 100)]
        return np.array(boxes, float).reshape(-1, 4), np.ones(len(boxes))


@pytest.fixture(scope="module")
def model(run):
    return carjax.load(run)


@pytest.fixture
def folder(photos, tmp_path):
    (tmp_path / "cars").mkdir()
    for n, photo in enumerate(photos[::70]):
        shutil.copy(photo, tmp_path / f"cars/{n:02}.jpg")
    return tmp_path / "cars"


def test_one_answer_alone_in_a_batch_and_in_evaluation(sample, tmp_path):
    changes = {"data.crop": "none", "verifier.enabled": False, "train.refit": False}
    run = carjax.train(small(changes=changes), tmp_path)
    rows, model = (
        pl.read_csv(tmp_path / "predictions.csv", infer_schema=False)[::7],
        carjax.load(run),
    )
    paths = [sample / "data" / image for image in rows["image"]]
    for row, path, record in zip(
        rows.to_dicts(), paths, model.predict(paths, detect=False), strict=True
    ):
        assert model.predict(path, detect=False) == record
        (car,) = record["cars"]
        assert car["name"] == " ".join(
            row[f"predicted_{level}"] for level in ("make", "model", "year")
        )
        assert car["year"]["probability"] == pytest.approx(float(row["year_probability"]), abs=1e-5)
        assert car["attributes"]["max_speed"]["value"] == pytest.approx(
            float(row["predicted_max_speed"]), abs=0.02
        )
        assert car["box"] == [0, 0, 320, 240]


def test_paths_images_and_arrays_are_the_same_photo(model, photos, tmp_path):
    (image := Image.open(photos[0])).save(tmp_path / "car.png")
    array = np.asarray(image)
    features = model.embed(
        [tmp_path / "car.png", image, array, array / 255, array[None]], detect=False
    )
    np.testing.assert_array_equal(features, np.tile(features[0], (5, 1)))
    with pytest.raises(CarjaxError, match="height x width"):
        model.predict(array.transpose(2, 0, 1), detect=False)


def test_levels_are_trusted_only_as_deep_as_their_probability(model, photos):
    variables = model.model.variables
    surer = variables._replace(heads=sharpened(variables.heads, {"tree": 8}))
    model = Recognizer([replace(model.model, variables=surer, familiar_from=15)], "")
    cars = [record["cars"][0] for record in model.predict(photos[::9], detect=False)]
    assert len({car["level"] for car in cars}) > 1
    for car in cars:
        make, name, year = (car[level]["probability"] for level in ("make", "model", "year"))
        assert make + 1e-5 >= name >= year - 1e-5
        assert (car["level"] is None) == (make < 0.8)
        assert (car["level"] in ("model", "year")) == (name >= 0.8 and not car["unfamiliar"])


def test_each_car_of_each_photo_gets_its_own_crop_with_the_margin(run, photos, monkeypatch):
    model = carjax.load(run)
    monkeypatch.setattr(model, "_detector", SceneDetector())
    counts = [3, 0, 1, 7, 0, 2]
    scenes = [
        Image.open(photo).resize((100 + n, 100)) for photo, n in zip(photos, counts, strict=False)
    ]
    records = model.predict(scenes)
    assert [len(record["cars"]) for record in records] == counts
    crop = scenes[5].resize((32, 32), Image.Resampling.BILINEAR, (2, 0, 98, 88))
    assert records[5]["cars"][1]["year"] == model.predict(crop, detect=False)["cars"][0]["year"]
    with pytest.raises(CarjaxError, match="no car"):
        model.verify(scenes[0], scenes[1])


def test_an_endless_stream_is_answered_as_it_comes(model, photos):
    assert (
        len(list(itertools.islice(model.stream(itertools.cycle(photos), detect=False), 20))) == 20
    )


def test_a_bad_file_gets_its_own_line_and_a_failing_exit(run, folder, cli, tmp_path):
    (folder / "03.jpg").write_text("not a photo")
    command = ["predict", "--run", run.workdir, "--no-detect", folder, tmp_path / "absent.jpg"]
    status, output, _ = cli(*command, "--json", "--draw", tmp_path / "drawn")
    records = list(map(json.loads, output.splitlines()))
    assert status == 1
    assert [n for n, record in enumerate(records) if "error" in record] == [3, 11]
    assert Image.open(records[0]["drawn"]).size == (320, 240)
    rows = list(csv.DictReader(io.StringIO(cli(*command, "--csv")[1])))
    assert (rows[0]["model"], rows[11]["error"]) == (
        records[0]["cars"][0]["model"]["label"],
        "missing",
    )
    assert records[0]["cars"][0]["model"]["label"] in cli(*command)[1]


def test_embed_keeps_a_row_for_every_photo(run, model, folder, cli, tmp_path):
    expected = model.embed(folder, detect=False)
    expected[3] = np.nan
    (folder / "03.jpg").write_text("not a photo")
    for network in (["--run", run.workdir], ["--backbone", "tiny"]):
        status, _, errors = cli(
            "embed", *network, "--no-detect", "--output", tmp_path / "x.npy", folder
        )
        assert (status, "03.jpg" in errors) == (1, True)
        np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), expected)


def test_verify_is_symmetric_and_follows_the_rate_asked_for(run, model, photos, cli):
    command = ["verify", "--run", run.workdir, "--no-detect", "--json"]
    verdicts = [
        json.loads(cli(*command, *pair)[1]) for pair in itertools.permutations(photos[:300:299])
    ]
    assert verdicts[0] == verdicts[1]
    assert verdicts[0]["same"] == (verdicts[0]["llr"] > verdicts[0]["threshold"])
    strict, lax = (model.verify(photos[0], photos[0], False, rate) for rate in (0.02, 0.9))
    assert strict["threshold"] > lax["threshold"]
    assert lax["same"]


def test_search_ranks_by_the_verifier_and_embeds_only_what_changed(
    run, model, folder, photos, cli, monkeypatch
):
    command = [
        "search",
        "--run",
        run.workdir,
        "--gallery",
        folder,
        "--no-detect",
        "--json",
        "--top",
        99,
    ]
    matches = list(map(json.loads, cli(*command, photos[5])[1].splitlines()))
    scores = {str(path): model.verify(photos[5], path, False)["llr"] for path in folder.iterdir()}
    assert [match["image"] for match in matches] == sorted(scores, key=scores.get, reverse=True)
    assert {match["image"]: match["llr"] for match in matches} == pytest.approx(scores, abs=1e-3)
    shutil.copy(photos[5], folder / "04.jpg")
    (folder / "broken.jpg").touch()
    embedded, embed = [], Embedder.__call__
    monkeypatch.setattr(
        Embedder, "__call__", lambda self, crops: embedded.extend(crops) or embed(self, crops)
    )
    gallery = model.gallery(folder, detect=False)
    assert len(embedded) == 1
    found = {match["image"]: match["llr"] for match in model.search(photos[5], gallery, False, 99)}
    assert len(found) == 11
    assert found[str(folder / "04.jpg")] == pytest.approx(
        model.verify(photos[5], photos[5], False)["llr"], abs=1e-3
    )


def test_a_gallery_tries_an_unreadable_photo_again_but_remembers_one_with_no_car(
    model, folder, photos, monkeypatch
):
    locked, empty, asked = str(folder / "01.jpg"), str(folder / "02.jpg"), []
    faults = {locked: "not readable (permission denied)", empty: NO_CAR}

    def embed(images, *settings):
        asked.append(images)
        return ((name, faults.get(name, found)) for name, found in embed_largest(images, *settings))

    def searched():
        return {match["image"] for match in model.search(photos[5], folder, False, 99)}

    monkeypatch.setattr("carjax.inference.gallery.embed_largest", embed)
    assert searched() == set(map(str, folder.iterdir())) - {locked, empty}
    del faults[locked]
    assert searched() == set(map(str, folder.iterdir())) - {empty}
    assert asked[1] == [locked]


def test_a_color_run_on_the_same_backbone_shares_its_pass(run, photos, tmp_path):
    colors = carjax.train(small("color", {"train.refit": False}), tmp_path)
    both = carjax.load(run, colors)
    assert len(both.embedders) == 1
    (car,) = both.predict(photos[0], detect=False)["cars"]
    assert car["color"] == carjax.load(colors).predict(photos[0], detect=False)["cars"][0]["color"]
    assert "make" in car
    with pytest.raises(CarjaxError, match="no color head"):
        carjax.load(colors, run)


def test_no_model_a_damaged_one_and_a_newer_one_are_refused_by_name(run, tmp_path):
    with pytest.raises(CarjaxError, match=f"{tmp_path} is not a carjax model"):
        carjax.load(tmp_path)
    copy = shutil.copytree(run.workdir / "model", tmp_path / "model")
    (copy / "weights.safetensors").write_bytes(b"short")
    with pytest.raises(CarjaxError, match="damaged"):
        carjax.load(tmp_path)
    (copy / "model.json").write_text('{"format_version": 99}')
    with pytest.raises(CarjaxError, match="format 99, which is newer"):
        carjax.load(tmp_path)
