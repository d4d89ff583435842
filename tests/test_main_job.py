import json
import shutil

import numpy as np
import polars as pl
import pytest
from conftest import CLASSES_ONLY, NO_VERIFIER, SMALL, flags, small
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import carjax
from carjax import CarjaxError


def test_a_run_leaves_every_file_and_every_figure_with_its_twin(run):
    files = {path.name for path in run.workdir.iterdir()}
    assert {
        "config.json",
        "metrics.json",
        "predictions.csv",
        "report.html",
        "checkpoints",
        "model",
    } <= files
    expected = [
        f"test/{v}/{m}"
        for v in ("make", "model", "year")
        for m in ("top1", "top5", "top1_per_class")
    ]
    expected += [
        "attributes/max_speed/mae",
        "attributes/displacement/mean_guess_mae",
        "attributes/type/accuracy",
    ]
    expected += [
        f"verification/{pairs}/{method}/{figure}"
        for pairs in ("easy", "medium", "hard")
        for method in ("joint_bayesian", "cosine", "euclidean")
        for figure in ("accuracy", "auc", "eer")
    ]
    assert {*expected, *(f"val/{name.removeprefix('test/')}" for name in expected)} <= set(
        run.metrics
    )
    assert run.metrics["test/year/top1"] > 3 / 16  # Three times chance, on random features.


def test_the_sample_says_that_it_is_synthetic(run):
    assert run.dataset["synthetic"] is True
    for file in ("metrics.json", "report.html"):
        assert "SYNTHETIC" in (text := (run.workdir / file).read_text())
        assert "--config.data.root" in text


def test_predictions_give_the_metrics_again(run):
    rows = pl.read_csv(run.workdir / "predictions.csv")
    right = [rows[level] == rows[f"predicted_{level}"] for level in ("make", "model", "year")]
    assert rows["image"].n_unique() == len(rows) == 80
    assert (right[0] & right[1] & right[2]).mean() == pytest.approx(run.metrics["test/year/top1"])


def test_tensorboard_has_the_loss_and_verification_during_training(run):
    events = EventAccumulator(str(run.workdir)).Reload()
    assert events.Scalars("train/loss/tree")[-1].value < events.Scalars("train/loss/tree")[0].value
    assert [event.step for event in events.Scalars("val/verification/hard/joint_bayesian/eer")] == [
        50,
        100,
    ]


def test_a_moved_run_prints_its_results_with_its_data_moved_too(run, sample, tmp_path, cli):
    moved, data = shutil.copytree(run, tmp_path / "run"), shutil.copytree(sample, tmp_path / "data")
    same = SMALL | {
        "train.epochs": 20,
        "train.learning_rate": 0.03,
        "data.root": data,
        "data.workers": 1,
    }
    command = ["train", "--config", "compcars", "--workdir", moved, *flags(same)]
    status, output, errors = cli(*command)
    assert (status, "already finished" in errors) == (0, True)
    assert f"{run.metrics['test/model/top1']:.4f}" in output
    status, _, errors = cli(*command, "--config.seed=1")
    assert (status, "seed was 0 and is now 1" in errors) == (1, True)
    first, second = sorted((data / "data/image").rglob("*.jpg"))[:2]
    shutil.copy(first, second)
    status, _, errors = cli(*command)
    assert (status, "different data" in errors) == (1, True)


def test_a_folder_of_other_results_is_not_overwritten(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(CarjaxError, match="no carjax run"):
        carjax.train(small(), tmp_path)
    assert (tmp_path / "config.json").read_text() == "mine"


def test_eval_gives_the_runs_own_figures(run, tmp_path, cli):
    assert cli("eval", run.workdir, "--config", "compcars", "--workdir", tmp_path)[0] == 0
    metrics = json.loads((tmp_path / "metrics.json").read_text())["metrics"]
    assert len(metrics) > 70
    assert metrics == pytest.approx({name: run.metrics[name] for name in metrics}, abs=1e-5)


def test_eval_on_unsplit_photos_leaves_out_those_trained_on(run, sample, tmp_path):
    lists = sample / "data/train_test_split/classification"
    paths = [(lists / f"{split}.txt").read_text().split()[:5] for split in ("train", "test")]
    rows = "".join(f"{sample}/data/image/{path},Other\n" for path in paths[0] + paths[1])
    (tmp_path / "cars.csv").write_text("image,make\n" + rows)
    tested = carjax.evaluate(
        run, small("custom", {"data.root": tmp_path / "cars.csv"}), tmp_path / "eval"
    )
    assert tested.dataset["sizes"] == {"test": 5}
    assert tested.metrics["test/make/top1"] == 0


@pytest.mark.parametrize("frozen", ["all", "stem"])
def test_attribute_heads_do_not_move_the_classifier(tmp_path, frozen):
    changes = {
        "model.frozen": frozen,
        "train.refit": False,
        "train.clip_norm": 0.1 * (frozen != "all"),
    }
    runs = [
        carjax.train(small(changes=changes | c), tmp_path / str(len(c)))
        for c in (NO_VERIFIER, CLASSES_ONLY)
    ]
    kernels = [carjax.load(run).model.variables.heads["tree"]["kernel"] for run in runs]
    assert abs(kernels[0]).max() > 1e-3
    np.testing.assert_allclose(*kernels, atol=1e-5)
