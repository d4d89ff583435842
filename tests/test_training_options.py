import jax
import numpy as np
import optax
import pytest
from conftest import QUICK, flags, small
from scipy.special import log_softmax

import carjax
from carjax import CarjaxError
from carjax.models.pretrained import load_backbone
from carjax.models.registry import BACKBONES
from carjax.training.losses import ArcFace, Batch, Outputs
from carjax.training.optimizer import make_optimizer, schedule


def trained(folder, changes, name="compcars"):
    run = carjax.train(small(name, QUICK | changes), folder)
    return run, carjax.load(run).model.variables


def flat(tree):
    return np.concatenate([np.ravel(array) for array in jax.tree.leaves(tree)])


def test_the_whole_network_learns_and_a_later_run_starts_from_it(tmp_path):
    changes = {
        "train.epochs": 12,
        "train.batch_size": 32,
        "train.learning_rate": 0.01,
        "eval.every": 99,
    }
    run, tuned = trained(tmp_path / "a", changes, "compcars:recipe=finetune")
    assert run.metrics["test/year/top1"] > 0.4
    _, later = trained(tmp_path / "b", {"init_from": run.workdir}, "compcars")
    np.testing.assert_array_equal(flat(later.backbone), flat(tuned.backbone))
    assert not np.allclose(flat(later.heads), flat(tuned.heads))


def test_a_cached_prefix_trains_as_an_uncached_one_and_stays_frozen(tmp_path):
    changes = {"model.frozen": "layer1_0", "augment.flip": True, "train.optimizer": "sgd"}
    _, cached = trained(tmp_path / "a", changes)
    _, live = trained(tmp_path / "b", changes | {"augment.grayscale": 1e-12})
    _, start = load_backbone("tiny")
    np.testing.assert_array_equal(flat(cached.backbone["layer1_0"]), flat(start["layer1_0"]))
    assert not np.allclose(flat(cached.backbone["layer2_0"]), flat(start["layer2_0"]))
    np.testing.assert_allclose(flat(cached), flat(live), atol=1e-4)


def test_accumulation_and_mixed_precision_match_the_plain_step(tmp_path):
    vit = {"model.backbone": "tiny_vit", "model.frozen": "none", "train.optimizer": "sgd"}
    vit |= {"train.backbone_rate": 10.0, "model.precision": "float32", "data.val_fraction": 0.0}
    start = flat(load_backbone("tiny_vit")[1])
    whole, pieces, half = (
        flat(trained(tmp_path / str(n), vit | changes)[1].backbone) - start
        for n, changes in enumerate([{}, {"train.accumulate": 4}, {"model.precision": "bfloat16"}])
    )
    assert np.linalg.norm(pieces - whole) < 0.01 * np.linalg.norm(whole)
    assert 0 < np.linalg.norm(half - whole) < 0.1 * np.linalg.norm(whole)


def test_averaging_follows_a_short_run_rather_than_its_start(tmp_path):
    steady = {"train.schedule": "constant", "train.epochs": 4, "data.val_fraction": 0.0}
    last, mean = (
        flat(trained(tmp_path / str(a), steady | {"train.average": a})[1].heads) for a in (0.0, 0.1)
    )
    assert 0 < np.linalg.norm(mean - last) < 0.2 * np.linalg.norm(last)


@pytest.mark.slow
def test_every_option_together_after_a_probe(tmp_path):
    augment = (
        "rotation",
        "quarter_turns",
        "translation",
        "crop",
        "noise",
        "motion_blur",
        "grayscale",
        "erasing",
        "mixup",
    )
    changes = {f"augment.{name}": 0.1 for name in augment} | {
        "model.frozen": "stem",
        "train.probe_epochs": 20,
    }
    changes |= {
        "model.backbone": "tiny_vit",
        "train.balanced": True,
        "train.angular_margin": 0.2,
        "train.backbone_rate": 1e-3,
        "train.learning_rate": 0.002,
    }
    probe = {"model.backbone": "tiny_vit", "train.epochs": 20, "train.learning_rate": 0.002}
    tuned, probed = (trained(tmp_path / n, c)[1].heads for n, c in (("a", changes), ("b", probe)))
    assert np.corrcoef(flat(tuned), flat(probed))[0, 1] > 0.7


def test_no_augmentation_may_change_a_color_label(tmp_path):
    with pytest.raises(CarjaxError, match="change color"):
        carjax.train(small("color", {"augment.grayscale": 0.1}), tmp_path)


def test_a_network_without_weights_trains_from_scratch_and_says_so(tmp_path, cli):
    changes = {"model.backbone": "tiny_copy", "train.epochs": 1, "augment.crop": 0.01}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BACKBONES, "tiny_copy", BACKBONES["tiny"])
        status, _, errors = cli(
            "train", "--config", "compcars", "--workdir", tmp_path, *flags(QUICK | changes)
        )
    assert (status, "from scratch" in errors) == (0, True), errors
    stem = carjax.load(tmp_path).model.variables.backbone["stem"]
    assert not np.allclose(flat(stem["params"]), flat(load_backbone("tiny")[1]["stem"]["params"]))


def test_rates_fall_by_stage_and_decay_spares_all_but_the_backbones_kernels():
    changes = {"train.optimizer": "sgd", "train.learning_rate": 1.0, "train.warmup": 0.0}
    settings = small(changes=changes | {"train.layer_decay": 0.5, "train.weight_decay": 0.1}).train
    layer = {"kernel": np.ones(1), "bias": np.ones(1)}
    parameters = {"backbone": {"stem": layer, "layer2_0": layer}, "heads": {"tree": layer}}
    optimizer = make_optimizer(settings, BACKBONES["tiny"].backbone, 10)
    updates, _ = optimizer.update(
        optax.tree.ones_like(parameters), optimizer.init(parameters), parameters
    )
    np.testing.assert_allclose(-flat(updates), [0.5, 0.55, 0.125, 0.1375, 1, 1], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "last"), [("cosine", 0), ("linear", 0), ("constant", 1), ("step", 0.1)]
)
def test_schedules_warm_up_and_end_where_they_should(name, last):
    rate = schedule(small(changes={"train.schedule": name, "train.learning_rate": 1.0}).train, 100)
    assert 0 < rate(0) < rate(3) < rate(5) == 1
    assert rate(100) == pytest.approx(last, abs=1e-6)


def test_the_margin_widens_only_the_own_angle():
    angles = np.array([0.7, 1.0, 2.0])
    centers = 3 * np.stack([np.cos(angles), np.sin(angles)], -1)
    outputs = Outputs(None, np.array([[1.0, 0], [1, 0]]), {}, {}, {}, 2)
    batch = Batch(None, None, {}, None, np.array([0, -1]), {})
    loss = ArcFace(None, margin=0.4)({"centers": centers}, outputs, batch, None)
    np.testing.assert_allclose(
        loss, [-log_softmax(ArcFace.scale * np.cos([1.1, 1.0, 2.0]))[0], 0], rtol=1e-4
    )
