"""The figures that carjax promises, with real weights on real photos."""

import csv

import numpy as np
import polars as pl
import pytest
from conftest import CLASSES_ONLY
from PIL import Image
from real_photos import as_own_table, config, features_of, stanford
from sklearn.metrics import roc_curve

import carjax
from carjax.data.loading import load_dataset
from carjax.data.table import BOX
from carjax.data.taxonomy import Taxonomy, class_name, full_name
from carjax.models.boxes import iou
from carjax.models.network import unit_length

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("lasting_cache")]


def test_the_drawn_sample(tmp_path, record_property):
    metrics = carjax.train("compcars", tmp_path).metrics
    for name in ("test/model/top1", "test/year/top1", "verification/hard/joint_bayesian/auc"):
        record_property(name, metrics[name])
        assert metrics[name] >= 0.7


def test_stanford_cars(real, tmp_path, record_property):
    metrics = carjax.train(config("stanford_cars", real / "stanford_cars"), tmp_path).metrics
    record_property(
        "figures", {name: metrics[name] for name in metrics if name.startswith("test/")}
    )
    assert metrics["test/year/top1"] >= 0.950
    assert max(metrics[f"test/{level}/ece"] for level in ("make", "model", "year")) <= 0.02


def test_four_photos_a_class(real, tmp_path, record_property):
    changes = {"data.photos_per_class": 4, "verifier.enabled": False}
    run = carjax.train(config("stanford_cars", real / "stanford_cars", changes), tmp_path)
    record_property("top-1", run.metrics["test/year/top1"])
    assert run.metrics["test/year/top1"] >= 0.92


def test_compcars_like(real, tmp_path, record_property):
    settings = config("compcars", real / "compcars_like")
    run = carjax.train(settings, tmp_path)
    metrics = run.metrics
    assert metrics["test/model/top1"] >= 0.965
    assert metrics["attributes/max_speed/mae"] <= 20
    assert metrics["attributes/type/accuracy"] >= 0.75
    for pairs, most in (("easy", 0.018), ("medium", 0.018), ("hard", 0.075)):
        ours, cosine = (
            metrics[f"verification/{pairs}/{m}/eer"] for m in ("joint_bayesian", "cosine")
        )
        assert ours <= most
        assert ours < cosine
    dataset, model = load_dataset(settings.data), carjax.load(run)
    pairs = dataset.pairs.filter(difficulty="medium", same=False)
    projected = model.verifier.project(unit_length(features_of(model, dataset.table)))
    scores = model.verifier.compact.score(projected[pairs["first"]], projected[pairs["second"]])
    record_property(
        "false accepts",
        rate := float((scores > model.verifier.calibrator.threshold_at(0.01)).mean()),
    )
    assert 0.003 <= rate <= 0.03


def equal_error_rate(scores, same):
    false_accepts, true_accepts, _ = roc_curve(same, scores)
    return np.interp(1, false_accepts + true_accepts, false_accepts)


