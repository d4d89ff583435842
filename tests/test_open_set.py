"""Cars outside a model's classes, with a text tower that gives each caption a random direction."""

import csv
import io
import json
import zlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from checkpoint_files import write_siglip
from conftest import small
from PIL import Image, ImageOps
from sklearn.preprocessing import normalize

import carjax
from carjax.data.photo import Photo
from carjax.inference import zero_shot
from carjax.inference.answers import Classifier
from carjax.inference.drawing import trusted_name
from carjax.inference.monochrome import is_monochrome
from carjax.inference.open_set import YEARS, describe_year
from carjax.models.heads import Tree
from carjax.models.network import Network, Variables
from carjax.models.saved import SavedModel
from carjax.models.text import TextTower

WIDTH = 256
LEAVES = (
    ("audi", "A4", "2012"),
    ("VW", "Golf Hatchback", None),
    ("Saab", None, None),
    (None, "class_7", None),
)


class RandomTower(TextTower):
    def embed(self, texts):
        seeds = [zlib.crc32(text.lower().encode()) for text in texts]
        return normalize([np.random.default_rng(seed).normal(size=WIDTH) for seed in seeds])


TOWER = RandomTower((), None, SimpleNamespace(features=WIDTH), 40.0)


def showing(*captions):
    return TOWER.embed(captions).sum(0, keepdims=True).astype(np.float32)


@pytest.fixture(scope="module")
def model():
    tree, empty = (
        Tree("tree", LEAVES, "flat"),
        SavedModel(Network(None, {}), Variables({}, {}, {}), 0),
    )
    model = zero_shot._with_heads(empty, TOWER, {tree: tree.prompts()})
    model = replace(model, trained_on={"dataset": "x"}, familiarity=(22, 4), unfamiliar_below=10)
    return zero_shot.with_catalog(model, TOWER)


@pytest.fixture(scope="module")
def classifier(model):
    return Classifier(model)


@pytest.mark.parametrize(
    ("caption", "name", "level", "source"),
    [
        ("2012 audi A4", "audi A4 2012", "year", "trained"),
        ("class 7", "class_7", "model", "trained"),
        ("Saab", "Saab", "make", "trained"),
        ("Nissan Altima", "Nissan Altima", "model", "catalog"),
        ("Audi Q7", "audi Q7", "model", "catalog"),  # As the classes spell the make.
        ("Vauxhall Astra", "Opel Astra", "model", "catalog"),
    ],
)
def test_a_car_is_named_by_its_class_or_else_by_the_catalog(
    classifier, caption, name, level, source
):
    (car,) = classifier(showing(caption))
    assert (car["name"], car["level"], car["source"]) == (name, level, source)


def test_a_car_that_scores_high_but_lies_far_from_its_class_is_not_trusted(model):
    rng, caption = np.random.default_rng(0), showing("class 7")
    look, other_look = normalize(rng.normal(size=(2, WIDTH)))

    def photos(look, count):
        return normalize(caption + 0.8 * look + rng.normal(0, 0.015, (count, WIDTH))).astype("f4")

    def levels(training_photos):
        trained = zero_shot.with_catalog(
            replace(model, familiarity=(23, 4)), TOWER, training_photos
        )
        cars = Classifier(trained)(np.concatenate([photos(look, 1), photos(other_look, 1)]))
        return [car["level"] for car in cars]

    assert levels(photos(look, 10)) == ["model", None]
    assert levels(photos(look, 1)) == ["model", "model"]  # One photo has no usual distance.


def test_a_photo_of_no_car_is_trusted_at_no_level_and_shown_with_no_name(classifier):
    (car,) = classifier(showing("a photo of a dog"))
    assert (car["level"], trusted_name(car)) == (None, "unknown car")


def test_the_year_in_a_label_is_not_trusted(model):
    labels = replace(model, trained_on={}, familiarity=None, unfamiliar_below=None)
    (car,) = Classifier(labels)(showing("2012 audi A4"))
    assert (car["name"], car["level"], car["source"]) == ("audi A4 2012", "model", "labels")


def test_a_closed_set_gives_only_its_classes(model):
    (car,) = Classifier(model, closed_set=True)(showing("Nissan Altima"))
    assert car["source"] == "trained"
    assert car["unfamiliar"]
    assert "range" not in car.get("year", {})


def test_without_a_catalog_an_unfamiliar_car_is_trusted_at_no_level(model):
    strict = replace(model, catalog=None, unfamiliar_below=1e3)
    levels = [Classifier(strict, closed)(showing("2012 audi A4"))[0]["level"] for closed in (0, 1)]
    assert levels == [None, "make"]


