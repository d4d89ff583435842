import csv
import io
import itertools
import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import polars as pl
import pytest
from conftest import small
from PIL import Image

import carjax
from carjax import CarjaxError
from carjax.cli.records import print_tables
from carjax.data.photo import Photo
from carjax.inference.inputs import NO_CAR
from carjax.inference.predictor import Predictor
from carjax.models.detector import Detections


class SceneDetector:
    """Finds as many cars as the photo's width leaves over from 100."""

    key = "scene"

    def __call__(self, photos, pixels):
        boxes = [[[10 * n, 0, 90, 80] for n in range(photo.size[0] % 100)] for photo in photos]
        return [Detections(np.reshape(each, (-1, 4)), np.ones(len(each))) for each in boxes]


def test_small_background_cars_are_listed_but_not_embedded(run, photos, monkeypatch):
    model, boxes = carjax.load(run), np.array([[0, 0, 200, 150], [250, 10, 280, 30]])
    model.detector = lambda *_: [Detections(boxes, np.ones(2))]
    asked = model.predict(photos[0], features=True)["cars"]
    assert asked[1]["level"] is None and asked[1]["make"]["label"]
    crops, crop = [], Photo.crop
    monkeypatch.setattr(Photo, "crop", lambda *a: crops.append(a) or crop(*a))
    large, small = model.predict(photos[0])["cars"]
    assert len(crops) == 1 and large["name"] == asked[0]["name"]
    assert set(small) == set(large)
    assert (small["box"], small["level"]) == (boxes[1].tolist(), None)
    assert small["make"]["label"] is small["name"] is None
    print_tables([{"image": "photo", "cars": [large, small]}])
    assert carjax.draw(photos[0], [large, small]).size == (320, 240)


def assert_same(found, expected):
    """Rounding may differ with a photo's position in its batch."""
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert ours == (pytest.approx(theirs, 1e-4, 1e-5) if isinstance(theirs, float) else theirs)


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
        assert_same(model.predict(path, detect=False), record)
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
    np.testing.assert_allclose(features, np.tile(features[0], (5, 1)), atol=1e-6)
    with pytest.raises(CarjaxError, match="height x width"):
        model.predict(array.transpose(2, 0, 1), detect=False)


def test_levels_are_trusted_only_as_deep_as_their_probability(model, photos):
    variables = model.model.variables
    surer = variables._replace(temperatures={"tree": variables.temperatures["tree"] / 8})
    model = Predictor(replace(model.model, variables=surer, unfamiliar_below=15), closed_set=True)
    cars = [record["cars"][0] for record in model.predict(photos[::9], detect=False)]
    assert len({car["level"] for car in cars}) > 1
    for car in cars:
        make, name, year = (car[level]["probability"] for level in ("make", "model", "year"))
        assert make + 1e-5 >= name >= year - 1e-5
        assert (car["level"] is None) == (make < 0.8)
        assert (car["level"] in ("model", "year")) == (name >= 0.8 and not car["unfamiliar"])


def test_each_car_of_each_photo_gets_its_own_crop_with_the_margin(run, photos):
    model = carjax.load(run)
    model.detector = SceneDetector()
    counts = [3, 0, 1, 7, 0, 2]
    scenes = [
        Image.open(photo).resize((100 + n, 100)) for photo, n in zip(photos, counts, strict=False)
    ]
    records = model.predict(scenes)
    assert [len(record["cars"]) for record in records] == counts
    crop = scenes[5].reduce(2).resize((32, 32), Image.Resampling.BILINEAR, (1, 0, 49, 44))
    assert_same(records[5]["cars"][1]["year"], model.predict(crop, detect=False)["cars"][0]["year"])
    with pytest.raises(CarjaxError, match="no car"):
        model.verify(scenes[0], scenes[1])


def test_only_the_largest_car_or_those_of_some_size_are_named(run, photos):
    model, scene = carjax.load(run), Image.open(photos[0]).resize((104, 100))
    model.detector = SceneDetector()
    cars = model.predict(scene)["cars"]
    assert_same(model.predict(scene, largest=True)["cars"], cars[:1])
    assert_same(model.predict(scene, min_size=70)["cars"], cars[:3])
    assert model.predict(scene, largest=True, min_size=81)["cars"] == []
    (car,) = model.predict(scene, boxes=[[0, 0, 9, 9], [0, 0, 50, 50]], largest=True)["cars"]
    assert car["box"] == [0, 0, 50, 50]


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
    table, cars = cli(*command)[1], [record["cars"][0] for record in records if "cars" in record]
    assert all(car["model"]["label"] in table for car in cars if car["level"])
    assert table.count("unknown") == sum(car["level"] is None for car in cars)


