"""What a trusted level promises, with real weights on real photos."""

import numpy as np
import polars as pl
import pytest
from PIL import Image
from real_photos import as_own_table, config, features_of, stanford
from sklearn.datasets import load_sample_images
from sklearn.metrics import roc_auc_score

import carjax
from carjax.data.photo import Photo
from carjax.data.taxonomy import full_name
from carjax.inference.catalog import canonical_make, find_entry
from carjax.inference.monochrome import is_monochrome

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("lasting_cache")]


def judged(model, table):
    """A row for each answer. A catalog's name is right if it is the truth's entry, trims merged."""
    rows = []
    for car, (make, name, year) in zip(
        model.classify(features_of(model, table)),
        table.select("make", "model", "year").rows(),
        strict=True,
    ):
        entry, said = find_entry(make, name), car.get("make", {}).get("label")
        right = {"make": canonical_make(said or "") in {canonical_make(make or ""), entry.make}}
        right["model"] = (said, car["model"]["label"]) == (make, name)
        right["class"] = right["year"] = right["model"] and car["source"] != "catalog"
        if car["source"] == "catalog":
            right["model"] = find_entry(said, car["model"]["label"]) == entry
        elif year and "range" not in car.get("year", {}):
            right["class"] = right["year"] = right["class"] and car["year"]["label"] == year
        first, last = car.get("year", {}).get("range", (None, None))
        rows.append(
            right
            | {key: car[key] for key in ("source", "familiarity")}
            | {"right": right.get(car["level"]), "to_model": car["level"] in ("model", "year")}
            | {"first": first, "last": last, "guess": int(car["year"]["label"]) if first else None}
        )
    return pl.DataFrame(rows, infer_schema_length=None)


def summary(answers):
    return answers.select(
        pl.mean("class", "make", "right", "to_model"),
        trusted=pl.col("right").is_not_null().mean(),
        right_to_model=pl.col("model").filter("to_model").mean(),
        trapped=(pl.col("to_model") & (pl.col("source") != "catalog")).mean(),
    ).row(0, named=True)


@pytest.mark.parametrize("seed", range(3))
def test_half_of_the_models_left_out(real, seed, tmp_path, record_property):
    train, test = stanford(real, "train"), stanford(real, "test")
    models = train.select("make", "model").unique(maintain_order=True)
    left_out = models["make"].unique().sort().sample(10, seed=seed)
    known = models.remove(pl.col("make").is_in(left_out.implode())).sample(
        len(models) // 2, seed=seed
    )
    half = pl.concat([train, test]).join(known, ["make", "model"], maintain_order="left")
    run = carjax.train(as_own_table(half, tmp_path / "half.csv"), tmp_path / "run")
    answers, is_known = judged(carjax.load(run), test), test["id"].is_in(half["id"].implode())
    own, others = summary(answers.filter(is_known)), summary(answers.filter(~is_known))
    fall = run.metrics["test/year/top1"] - own["class"]
    auroc = roc_auc_score(is_known, answers["familiarity"])
    record_property("figures", {"own": own, "others": others, "fall": fall, "AUROC": auroc})
    assert min(others["right"], others["make"], own["to_model"]) >= 0.85
    assert fall <= 0.005
    assert auroc >= 0.9


def test_twenty_labels_trap_few_other_cars(real, record_property):
    test = stanford(real, "test").with_columns(name=full_name("model"))
    labels = test["name"].unique().sort().sample(20, seed=0)
    answers = judged(carjax.load(labels=labels.to_list()), test)
    is_listed = test["name"].is_in(labels.implode())
    listed, others = summary(answers.filter(is_listed)), summary(answers.filter(~is_listed))
    record_property("figures", {"listed": listed, "others": others})
    assert others["trapped"] <= 0.1
    assert listed["trapped"] >= 0.75


