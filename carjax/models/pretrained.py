"""Finds a backbone by its name, and loads its weights."""

import functools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from PIL import Image

from carjax.errors import CarjaxError
from carjax.models.backbone import Backbone, Weights
from carjax.models.families.dinov2 import Dinov2
from carjax.models.families.siglip import Siglip
from carjax.models.hub import WEIGHTS_FILE, fetch
from carjax.models.registry import BACKBONES
from carjax.models.torch_weights import read_torch_weights
from carjax.storage import file_stamp, read_json

log = logging.getLogger(__name__)


def load_backbone(name: str, seed: int = 0, pretrained: bool = True) -> tuple[Backbone, Weights]:
    """Loads a Hub id, a folder laid out like one, a catalog name, or `NAME@FILE.safetensors`."""
    if is_state_dict(name):
        kind, _, file = name.partition("@")
        path = Path(file).expanduser().resolve()
        if not path.is_file():
            raise CarjaxError(f"There is no file of weights at {path}.")
        backbone = replace(BACKBONES[kind].backbone, name=f"{kind}@{path}")
        return backbone, _read_weights(backbone, path, file_stamp(path))
    if name in BACKBONES and not (pretrained and has_weights(name)):
        backbone = BACKBONES[name].backbone
    else:
        backbone = _describe(BACKBONES[name].hub_id if name in BACKBONES else name)
    if pretrained and has_weights(name):
        path = fetch(backbone.name, WEIGHTS_FILE)
        return backbone, _read_weights(backbone, path, file_stamp(path))
    reason = "has no published weights" if pretrained else "is not pretrained"
    log.info("The %s backbone %s: it starts from scratch, untrained.", name, reason)
    return backbone, jax.device_get(jax.jit(backbone.initial_weights)(jax.random.key(seed)))


def is_state_dict(name: str) -> bool:
    """Whether `name` is `NAME@FILE`, as opposed to a folder with `@` in its path."""
    kind, _, file = name.partition("@")
    return bool(file) and kind in BACKBONES and not Path(name).is_dir()


def has_weights(name: str) -> bool:
    """False for the listed backbones that have no published weights."""
    return name not in BACKBONES or BACKBONES[name].hub_id is not None


def _describe(name: Any) -> Backbone:
    config = read_json(fetch(name, "config.json"))
    kind = config.get("architecture") or config.get("model_type")
    transformer = Siglip.from_checkpoint(config) or Dinov2.from_checkpoint(config)
    if transformer is None and kind not in BACKBONES:
        raise CarjaxError(f"{name} is a {kind} network, which `carjax backbones` does not list.")
    folder = Path(name).expanduser()
    name = str(folder.resolve()) if folder.is_dir() else name
    if transformer is None and "pretrained_cfg" not in config:
        return replace(BACKBONES[kind].backbone, name=name)
    architecture = transformer or BACKBONES[kind].backbone.architecture
    return Backbone(name, architecture, *_input_settings(name, config))


def _input_settings(name: str, config: dict[str, Any]) -> tuple[int, Any, Any, str]:
    """The size, mean, standard deviation and interpolation that the weights were trained with."""
    if timm := config.get("pretrained_cfg"):
        return (
            timm["input_size"][-1],
            tuple(timm["mean"]),
            tuple(timm["std"]),
            timm["interpolation"],
        )
    processor = read_json(fetch(name, "preprocessor_config.json"))
    size = (processor.get("crop_size") or processor["size"])["height"]
    interpolation = Image.Resampling(processor["resample"]).name.lower()
    return size, tuple(processor["image_mean"]), tuple(processor["image_std"]), interpolation


@functools.lru_cache(maxsize=1)  # A sweep asks for the same weights at every point.
def _read_weights(backbone: Backbone, path: Path, stamp: str) -> Weights:
    family = backbone.architecture
    shapes = backbone.weight_shapes()
    return read_torch_weights(path, shapes, family.checkpoint_names, family.unused_tensors)
