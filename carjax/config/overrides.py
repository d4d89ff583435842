"""Changes a config by dotted paths, and refuses fields that it does not have."""

import difflib
import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from carjax.errors import CarjaxError

BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", tuple: "like 20,200"}


def flattened(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in config.items():
        nested = isinstance(value, ConfigDict | Mapping)
        fields |= flattened(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return fields


def override(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """Sets `{"train.epochs": 3}` in place. Text is read as the type that its field has."""
    for path, value in changes.items():
        *sections, name = path.split(".")
        if isinstance(value, ConfigDict) and (sections == ["heads"] or path == "extra"):
            with config.unlocked():
                (config.heads if sections else config)[name] = value
            continue
        require_known(path, flattened(config))
        section = config[".".join(sections)] if sections else config
        try:
            section[name] = _converted(value, section.get_type(name))
        except (KeyError, TypeError, ValueError) as error:
            kind = KIND_NAMES.get(section.get_type(name), "text")
            raise CarjaxError(f"{path} should be {kind}, not {value!r}.") from error
    return config


def require_known(path: str, fields: Mapping[str, Any]) -> None:
    if path not in fields:
        alike = [field for field in fields if field.endswith(f".{path.rpartition('.')[2]}")]
        near = difflib.get_close_matches(path, fields, 1, 0.75) or alike[:1]
        hint = f"Did you mean {near[0]}?" if near else "carjax/config/defaults.py lists them all."
        raise CarjaxError(f"The config has no field {path}. {hint}")


def _converted(value: Any, kind: type) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, str) or kind in (str, object):
        return value
    if kind is tuple:
        return tuple(int(item) for item in value.strip("()[]").split(",") if item.strip())
    return BOOLEANS[value.lower()] if kind is bool else kind(value)