def test_embed_keeps_a_row_for_every_photo(run, model, folder, cli, tmp_path):
    expected = model.embed(folder, detect=False)
    expected[3] = np.nan
    (folder / "03.jpg").write_text("not a photo")
    for network in (["--run", run.workdir], ["--backbone", "tiny"]):
        status, _, errors = cli(
            "embed", *network, "--no-detect", "--output", tmp_path / "x.npy", folder
        )
        assert (status, "03.jpg" in errors) == (1, True)
        np.testing.assert_allclose(np.load(tmp_path / "x.npy"), expected, atol=1e-6)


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
    embedded, forward = [], model.embedder.forward
    monkeypatch.setitem(vars(model.embedder), "forward", lambda x: embedded.extend(x) or forward(x))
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

    def embed(images, detect, boxes=None):
        asked.append(images)
        for scene in Predictor.stream_features(model, images, detect):
            yield replace(scene, error=faults.get(scene.name))

    def searched():
        return {match["image"] for match in model.search(photos[5], folder, False, 99)}

    monkeypatch.setitem(vars(model), "stream_features", embed)
    assert searched() == set(map(str, folder.iterdir())) - {locked, empty}
    del faults[locked]
    assert searched() == set(map(str, folder.iterdir())) - {empty}
    assert asked[-1] == [locked]


def test_a_color_run_on_the_same_backbone_shares_its_pass(run, photos, tmp_path):
    colors = carjax.train(small("color", {"train.refit": False}), tmp_path)
    both = carjax.load(run, colors)
    (car,) = both.predict(photos[0], detect=False)["cars"]
    assert car["color"] == carjax.load(colors).predict(photos[0], detect=False)["cars"][0]["color"]
    assert "make" in car
    assert both.classify(both.embed(photos[0], detect=False))[0]["color"] == car["color"]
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


def test_the_three_stages_give_what_predict_gives(run, photos):
    model = carjax.load(run)
    model.detector = SceneDetector()
    scenes = [Image.open(photo).resize((102, 100)) for photo in photos[:3]]
    boxes = [found.boxes for found in model.detect(scenes)]
    features = model.embed(scenes, boxes=boxes)
    cars = [
        car for r in model.predict(scenes, features=True, probabilities=True) for car in r["cars"]
    ]
    np.testing.assert_allclose([car["features"] for car in cars], features, atol=1e-6)
    assert [car["name"] for car in cars] == [car["name"] for car in model.classify(features)]
    for car in cars:
        probabilities, names = car["probabilities"]["year"], model.class_names["year"]
        assert probabilities.sum() == pytest.approx(1)
        assert names[probabilities.argmax()] == car["name"]


def test_a_callers_boxes_are_the_cars(model, photos):
    (car,) = model.predict(photos[0], boxes=[50, 40, 250, 200], features=True)["cars"]
    crop = Image.open(photos[0]).crop((30, 24, 270, 216))
    cropped, whole = model.embed([crop, photos[0]], detect=False)
    assert abs(car["features"] - cropped).max() < abs(car["features"] - whole).max() / 5
    records = model.predict(photos[:3], boxes=[[], [[0, 0, 999, 999]], [[0.1, 0.1, 0.9, 0.9]]])
    assert [records[0]["cars"], records[1]["cars"][0]["box"]] == [[], [0, 0, 320, 240]]
    assert "in pixels" in records[2]["error"]
    with pytest.raises(CarjaxError, match="one list of boxes for each"):
        model.predict(photos[:3], boxes=[[[0, 0, 9, 9]]])


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ([[10, 10, 310, 230], [20, 20, 90, 90]], [None]),  # A crop, and a piece of its car.
        ([], [None]),  # A crop that the detector misses.
        ([[0, 0, 100, 80], [200, 100, 290, 180]], [0, 1]),  # A wide scene.
    ],
)
def test_a_model_of_whole_photos_crops_only_in_a_wide_scene(model, photos, found, expected):
    trained_on = model.model.trained_on | {"whole_photos": True}
    model = Predictor(replace(model.model, trained_on=trained_on, unfamiliar_below=-1))
    model.detector = lambda *_: [Detections(np.reshape(found, (-1, 4)), np.ones(len(found)))]
    cars = model.predict(photos[0], features=True)["cars"]
    views = [[0, 0, 320, 240] if n is None else found[n] for n in expected]
    np.testing.assert_allclose(
        [c["features"] for c in cars], model.embed(photos[0], boxes=views), atol=1e-6
    )
    assert model.predict(photos[0], min_size=241)["cars"] == []
