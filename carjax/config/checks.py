"""Refuses a config that cannot mean what its author wanted, before any work is done."""

import copy
import math
import os
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from carjax.config.defaults import CONSTRAINTS, PRECISIONS, default_config
from carjax.config.loading import load_config
from carjax.config.overrides import flattened, override, require_known
from carjax.errors import CarjaxError

CHOICES = {
    "data.crop": ("box", "detector", "none"),
    "model.precision": PRECISIONS,
    "parts.proposals": ("learned", "selective_search"),
    "parts.constraint": CONSTRAINTS,
    "train.optimizer": ("adamw", "sgd"),
    "train.schedule": ("cosine", "linear", "constant", "step"),
}
RANGES: list[tuple[str, Callable[[Any], bool], str]] = [
    (
        "above 0",
        lambda value: value > 0,
        "train.epochs train.batch_size train.accumulate train.learning_rate train.layer_decay"
        " eval.every eval.batch_size data.workers data.photos_per_class parts.batch_size",
    ),
    (
        "below 1",
        lambda value: value < 1,
        "data.val_fraction data.test_fraction data.set_aside train.warmup augment.crop"
        " data.tune_on_verification parts.jitter",
    ),
    (
        "at most 1",
        lambda value: value <= 1,
        "augment.quarter_turns augment.translation augment.noise augment.motion_blur"
        " augment.grayscale augment.erasing train.average",
    ),
    ("at least 2", lambda value: value >= 2, "verifier.folds"),
    ("a list of sizes above 0", lambda sizes: min(sizes, default=0) > 0, "verifier.pca_sizes"),
]


def checked(config: ConfigDict | str) -> ConfigDict:
    """A copy of a config, or the one that a name stands for, with its paths as text."""
    config = copy.deepcopy(config) if isinstance(config, ConfigDict) else load_config(config)
    override(config, {p: v for p, v in flattened(config).items() if isinstance(v, os.PathLike)})
    _check(config)
    return config


def _check(config: ConfigDict) -> None:
    fields, known = flattened(config), flattened(default_config())
    for path, value in fields.items():
        if not path.startswith(("heads.", "extra.")):
            require_known(path, known)
        is_own = path.startswith("extra.")
        if isinstance(value, int | float) and not is_own and not 0 <= value < math.inf:
            raise CarjaxError(f"{path} should be finite and not negative, but is {value}.")
    for path, choices in CHOICES.items():
        if fields[path] not in choices:
            raise CarjaxError(f"{path} is one of {', '.join(choices)}; not {fields[path]!r}.")
    for requirement, holds, paths in RANGES:
        for path in paths.split():
            if fields[path] is not None and not holds(fields[path]):
                raise CarjaxError(f"{path} should be {requirement}, but is {fields[path]}.")
    if config.model.precision == "int8" and config.model.frozen != "all":
        raise CarjaxError("int8 has no gradient, so model.precision=int8 needs model.frozen=all.")
    if config.eval.only and not config.init_from:
        raise CarjaxError("eval.only tests the run that init_from names, and that is unset.")
    for section in ("train", "parts")[: 1 + config.parts.enabled]:
        if config[section].batch_size % config.train.accumulate:
            raise CarjaxError(f"{section}.batch_size should be a multiple of train.accumulate.")
    if config.parts.enabled and (config.verifier.enabled or config.augment.mixup):
        raise CarjaxError("A part-based run takes neither verifier.enabled nor augment.mixup.")
