"""Every network against stored outputs of its PyTorch original, on the same seeded weights.

`parity/store_outputs.py` makes them. The published weights are checked in test_parity.py.
"""

import json
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from parity import seeded
from safetensors.numpy import save_file

from carjax.models import detr
from carjax.models.families.architecture import Architecture
from carjax.models.families.convnext import ConvNeXt
from carjax.models.families.densenet import DenseNet
from carjax.models.families.efficientnet import EfficientNet, MobileNetV3
from carjax.models.families.googlenet import GoogLeNet
from carjax.models.families.inception import InceptionResNetV2, InceptionV4
from carjax.models.families.mobilenet import MobileNet
from carjax.models.families.plain import AlexNet, OverFeat, Vgg16
from carjax.models.families.resnet import ResNet
from carjax.models.families.vit import TimmVit
from carjax.models.pretrained import load_backbone
from carjax.models.registry import BACKBONES, IMAGENET, register_backbone
from carjax.models.text import TextTower
from carjax.models.torch_weights import read_torch_weights

STORED = Path(__file__).with_name("parity")
TOLERANCE = 2e-5
# Optimizing the code would take longer than running it.
QUICK_COMPILE = {"xla_backend_optimization_level": 0}
# These cases are bare state dicts. The others are folders, with a config.json.
STATE_DICTS = {
    "alexnet": AlexNet(),
    "overfeat": OverFeat(),
    "vgg16": Vgg16(),
    "googlenet": GoogLeNet(),
    "inception_v4": InceptionV4(),
    "inception_resnet_v2": InceptionResNetV2(),
    "resnet_basic": ResNet((2, 1, 1, 1), bottleneck=False),
    "resnet_bottleneck": ResNet((2, 1, 1, 1), bottleneck=True),
    "densenet": DenseNet((2, 2), growth=4),
    "convnext": ConvNeXt((2, 1, 1, 1), width=4),
    "mobilenet": MobileNet(0.25),
    "efficientnet": EfficientNet(0.3, 0.3, tensorflow=True),
    "mobilenetv3": MobileNetV3(large=False, width=0.5),
    "timm_vit": TimmVit(16, 64, 2, 2, 24, 8),
}
FOLDERS = {
    "transformers_resnet": "TransformersResNet",
    "vit": "Vit",
    "clip": "Clip",
    "clip_vision": "Clip",
    "siglip": "Siglip",
    "siglip_vision": "Siglip",
    "dinov2": "Dinov2",
}


@pytest.fixture
def stored(case, tmp_path):
    """Writes the case's checkpoint into `tmp_path`, and gives its input size and its outputs."""
    outputs = dict(np.load(STORED / f"{case}.npz"))
    checkpoint = json.loads(outputs.pop("checkpoint").item())
    for name, content in checkpoint.get("files", {}).items():
        (tmp_path / name).write_text(json.dumps(content))
    seeded.write_tokenizer(tmp_path)
    weights = tmp_path / "model.safetensors"
    save_file(seeded.tensors(checkpoint["shapes"], checkpoint["gain"]), weights)
    yield checkpoint["size"], outputs
    weights.unlink()


def error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def assert_matches(ours, theirs):
    assert error(ours, theirs) < TOLERANCE
    # Random weights can drown the input, and then any network would pass.
    assert error(theirs[0], theirs[1]) > 1000 * TOLERANCE


def with_transposed_kernels(weights):
    """Swaps the rows and columns of each convolution, as a wrong conversion would."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1) if x.ndim == 4 else x, weights)


@partial(jax.jit, static_argnums=0, compiler_options=QUICK_COMPILE)
def run_stage(stage, weights, x):
    return stage.apply(weights, x, False)


def features(backbone, weights, pixels):
    """Runs a stage at a time, so that a block which repeats is compiled only once."""
    x = np.float32((pixels / 255 - backbone.mean) / backbone.std)
    for name, stage in backbone.stages.items():
        x = run_stage(stage, weights[name], x)
    return x


@pytest.mark.parametrize("case", [*STATE_DICTS, *FOLDERS])
def test_features_equal_pytorchs(case, stored, tmp_path, monkeypatch):
    size, outputs = stored
    if case in FOLDERS:
        backbone, weights = load_backbone(str(tmp_path))
        assert type(backbone.architecture).__name__ == FOLDERS[case]
    else:
        monkeypatch.setitem(BACKBONES, "case", None)
        register_backbone("case", STATE_DICTS[case])
        backbone, weights = load_backbone(f"case@{tmp_path / 'model.safetensors'}")
    weights, pixels = jax.device_put(weights), seeded.pixels(size)
    assert_matches(features(backbone, weights, pixels), outputs["features"])

    first = next(iter(backbone.stages))
    wrong = weights | {first: with_transposed_kernels(weights[first])}
    assert error(features(backbone, wrong, pixels), outputs["features"]) > 100 * TOLERANCE


def test_every_family_has_a_case():
    ours = {n for n, kind in Architecture.families.items() if kind.__module__.startswith("carjax.")}
    assert ours == {type(family).__name__ for family in STATE_DICTS.values()} | {*FOLDERS.values()}


@pytest.mark.parametrize("case", ["siglip", "clip"])
def test_text_features_equal_pytorchs(stored, tmp_path):
    _, outputs = stored
    tower = TextTower.of(load_backbone(str(tmp_path))[0])
    assert_matches(tower.embed(seeded.TEXTS), outputs["texts"])
    assert tower.logit_scale == pytest.approx(outputs["logit_scale"].item())
    swapped = tower.embed(["red a audi a4 2012"])
    assert error(swapped[0], outputs["texts"][0]) > 100 * TOLERANCE


@pytest.mark.parametrize("case", ["detr"])
def test_detections_equal_pytorchs(stored, tmp_path):
    size, outputs = stored
    network = detr.Detr(detr.DetrSize(16, 24, 2, 2, 3, 4, (1, 1, 1, 1)), "float32")
    x = np.float32((seeded.pixels(size)[:, :64] / 255 - IMAGENET[0]) / IMAGENET[1])
    shapes = jax.eval_shape(network.init, jax.random.key(0), x)
    weights = read_torch_weights(tmp_path / "model.safetensors", shapes, detr.CHECKPOINT_NAMES, "")
    detect = jax.jit(network.apply, compiler_options=QUICK_COMPILE)
    logits, boxes = detect(weights, x)
    assert_matches(logits, outputs["logits"])
    assert_matches(boxes, outputs["boxes"])

    weights["params"]["resnet_stem"] = with_transposed_kernels(weights["params"]["resnet_stem"])
    assert error(detect(weights, x)[0], outputs["logits"]) > 100 * TOLERANCE