@pytest.mark.parametrize("count", [4, 5, 8, 10, 30])
def test_a_verifier_from_few_models(real, count, tmp_path, record_property):
    train, test = (
        stanford(real, split).with_columns(name=full_name("model")) for split in ("train", "test")
    )

    def scored(model, table):
        embeddings = np.asarray(unit_length(features_of(model, table)))
        rows, names = model.verifier.project(embeddings), table["name"].to_numpy()
        pairs = np.triu_indices(len(table), 1)
        scores = np.asarray(model.verifier.compact.score_all(rows, rows))
        return scores[pairs], (embeddings @ embeddings.T)[pairs], (names[:, None] == names)[pairs]

    draws = []
    for seed in range(5):
        names = train["name"].unique().sort().sample(count, seed=seed)
        own = pl.concat([train.filter(name=name).sample(20, seed=seed) for name in names])
        own.select("image", "make", "model", *BOX).write_csv(table := tmp_path / f"{seed}.csv")
        settings = config("custom", table, {"model.catalog": False, "eval.calibration_folds": 0})
        run = carjax.train(settings, tmp_path / str(seed))
        model, held = carjax.load(run), carjax.load_table(settings).filter(split="test")
        calibrator = model.verifier.calibrator
        scores, _, same = scored(model, held.with_columns(name=full_name("model")))
        wrong = (scores >= calibrator.threshold_at(None)) != same
        draw = {"false accepts": wrong[~same].mean(), "false rejects": wrong[same].mean()}
        others = test.remove(pl.col("name").is_in(names.implode())).sample(1500, seed=seed)
        scores, cosine, same = scored(model, others)
        draw |= {"eer": equal_error_rate(scores, same), "cosine": equal_error_rate(cosine, same)}
        draw["new false accepts"] = (scores[~same] >= calibrator.threshold_at(None)).mean()
        if count < 15:
            with pytest.raises(carjax.CarjaxError, match="not measurable"):
                calibrator.threshold_at(0.01)
        else:
            draw["at 1%"] = (scores[~same] >= calibrator.threshold_at(0.01)).mean()
        draws.append(draw)
    mean, worst = (getattr(pl.DataFrame(draws), f)().row(0, named=True) for f in ("mean", "max"))
    record_property("figures", {"mean": mean, "worst": worst})
    for error in ("false accepts", "false rejects"):
        assert mean[error] <= 0.05
        assert worst[error] <= 0.15
    assert mean["eer"] <= mean["cosine"] + 0.01
    assert mean.get("at 1%", 0) <= 0.03


def test_zero_shot_with_the_class_names(real, record_property):
    test = stanford(real, "test")
    model = carjax.load(
        labels=list(map(class_name, Taxonomy.from_table(test).leaves)), closed_set=True
    )
    names = [car["name"] for car in model.classify(features_of(model, test))]
    right = np.equal(names, list(map(class_name, test.select("make", "model", "year").rows())))
    record_property("top-1", right.mean())
    assert right.mean() >= 0.90


