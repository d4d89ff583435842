"""Finds a backbone by name, on the Hugging Face Hub or in a folder, and loads its weights."""

import logging
import re
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import jax
import numpy as np
from flax.traverse_util import empty_node, flatten_dict, unflatten_dict
from PIL import Image
from safetensors import SafetensorError, safe_open

from carjax.errors import CarjaxError
from carjax.models.backbone import FAMILIES, Backbone, Weights
from carjax.models.resnet import ResNet
from carjax.models.siglip import Siglip
from carjax.storage import read_json

log = logging.getLogger(__name__)

WEIGHTS_FILE = "model.safetensors"
UNTRAINED = {
    "tiny": ResNet(depths=(1, 1), bottleneck=False, width=16),
    "tiny_vit": Siglip(32, 64, 2, num_attention_heads=2, image_size=32, patch_size=8),
}
TORCH_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
TORCH_KERNEL_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}


def load_backbone(name: str, seed: int = 0, pretrained: bool = True) -> tuple[Backbone, Weights]:
    """`name` is a Hub id, a folder laid out like a Hub repository, or one of `UNTRAINED`."""
    backbone = describe_backbone(name)
    if pretrained and name not in UNTRAINED:
        return backbone, _read_weights(backbone, _fetch(name, WEIGHTS_FILE))
    log.info("The %s backbone is untrained: it starts from random weights.", name)
    return backbone, jax.device_get(jax.jit(backbone.initial_weights)(jax.random.key(seed)))


def describe_backbone(name: str) -> Backbone:
    if name in UNTRAINED:
        return Backbone(name, UNTRAINED[name], 32, (0.5,) * 3, (0.5,) * 3, "bilinear")
    config = read_json(_fetch(name, "config.json"))
    matches = (family.from_checkpoint(config) for family in FAMILIES.values())
    architecture = next(filter(None, matches), None)
    if architecture is None:
        kind = config.get("architecture") or config.get("model_type")
        raise CarjaxError(f"{name} is a {kind} network. carjax has: {', '.join(FAMILIES)}.")
    folder = Path(name).expanduser()
    lasting_name = str(folder.resolve()) if folder.is_dir() else name
    return Backbone(lasting_name, architecture, *_input_settings(name, config))


def _input_settings(name: str, config: dict[str, Any]) -> tuple[int, list[float], list[float], str]:
    """The size, mean, standard deviation and interpolation that the weights were trained with."""
    if timm := config.get("pretrained_cfg"):
        return timm["input_size"][-1], timm["mean"], timm["std"], timm["interpolation"]
    processor = read_json(_fetch(name, "preprocessor_config.json"))
    size = (processor.get("crop_size") or processor["size"])["height"]
    interpolation = Image.Resampling(processor["resample"]).name.lower()
    return size, processor["image_mean"], processor["image_std"], interpolation


def _fetch(name: str, filename: str) -> Path:
    folder = Path(name).expanduser()
    if (folder / filename).is_file():
        return folder / filename
    if folder.is_dir() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise CarjaxError(
            f"There is no {folder / filename}. A backbone is a Hub id such as facebook/dinov2-small,"
            f" a folder with that repository's files, or one of {', '.join(UNTRAINED)}."
        )
    if isinstance(cached := hub.try_to_load_from_cache(name, filename), str):
        return Path(cached)
    try:
        if filename == WEIGHTS_FILE:
            size = hub.get_hf_file_metadata(hub.hf_hub_url(name, filename)).size or 0
            log.info("Downloading %s from the Hugging Face Hub: %.0f MB, once.", name, size / 1e6)
        return Path(hub.hf_hub_download(name, filename))
    except Exception as error:  # The Hub client lets its HTTP library's own errors through.
        raise CarjaxError(
            f"Could not download {filename} of {name} from the Hugging Face Hub"
            f" ({type(error).__name__}). Check the name and the connection. Offline, give a local"
            " folder with the repository's files (--config.model.backbone=DIR), or use a small"
            " untrained network (--config.model.backbone=tiny)."
        ) from error


def _read_weights(backbone: Backbone, path: Path) -> Weights:
    """Fills every weight from the file, and refuses a file with a tensor missing or left over."""
    architecture = backbone.architecture
    weights = flatten_dict(backbone.weight_shapes(), keep_empty_nodes=True)
    names = {
        key: _checkpoint_name(key, architecture.checkpoint_names)
        for key, shape in weights.items()
        if shape is not empty_node
    }
    try:
        with safe_open(path, "numpy") as file:
            unused = re.compile(architecture.unused_tensors)
            stored = {name for name in file.keys() if not unused.fullmatch(name)}  # noqa: SIM118
            _require_same_tensors(path, stored, set(names.values()))
            for key, name in names.items():
                tensor = file.get_tensor(name)
                if key[-1] == "kernel":
                    tensor = tensor.transpose(TORCH_KERNEL_AXES.get(tensor.ndim))
                if tensor.shape != weights[key].shape:
                    raise CarjaxError(f"{name} in {path} has another shape than config.json gives.")
                weights[key] = np.ascontiguousarray(tensor, np.float32)
    except SafetensorError as error:
        raise CarjaxError(f"{path} is damaged ({error}). Download it again.") from error
    return unflatten_dict(weights)


def _checkpoint_name(key: tuple[str, ...], renames: tuple[tuple[str, str], ...]) -> str:
    stage, _collection, *modules, leaf = key
    name = ".".join([stage, *modules, TORCH_LEAVES.get(leaf, leaf)])
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def _require_same_tensors(path: Path, stored: set[str], wanted: set[str]) -> None:
    faults = [
        f"{len(names)} {fault} (such as {min(names)})"
        for fault, names in (("missing", wanted - stored), ("unexpected", stored - wanted))
        if names
    ]
    if faults:
        raise CarjaxError(f"The tensors of {path} do not fit config.json: {', '.join(faults)}.")