def test_zero_shot_is_calibrated_and_knows_years(real, record_property):
    model, test = carjax.load(), stanford(real, "test")
    answers = judged(model, test).with_columns(truth=test["year"].cast(int))
    truth = pl.col("truth")
    years = answers.filter("model").select(
        held=truth.is_between("first", "last").mean(),
        width=(pl.col("last") - pl.col("first")).median(),
        error=(truth - pl.col("guess")).abs().mean(),
        median_guess_error=(truth - stanford(real, "train")["year"].cast(int).median())
        .abs()
        .mean(),
    )
    car_park = summary(judged(model, carjax.load_table(config("custom", real / "car_park"))))
    figures = summary(answers)
    record_property("figures", [figures, years.row(0, named=True), car_park])
    assert figures["to_model"] >= 0.6
    assert figures["right_to_model"] >= 0.95
    assert years["held"].item() >= 0.8
    assert car_park["right"] >= 0.9


@pytest.mark.parametrize("seed", range(3))
def test_three_photos_a_class(real, seed, tmp_path, record_property):
    changes = {"data.photos_per_class": 3, "seed": seed}
    run = carjax.train(settings := config("custom", real / "car_park", changes), tmp_path)
    figures = summary(judged(carjax.load(run), carjax.load_table(settings).filter(split="test")))
    record_property("figures", figures | {"ece": run.metrics["test/model/ece"]})
    assert run.metrics["test/model/ece"] <= 0.1
    assert figures["to_model"] >= 0.75


def test_a_run_with_one_model_of_each_make_doubts_the_makes_other_models(
    real, tmp_path, record_property
):
    table = carjax.load_table(config("custom", real / "car_park"))
    entries = [find_entry(*name) for name in table.select("make", "model").rows()]
    table = table.with_columns(
        folder="model",
        make=pl.Series(entry.make for entry in entries),
        model=pl.Series(entry.model for entry in entries),
    )
    known = table.filter(
        pl.col("folder").is_in(["audi_a4", "bmw3", "citroen_saxo", "fiat_punto", "ford_fiesta"])
    )
    train = (
        known.group_by("folder", maintain_order=True).head(10).with_columns(split=pl.lit("train"))
    )
    model = carjax.load(carjax.train(as_own_table(train, tmp_path / "t.csv"), tmp_path / "run"))
    others = table.join(known, ["make", "model"], "anti")
    groups = known.join(train, "id", "anti"), others.join(known, "make", "semi"), others
    own, same_make, other = (summary(judged(model, group))["trapped"] for group in groups)
    record_property("figures", {"own": own, "same make": same_make, "all others": other})
    assert own >= 0.7
    assert same_make <= 0.5


def test_photos_of_no_car_are_trusted_at_no_level(real, tmp_path):
    rng = np.random.default_rng(0)
    photos = [rng.integers(256, size=(300, 400, 3), dtype=np.uint8)]
    photos += [Image.new("RGB", (400, 300), color) for color in ("black", "white", "red")]
    for photo in load_sample_images().images:
        photos += [photo, photo[:200, :300], photo[200:, 300:]]
    runs = [
        carjax.train(config(name, real / root), tmp_path / root)
        for name, root in (("custom", "car_park"), ("stanford_cars", "stanford_cars"))
    ]
    for model in (
        carjax.load(),
        carjax.load(labels=["Audi A4", "Kia Rio"]),
        *map(carjax.load, runs),
    ):
        records = model.predict(photos, detect=False)
        assert [record["cars"][0]["level"] for record in records] == [None] * len(photos)


def test_gray_photos_are_told_from_gray_cars(real, record_property):
    def fraction(folder):
        photos = (Photo.open(path) for path in sorted((real / folder).rglob("*.jpg")))
        return np.mean([is_monochrome(photo, photo.resized(224, 224)) for photo in photos])

    record_property("monochrome", figures := [fraction("car_park"), fraction("colors/test")])
    assert figures[0] == 1
    assert figures[1] <= 0.02
