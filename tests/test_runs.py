"""What the user set is what runs, and a run says what it is."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
from conftest import QUICK, small

import carjax
from carjax import CarjaxError
from carjax.config import classifier
from carjax.config.checks import checked
from carjax.config.reference import reference
from carjax.jobs.setup import training_config
from carjax.report.report import Report
from carjax.training.checkpoints import Checkpoints


@pytest.fixture(scope="module")
def folders(photos, tmp_path_factory):
    """Four models with twelve photos each."""
    root = tmp_path_factory.mktemp("folders")
    for n in range(48):
        (folder := root / f"m{n % 4}").mkdir(exist_ok=True)
        shutil.copy(photos[n % 4 * 150 + n // 4], folder / f"{n}.jpg")
    return root


def custom(root, changes=None, name="custom"):
    return small(name, QUICK | {"data.root": root} | (changes or {}))


def test_the_manual_lists_the_fields_as_they_are_defined():
    page = (carjax.config.loading.SHIPPED.parent / "docs/fields.md").read_text("utf-8")
    assert page == reference()


def test_a_value_equal_to_the_default_still_counts_as_set():
    config = carjax.load_config("custom:backbone=alexnet")
    assert training_config(config).train.epochs == 8
    config.train.epochs = 20
    assert training_config(config).train.epochs == 20
    assert training_config(config).model.frozen == "none"


def test_a_recipe_applies_however_it_is_set_and_spares_what_the_user_set():
    name = "color:train.epochs=20,backbone=resnet50"
    assigned = carjax.load_config(name)
    assigned.recipe = "finetune"
    swept = carjax.override(carjax.load_config(name), {"recipe": "finetune"})
    named = carjax.load_config(f"{name},recipe=finetune")
    assert checked(assigned).to_dict() == swept.to_dict() == named.to_dict()
    assert (named.train.epochs, named.model.frozen) == (20, "none")
    assert (named.heads.color.prior, named.heads.color.label_smoothing) == (0, 0.1)
    assert carjax.override(named, {"recipe": "fast"}).model.frozen == "all"


def test_a_typo_in_a_heads_settings_is_refused():
    for kind in ("categorical", "my_own"):
        with pytest.raises(CarjaxError, match="Did you mean label_smoothing"):
            classifier(kind, label_smothing=0.1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.angular_margin": 0.3}, "angular_margin has no effect.*model.frozen=none"),
        ({"verifier.folds": 3}, "verifier.enabled=true"),
        ({"data.crop": "none", "data.margin": 0.2}, "data.crop=box"),
        ({"heads.color.prior": 5.0}, "lack its labels"),
        ({"heads.tree.text_prior": 0.9}, "text tower"),
        ({"model.frozen": "none", "heads.doors.whiten": True}, "probe_epochs"),
    ],
)
def test_a_setting_with_no_effect_is_refused_with_what_would_make_it_work(
    folders, tmp_path, changes, message
):
    with pytest.raises(CarjaxError, match=message):
        carjax.train(custom(folders, changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_sweep_of_a_setting_with_no_effect_is_refused(folders, tmp_path):
    with pytest.raises(CarjaxError, match="weight_decay has no effect"):
        carjax.sweep(custom(folders), carjax.grid({"train.weight_decay": [0.0, 0.1]}), tmp_path)


def test_each_seed_draws_its_own_few_photos(folders):
    drawn = [
        carjax.load_table(custom(folders, {"data.photos_per_class": 3, "seed": seed}))
        for seed in (0, 1)
    ]
    first, second = (set(table.filter(split="train")["image"]) for table in drawn)
    assert first != second
    assert drawn[0].filter(split="test").equals(drawn[1].filter(split="test"))


def test_one_class_is_refused(folders, tmp_path):
    shutil.copytree(folders / "m0", tmp_path / "cars/m0")
    with pytest.raises(CarjaxError, match="only one class"):
        carjax.train(custom(tmp_path / "cars"), tmp_path / "run")


def test_a_collapsed_run_fails(folders, tmp_path):
    changes = {"train.learning_rate": 100.0, "train.epochs": 8, "train.batch_size": 8}
    with pytest.raises(CarjaxError, match=r"(collapsed|diverged).*Lower train\.learning_rate"):
        carjax.train(custom(folders, changes, "custom:recipe=finetune"), tmp_path)
    assert not (tmp_path / "metrics.json").exists()


def test_a_run_resumes_from_every_phase_and_tells_its_callback(folders, tmp_path, monkeypatch):
    changes = {"model.frozen": "layer1_0", "train.probe_epochs": 1, "train.refit": True}
    config, logged = custom(folders, changes | {"train.epochs": 2, "eval.every": 1}), []
    unbroken = carjax.train(config, tmp_path / "unbroken", lambda *entry: logged.append(entry))
    steps, names = [step for step, _ in logged], {name for _, row in logged for name in row}
    assert steps == sorted(steps)
    assert {"train/grad_norm", "train/learning_rate", "train/photos_per_second"} < names
    assert {"train/loss", "val/model/top1", "test/model/top1"} < names
    save = Checkpoints.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", save_and_stop)
        for _ in range(5):  # A probe, two epochs, another probe, and the refit.
            with pytest.raises(KeyboardInterrupt):
                carjax.train(config, tmp_path / "broken")
    assert carjax.train(config, tmp_path / "broken").metrics == unbroken.metrics


def test_a_child_run_and_eval_leave_out_what_the_parent_was_tuned_on(folders, tmp_path):
    parent = carjax.train(custom(folders, {"model.frozen": "layer1_0"}), tmp_path / "parent")
    tuned = set(carjax.load_table(custom(folders)).filter(split="train")["image"])
    config = custom(
        folders, {"init_from": parent.workdir, "data.split_seed": 1, "data.test_fraction": 0.5}
    )
    child = carjax.train(config, tmp_path / "child")
    tested = pl.read_csv(child.workdir / "predictions.csv")["image"]
    assert len(tested) and not tuned & {f"{folders}/{image}" for image in tested}
    table = pl.DataFrame({"image": sorted(tuned), "model": "m0", "split": "test"})
    table.write_csv(tmp_path / "seen.csv")
    with pytest.raises(CarjaxError, match="no photo to test"):
        carjax.evaluate(child, custom(tmp_path / "seen.csv"), tmp_path / "eval")


def test_an_added_field_is_another_config_and_a_bug_in_a_plot_spares_the_run(
    folders, tmp_path, monkeypatch
):
    monkeypatch.setattr(Report, "write", lambda _: 1 / 0)
    config = custom(folders, {"eval.report": True})
    run = carjax.train(config, tmp_path)
    assert (
        json.loads((tmp_path / "metrics.json").read_text())["code"]["version"] == carjax.__version__
    )
    assert run.notice is None
    carjax.override(config, {"extra": type(config)({"gain": 2})})
    with pytest.raises(CarjaxError, match=r"extra\.gain was unset and is now 2"):
        carjax.train(config, tmp_path)


def test_columns_with_carjaxs_own_names_stay_apart_from_them(folders, tmp_path, cli):
    photos = sorted(folders.glob("*/*.jpg"))
    table = {"image": list(map(str, photos)), "model": [photo.parent.name for photo in photos]}
    names = ("level", "error", "row", "name", "width", "predicted_model")
    pl.DataFrame(table | {name: ["a", "b"] * 24 for name in names}).write_csv(tmp_path / "t.csv")
    run = carjax.train(custom(tmp_path / "t.csv", {"verifier.enabled": True}), tmp_path / "run")
    assert {f"attributes/{name}/accuracy" for name in names} < set(run.metrics)
    assert set(pl.read_csv(run.workdir / "predictions.csv")["predicted_model"]) <= set(
        table["model"]
    )
    output = cli("predict", "--run", run.workdir, "--no-detect", "--csv", photos[0])[1]
    (row,) = pl.read_csv(output.encode()).to_dicts()
    assert row["error"] is None
    assert row["level"] in (None, "model")
    assert {row["level_2"], row["error_2"]} <= {"a", "b"}


def test_compare_gives_the_settings_that_differ_and_paired_intervals(run, tmp_path, cli):
    other = carjax.train(small(changes=QUICK | {"train.learning_rate": 1e-4}), tmp_path)
    comparison = carjax.compare(run, other)
    assert comparison.settings["train.epochs"] == [20, 1]
    assert "seed" not in comparison.settings
    right = [
        (table := pl.read_csv(each.workdir / "predictions.csv"))["make"] == table["predicted_make"]
        for each in (run, other)
    ]
    differences = right[1].cast(int).to_numpy() - right[0].cast(int).to_numpy()
    reach = 1.96 * differences.std() / len(differences) ** 0.5
    expected = differences.mean() + np.array([-reach, reach])
    np.testing.assert_allclose(comparison.intervals["test/make/top1", 1], expected, atol=0.02)
    assert carjax.compare(run, run).intervals["attributes/max_speed/mae", 1] == (0, 0)
    status, output, _ = cli("compare", run.workdir, other.workdir)
    assert (status, " to " in output, "train.learning_rate" in output) == (0, True, True)