def test_a_small_car_is_trusted_only_by_a_model_that_was_trained_on_such(model):
    small_box, box = np.array([10, 10, 60, 40]), np.array([10, 10, 70, 40])
    assert [Classifier(model).is_too_small(each) for each in (small_box, box)] == [True, False]
    assert not Classifier(model, closed_set=True).is_too_small(small_box)
    assert not Classifier(replace(model, trained_on={"small_car_size": 30})).is_too_small(small_box)


def test_probabilities_add_up_and_agree_with_the_answers(classifier):
    features = normalize(np.random.default_rng(0).normal(size=(20, WIDTH))).astype(np.float32)
    for car in classifier(features + 0.3 * showing("Audi A4", "Audi A6"), probabilities=True):
        assert car["probabilities"]["model"].sum() <= 1 + 1e-5
        for level in {"make", "model"} & set(car):
            names, answer = classifier.class_names[level], car[level]
            for each in (answer, *answer["runners_up"]):
                expected = car["probabilities"][level][names.index(each["name"])]
                assert each["probability"] == pytest.approx(expected, abs=1e-5)
                assert each["name"].endswith(each["label"])


def test_a_year_lies_within_the_models_production(classifier):
    (car,) = classifier(showing("Nissan Altima", "2003 car"))
    assert (car["year"]["label"], car["year"]["range"]) == ("2003", [2003, 2003])
    (car,) = classifier(showing("Ford Model A", "2003 car"))
    assert 1927 <= car["year"]["range"][0] <= car["year"]["range"][1] <= 1932


@pytest.mark.parametrize("seed", range(5))
def test_a_range_of_years_is_the_shortest_that_holds_nine_tenths(seed):
    probabilities = np.random.default_rng(seed).dirichlet(np.full(len(YEARS), 0.03))
    answer = describe_year(probabilities)
    first, last = (YEARS.index(year) for year in answer["range"])
    assert probabilities[first : last + 1].sum() >= 0.9
    assert last == first or np.convolve(probabilities, np.ones(last - first)).max() < 0.9
    assert first <= YEARS.index(int(answer["label"])) <= last


def test_a_run_saves_its_catalog_and_predicts_with_no_text_tower(
    photos, cli, tmp_path, monkeypatch
):
    views = {"model": ["Audi A4", "Kia Rio"] * 12, "viewpoint": ["front"] * 12 + ["rear"] * 12}
    pl.DataFrame({"image": map(str, photos[:720:30]), **views}).write_csv(tmp_path / "t.csv")
    changes = {"model.backbone": str(write_siglip(tmp_path / "siglip")), "verifier.enabled": False}
    changes |= {"data.root": tmp_path / "t.csv", "eval.calibration_folds": 3}
    run = carjax.train(small("custom", changes), tmp_path / "run")
    assert "test/viewpoint/top1" in run.metrics
    assert "test/color/top1" not in run.metrics
    monkeypatch.setattr(TextTower, "of", None)
    command = ["predict", "--run", run.workdir, "--no-detect", photos[0]]
    (car,) = json.loads(cli(*command, "--json")[1])["cars"]
    assert len(car["viewpoint"]["runners_up"]) == 1
    assert len(car["color"]["runners_up"]) == len(car["attributes"]["type"]["runners_up"]) == 4
    (row,) = csv.DictReader(io.StringIO(cli(*command, "--csv")[1]))
    assert [int(row["year_from"]), int(row["year_to"])] == car["year"]["range"]
    assert (row["source"], row["year"]) == (car["source"], car["year"]["label"])
    assert ("unknown car" in " ".join(cli(*command)[1].split())) == (car["level"] is None)
    (closed,) = json.loads(cli(*command, "--json", "--closed-set")[1])["cars"]
    assert closed["name"] in views["model"]
    gray = Image.open(photos[0]).convert("L")
    assert "color" not in carjax.load(run).predict(gray, detect=False)["cars"][0]


@pytest.mark.parametrize("white", ["white", "#ffd9a0", "#d0a0ff", "#60ff60"])
def test_a_photo_of_one_tint_is_monochrome(photos, white):
    for path in photos[::150]:
        tinted = ImageOps.colorize(Image.open(path).convert("L"), "black", white)
        tinted.save(saved := io.BytesIO(), "JPEG", quality=70)
        for given, expected in ((saved.getvalue(), True), (path, False)):
            photo = Photo.open(given)
            assert is_monochrome(photo, photo.resized(224, 224)) == expected


def test_three_photos_a_class_are_calibrated_by_cross_validation(tmp_path, caplog):
    changes = {"data.photos_per_class": 3, "data.val_fraction": 0.0, "verifier.enabled": False}
    changes |= {"eval.calibration_folds": 3, "train.epochs": 20}
    model = carjax.load(carjax.train(small(changes=changes), tmp_path)).model
    assert "Calibrated on 48 photos, held out in 3 folds" in caplog.text
    assert model.unfamiliar_below < model.familiarity[0]
    assert {"tree", "viewpoint"} <= set(model.variables.temperatures)