def test_the_audit_finds_changed_labels(real, tmp_path, record_property):
    train, rng = stanford(real, "train"), np.random.default_rng(0)
    classes = train.unique("class_rank").sort("class_rank").select("make", "model", "year")
    numbers = train["class_rank"].to_numpy() - 1
    changed = rng.choice(len(train), round(0.03 * len(train)), replace=False)
    numbers[changed] = (numbers[changed] + rng.integers(1, len(classes), len(changed))) % len(
        classes
    )
    settings = as_own_table(train.with_columns(*classes[numbers]), tmp_path / "noisy.csv")
    suspects = pl.read_csv(
        carjax.audit(settings, labels=True, workdir=tmp_path)["suspects"]["table"]
    )
    found = train["image"][changed].is_in(suspects["image"].head(len(train) // 20).implode()).mean()
    record_property("found", found)
    assert found >= 0.9


def test_colors(real, tmp_path, record_property):
    accuracy = carjax.train(config("color", real / "colors"), tmp_path).metrics["test/color/top1"]
    record_property("top-1", accuracy)
    assert accuracy >= 0.92


def test_the_detector_finds_the_main_car_and_nothing_in_an_empty_photo(real, record_property):
    detector, found = carjax.load(labels=["a", "b"], closed_set=True), 0
    with (real / "scenes/labels.csv").open() as file:
        for row in csv.DictReader(file):
            boxes, _ = detector.detect(Image.open(real / "scenes" / row["image"]).convert("RGB"))
            truth = np.array([row[edge] for edge in ("x1", "y1", "x2", "y2")], float)
            found += (iou(boxes[:1], truth) >= 0.7).any()
    record_property("found", found)
    assert found >= 49
    assert not len(detector.detect(Image.new("RGB", (400, 300), "skyblue"))[0])


def test_the_detector_finds_distant_traffic(real, record_property):
    detector = carjax.load(labels=["a", "b"], closed_set=True)
    table = carjax.load_table(config("custom", real / "highway")).filter(split="val")
    found = []
    for (image,), cars in table.filter(pl.col("x2") - pl.col("x1") >= 32).group_by("image"):
        boxes, _ = detector.detect(image)
        found += [(iou(boxes, truth) >= 0.5).any() for truth in cars.select(BOX).to_numpy()]
    record_property("recall", np.mean(found))
    assert np.mean(found) >= 0.88


def test_the_tuned_default_backbone_keeps_up_with_its_probe(real, tmp_path):
    settings = config("compcars:recipe=finetune", real / "compcars_like", CLASSES_ONLY)
    assert carjax.train(settings, tmp_path).metrics["test/model/top1"] >= 0.968


def test_a_student_beats_the_same_network_alone(real, tmp_path, record_property):
    data, name = real / "compcars_like", "compcars:recipe=finetune,backbone=mobilenetv3_large_100"
    teacher = carjax.train(config("compcars", data, CLASSES_ONLY), tmp_path / "teacher").workdir
    student, alone = (
        carjax.train(
            config(name, data, CLASSES_ONLY | {"model.image_size": 160} | own), tmp_path / folder
        ).metrics["test/model/top1"]
        for folder, own in (("student", {"train.teacher": teacher}), ("alone", {}))
    )
    record_property("top-1", [student, alone])
    assert student >= alone + 0.02


def test_fine_tuning_beats_the_frozen_probe_by_twenty_points(real, tmp_path, record_property):
    probe, tuned = (
        carjax.train(
            config(
                f"compcars:recipe={recipe},backbone=timm/resnet18.a1_in1k", real / "compcars_like"
            ),
            tmp_path / recipe,
        )
        for recipe in ("fast", "finetune")
    )
    record_property("top-1", [run.metrics["test/model/top1"] for run in (probe, tuned)])
    assert tuned.metrics["test/model/top1"] >= probe.metrics["test/model/top1"] + 0.2


def test_the_best_recipe(real, tmp_path):
    cars = carjax.train(config("stanford_cars:recipe=best", real / "stanford_cars"), tmp_path / "a")
    assert cars.metrics["test/year/top1"] >= 0.958
    like = carjax.train(config("compcars:recipe=best", real / "compcars_like"), tmp_path / "b")
    assert like.metrics["verification/hard/joint_bayesian/eer"] <= 0.062
    assert like.metrics["attributes/max_speed/mae"] <= 18
    assert like.metrics["attributes/type/accuracy"] >= 0.79


def test_part_detectors_find_real_parts_and_help_another_sets_classifier(real, tmp_path):
    changes = {"model.image_size": 224, "data.val_fraction": 0.2, "train.epochs": 20}
    parts = carjax.train(config("part_rcnn", real / "car_parts", changes), tmp_path / "parts")
    assert parts.metrics["parts/neighbors/pcp"] >= 0.65
    assert parts.metrics["parts/neighbors/false_detections"] <= 0.1
    changes = {"data.source": "stanford_cars", "init_from": parts.workdir}
    cars = carjax.train(config("part_rcnn", real / "stanford_cars", changes), tmp_path / "cars")
    assert cars.metrics["test/year/top1"] > cars.metrics["without_parts/year/top1"]


def test_a_projection_retrieves_unseen_classes(real, tmp_path):
    plain = {"model.projection": 0, "losses": "heads"}
    projected, frozen = (
        carjax.train(config("cars196_retrieval", real / "stanford_cars", c), tmp_path / n).metrics
        for n, c in (("projected", {}), ("frozen", plain))
    )
    assert projected["retrieval/cosine/recall@1"] >= 0.975
    assert projected["retrieval/cosine/map@r"] >= frozen["retrieval/cosine/map@r"] + 0.05
