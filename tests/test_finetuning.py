"""Fine-tuning from a probe: low-rank adapters, interpolation, and the default backbone's recipe."""

import jax
import numpy as np
import pytest
from conftest import QUICK, small

import carjax
from carjax import CarjaxError
from carjax.config.checks import checked
from carjax.jobs.run_folder import former_settings
from carjax.models.pretrained import load_backbone

TOP = {"model.backbone": "tiny_vit", "model.frozen": "block_0", "model.precision": "float32"}
TOP |= {"train.backbone_rate": 1.0, "train.probe_epochs": 1, "train.refit": False}


def trained(folder, changes):
    return carjax.load(carjax.train(small("compcars", QUICK | TOP | changes), folder)).model


def test_adapters_change_each_kernel_by_their_rank(tmp_path):
    start = load_backbone("tiny_vit")[1]
    tuned = trained(tmp_path, {"train.adapter_rank": 2}).variables.backbone
    assert jax.tree.structure(tuned) == jax.tree.structure(start)
    change = jax.tree.map(np.subtract, tuned, start)
    assert not any(map(np.any, jax.tree.leaves(change["block_0"])))
    block = change["block_1"]["params"]
    for layer in (block["query"], block["out"], block["mlp"]["fc1"]):
        assert np.linalg.matrix_rank(layer["kernel"], tol=1e-5) == 2
        assert layer["bias"].any()


def test_interpolation_moves_the_result_back_toward_the_start(tmp_path):
    start = load_backbone("tiny_vit")[1]
    whole, part = (
        trained(tmp_path / str(back), {"train.interpolation": back}).variables.backbone
        for back in (0.0, 0.75)
    )
    expected = jax.tree.map(lambda w0, w: 0.75 * w0 + 0.25 * w, start, whole)
    assert not np.allclose(*(w["block_1"]["params"]["out"]["kernel"] for w in (part, start)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), part, expected)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"train.adapter_rank": 4}, "on a frozen backbone"),
        ({"train.interpolation": 0.5}, "on a frozen backbone"),
        ({"train.adapter_rank": 4, "model.frozen": "none"}, "dense layers"),
    ],
)
def test_settings_with_nothing_to_tune_are_refused(tmp_path, changes, reason):
    with pytest.raises(CarjaxError, match=reason):
        carjax.train(small("compcars", QUICK | changes), tmp_path)


def test_only_the_default_backbone_is_tuned_from_its_probe():
    def frozen(name, **assigned):
        config = carjax.load_config(name)
        config.model.update(assigned)
        return checked(config).model.frozen

    assert frozen("compcars:recipe=finetune") == "block_9"
    assert frozen("compcars:recipe=finetune,backbone=siglip2_base_224") == "block_9"
    assert frozen("compcars:recipe=finetune,backbone=resnet50") == "none"
    assert frozen("compcars:recipe=finetune", backbone="resnet50") == "none"
    assert frozen("compcars:recipe=finetune", frozen="none") == "none"
    assert frozen("cars196_retrieval:recipe=finetune") == "none"
    assert carjax.load_config("distill").model.frozen == "none"


def test_a_format_1_run_goes_on_tuning_the_whole_default_backbone():
    recorded = {"model.frozen": "none", "augment.crop": 0.4, "heads.tree.whiten": False}
    config = carjax.load_config("compcars:recipe=finetune")
    settings = former_settings({"format_version": 1, "config": recorded}, config)
    assert recorded.items() <= settings.items()
    assert settings["train.interpolation"] == settings["train.adapter_rank"] == 0
