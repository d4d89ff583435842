"""Refuses a config that cannot mean what its author wanted, before any work is done."""

import copy
import math
import os
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from carjax.config import defaults
from carjax.config.building import (
    OPEN_SECTIONS,
    apply_recipe,
    flattened,
    override,
    require_known,
)
from carjax.config.defaults import FIELDS, HEAD_FIELDS, STRUCTURE, Field
from carjax.config.loading import load_config
from carjax.errors import CarjaxError

LIMITS: dict[str, Callable[[Any], bool]] = {
    defaults.POSITIVE: lambda value: value > 0,
    defaults.BELOW_ONE: lambda value: value < 1,
    defaults.AT_MOST_ONE: lambda value: value <= 1,
    defaults.AT_LEAST_TWO: lambda value: value >= 2,
}


def checked(config: ConfigDict | str) -> ConfigDict:
    """Returns a valid copy of a config, or of the one that a name stands for."""
    config = copy.deepcopy(config) if isinstance(config, ConfigDict) else load_config(config)
    fields = flattened(apply_recipe(config))
    override(config, {p: v for p, v in fields.items() if isinstance(v, os.PathLike)})
    for path, value in fields.items():
        section, *_, name = path.split(".") * 2
        if section == "heads":
            if field := {**HEAD_FIELDS, "structure": STRUCTURE}.get(name):
                _check_value(path, value, field)
        elif section not in ("extra", *OPEN_SECTIONS):
            require_known(path, FIELDS)
            _check_value(path, value, FIELDS[path])
    _check_combinations(config)
    return config


def _check_value(path: str, value: Any, field: Field) -> None:
    if isinstance(value, int | float) and not 0 <= value < math.inf:
        raise CarjaxError(f"{path} should be finite and not negative, but is {value}.")
    if isinstance(field.allowed, tuple) and value not in field.allowed:
        raise CarjaxError(f"{path} is one of {', '.join(field.allowed)}; not {value!r}.")
    if isinstance(field.allowed, str) and value is not None:
        numbers, holds = value if isinstance(value, tuple) else [value], LIMITS[field.allowed]
        if not numbers or not all(isinstance(n, int | float) and holds(n) for n in numbers):
            raise CarjaxError(f"{path} should be {field.allowed}, but is {value}.")


def _check_combinations(config: ConfigDict) -> None:
    if config.model.precision == "int8" and config.model.frozen != "all":
        raise CarjaxError("int8 has no gradient, so model.precision=int8 needs model.frozen=all.")
    if config.eval.only and not config.init_from:
        raise CarjaxError("eval.only tests the run that init_from names, and that is unset.")
    if not config.losses:
        raise CarjaxError("losses is empty, so nothing would be learned. The default is `heads`.")
    for section in ("train", "parts") if config.parts.enabled else ("train",):
        if config[section].batch_size % config.train.accumulate:
            raise CarjaxError(f"{section}.batch_size should be a multiple of train.accumulate.")
    if config.train.batch_size % (config.train.samples_per_class * config.train.accumulate or 1):
        raise CarjaxError(
            "train.batch_size should be a multiple of train.samples_per_class x train.accumulate."
        )
    if config.parts.enabled and (config.model.projection or config.train.samples_per_class):
        raise CarjaxError("A part-based run takes no model.projection or train.samples_per_class.")
    if config.parts.enabled and (config.verifier.enabled or config.augment.mixup):
        raise CarjaxError("A part-based run takes neither verifier.enabled nor augment.mixup.")
