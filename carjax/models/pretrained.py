"""Finds a backbone by its name, and loads its weights."""

import difflib
import functools
import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from PIL import Image

from carjax.errors import CarjaxError
from carjax.models.backbone import Backbone, Weights
from carjax.models.families.architecture import Architecture
from carjax.models.hub import MissingFile, fetch, fetch_any, fetch_weights
from carjax.models.registry import BACKBONES
from carjax.models.torch_weights import read_torch_weights
from carjax.storage import file_stamp, read_json

log = logging.getLogger(__name__)

# Since version 5, transformers nests the image processor's settings in the first of these.
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
# Of the `argument=value` pairs that a timm checkpoint can record, these keep the standard network.
STANDARD_TIMM_ARGUMENTS = re.compile(
    r"(num_classes|in_chans|bn_momentum|\w*img_size|\w*drop\w*)=.*|global_pool=(avg|token|)"
)


def load_backbone(name: str, seed: int = 0, pretrained: bool = True) -> tuple[Backbone, Weights]:
    """Loads a Hub id, `ID@REVISION`, a folder, a listed name, or `NAME@FILE.safetensors`."""
    if is_state_dict(name):
        kind, _, file = name.partition("@")
        path = Path(file).expanduser().resolve()
        if not path.is_file():
            raise CarjaxError(f"There is no file of weights at {path}.")
        backbone = replace(BACKBONES[kind].backbone, name=f"{kind}@{path}")
        return backbone, _read_weights(backbone, (path,), file_stamp(path))
    if name in BACKBONES and not (pretrained and has_weights(name)):
        backbone = BACKBONES[name].backbone
    else:
        backbone = _describe(BACKBONES[name].hub_id if name in BACKBONES else name)
    if pretrained and has_weights(name):
        files = fetch_weights(backbone.name)
        return backbone, _read_weights(backbone, files, *map(file_stamp, files))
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
    """Reads a checkpoint's architecture and preprocessing from its JSON files."""
    try:
        config = read_json(fetch(name, "config.json"))
    except CarjaxError as error:
        typed = name.partition("@")[0]
        # Hub ids have much in common, so only a very similar one suggests a typing mistake.
        meant = _nearest([typed], _known_names(), similarity=0.85 if "/" in typed else 0.6)
        if meant in (None, typed):
            raise
        raise CarjaxError(f"{error} Did you mean {meant}?") from error
    kind = config.get("architecture") or config.get("model_type") or "unknown"
    arguments = [f"{key}={value}" for key, value in (config.get("model_args") or {}).items()]
    changes = [pair for pair in arguments if not STANDARD_TIMM_ARGUMENTS.fullmatch(pair)]
    if changes or (architecture := _recognize(config)) is None:
        variant = f" ({', '.join(changes)})" if changes else ""
        meant = _nearest([kind, name], filter(has_weights, _known_names())) or "siglip2_base_224"
        raise CarjaxError(
            f"{name} is a kind or variant of {kind} network{variant} that carjax cannot load. The"
            f" nearest that it can is {meant}, and `carjax backbones` lists more."
        )
    folder = Path(name).expanduser()
    name = str(folder.resolve()) if folder.is_dir() else name
    if timm := config.get("pretrained_cfg"):
        settings = timm["input_size"][-1], tuple(timm["mean"]), tuple(timm["std"])
        return Backbone(name, architecture, *settings, timm["interpolation"])
    if kind in BACKBONES and architecture == BACKBONES[kind].backbone.architecture:
        return replace(BACKBONES[kind].backbone, name=name)
    return Backbone(name, architecture, *_processor_settings(name))


def _recognize(config: dict[str, Any]) -> Architecture | None:
    """Asks each family, and then looks for a backbone registered under the checkpoint's name."""
    for family in Architecture.families.values():
        if architecture := family.from_config(config):
            return architecture
    entry = BACKBONES.get(config.get("architecture") or config.get("model_type", ""))
    return entry.backbone.architecture if entry else None


def _processor_settings(name: str) -> tuple[int, Any, Any, str]:
    """The size, mean, standard deviation and interpolation of a model of transformers."""
    try:
        processor = read_json(fetch_any(name, PROCESSOR_FILES))
        processor = processor.get("image_processor", processor)
        if "size" not in processor:
            processor = read_json(fetch(name, PROCESSOR_FILES[1]))
    except MissingFile as error:
        raise MissingFile(f"{error} Save the model's image processor beside it.") from error
    size = (processor.get("do_center_crop", True) and processor.get("crop_size")) or processor[
        "size"
    ]
    if isinstance(size, dict):
        size = size.get("height") or size["shortest_edge"]
    mean, std = (0.0,) * 3, (1.0,) * 3
    if processor.get("do_normalize", True):
        mean, std = tuple(processor["image_mean"]), tuple(processor["image_std"])
    resampling = Image.Resampling(processor.get("resample", Image.Resampling.BILINEAR))
    return size, mean, std, resampling.name.lower()


def _known_names() -> list[str]:
    hub_ids = [entry.hub_id for entry in BACKBONES.values() if entry.hub_id]
    examples = [name for family in Architecture.families.values() for name in family.examples]
    return [*BACKBONES, *hub_ids, *examples]


def _nearest(queries: list[str], names: Iterable[str], similarity: float = 0.6) -> str | None:
    """Tries each query in turn, for the most similar name or else one that contains it."""
    by_lowercase = {name.lower(): name for name in names}
    for query in map(str.lower, queries):
        close = difflib.get_close_matches(query, by_lowercase, 1, similarity)
        if close := close or [name for name in by_lowercase if query in name]:
            return by_lowercase[close[0]]
    return None


@functools.lru_cache(maxsize=1)  # A sweep asks for the same weights at every point.
def _read_weights(backbone: Backbone, files: tuple[Path, ...], *stamps: str) -> Weights:
    family = backbone.architecture
    names = family.checkpoint_names, family.unused_tensors, family.optional_prefix
    return read_torch_weights(files, backbone.weight_shapes(), *names)
