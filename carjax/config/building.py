"""Builds a config in layers: the defaults, a config file's changes, a recipe, and the user's."""

import copy
import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict, FieldReference

from carjax.config.defaults import (
    CLASSIFIER,
    DEFAULT_BACKBONE_NAMES,
    FIELDS,
    HEAD_FIELDS,
    HEADS,
    STRUCTURE,
)
from carjax.config.recipes import EVERY_CLASSIFIER, FROM_THE_PROBE, RECIPES, Changes
from carjax.errors import CarjaxError

BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", tuple: "like a,b"}
SHORTHANDS = {"backbone": "model.backbone"}
BUILT_IN_HEADS = ("auto", "tree", "categorical", "continuous")
# These hold `NAME.SETTING`, for any setting that the loss or the evaluator declares.
OPEN_SECTIONS = ("loss", "evaluator")


class Config(ConfigDict):
    """A ConfigDict that records which fields were assigned, so that a recipe leaves them alone."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self.__dict__.setdefault("_assigned", set()).add(key)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)  # ConfigDict's version would mark every field as assigned.


def head(kind: str, **changes: Any) -> ConfigDict:
    """Returns a head's settings, at an attribute's defaults: it does not tune the backbone."""
    fields = {name: field.default for name, field in HEAD_FIELDS.items()} | {"kind": kind}
    if kind == "tree" or kind not in BUILT_IN_HEADS:
        fields["structure"] = STRUCTURE.default
    for name in changes.keys() - fields.keys():
        # A registered kind may have settings of its own, but none that looks like a typo.
        if kind in BUILT_IN_HEADS or difflib.get_close_matches(name, fields, 1, 0.8):
            raise CarjaxError(f"A {kind} head has no setting {name}. {_hint(name, fields)}")
    return Config(fields | changes)


def classifier(kind: str, **changes: Any) -> ConfigDict:
    """Returns a head's settings, at the defaults for a task that the backbone is tuned for."""
    return head(kind, **{**CLASSIFIER, **changes})


def default_config() -> ConfigDict:
    config = Config()
    for path, field in FIELDS.items():
        *sections, name = path.split(".")
        kind = field.kind or type(field.default)
        _section(config, sections)[name] = FieldReference(field.default, field_type=kind)
    for name, settings in HEADS.items():
        _section(config, ["heads"])[name] = head(**settings)
    for name in OPEN_SECTIONS:
        config[name] = Config()
    return config


def make_config(
    arg: str | None, changes: Changes, recipes: Mapping[str, Changes] | None = None
) -> ConfigDict:
    """Builds what a config file's `get_config(arg)` returns.

    Args:
      arg: the user's text after the file's name, such as `recipe=finetune,backbone=NAME`.
      changes: how this experiment differs from the defaults. A whole new head may be among them.
      recipes: further recipes, or further changes for the usual ones.
    """
    config = _layered([changes])
    vars(config)["_file"] = changes, recipes or {}
    for section in _sections(config):
        vars(section).pop("_assigned", None)
    return override(apply_recipe(config), _parse(arg or "")).lock()


def apply_recipe(config: ConfigDict, beneath: Changes | None = None) -> ConfigDict:
    """Gives each field that was not assigned its value under `config.recipe`, in place.

    `beneath` holds values for the fields that neither the config file nor the recipe sets.
    """
    changes, recipes = vars(config).get("_file", ({}, {}))
    if config.recipe not in (known := {**RECIPES, **recipes}):
        raise CarjaxError(f"There is no recipe {config.recipe!r} here, only {', '.join(known)}.")
    heads = {path: value for path, value in changes.items() if isinstance(value, ConfigDict)}
    fields = {path: value for path, value in changes.items() if path not in heads}
    vars(config)["_beneath"] = beneath or {}  # So that these are not taken for the user's changes.
    layered = _layered([heads, beneath or {}, fields, *recipe_layers(config)])
    current = flattened(config)
    for path, value in flattened(layered).items():
        if path in current and path != "recipe" and not is_assigned(config, path):
            *sections, name = path.split(".")
            ConfigDict.__setitem__(_section(config, sections), name, value)
    return config


def recipe_layers(config: ConfigDict) -> list[Changes]:
    _, recipes = vars(config).get("_file", ({}, {}))
    from_the_probe = FROM_THE_PROBE if finetunes_default_backbone(config) else {}
    return [RECIPES.get(config.recipe, {}), from_the_probe, recipes.get(config.recipe, {})]


def finetunes_default_backbone(config: ConfigDict) -> bool:
    """Whether `finetune` starts from the default backbone's published, pooled features."""
    model = config.model
    is_default = model.backbone in DEFAULT_BACKBONE_NAMES and model.pretrained
    is_changed = config.init_from or model.projection or config.parts.enabled
    return config.recipe == "finetune" and is_default and not is_changed


def is_assigned(config: ConfigDict, path: str) -> bool:
    """Whether the user set the field, or its whole head, once the config had been made."""
    name, _, rest = path.partition(".")
    if not isinstance(config, Config) or name in vars(config).get("_assigned", ()):
        return True
    return bool(rest) and is_assigned(config[name], rest)


def changed_fields(config: ConfigDict) -> dict[str, Any]:
    """Returns the fields that the user or the config file moved from the recipe's values."""
    heads = {
        f"heads.{name}": (head if settings.attribute else classifier)(settings.kind)
        for name, settings in config.heads.items()
        if name not in HEADS
    }
    usual = flattened(_layered([heads, vars(config).get("_beneath", {}), *recipe_layers(config)]))
    return {p: v for p, v in flattened(config).items() if p not in usual or usual[p] != v}


def flattened(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns every field by its dotted path."""
    fields: dict[str, Any] = {}
    for key, value in config.items():
        nested = isinstance(value, ConfigDict | Mapping)
        fields |= flattened(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return fields


def override(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """Sets `{"train.epochs": 3}` in place. Text is read as the type that its field has."""
    _assign(config, changes)
    follows = "recipe" in changes or config.recipe == "finetune"  # Its values follow the backbone.
    return apply_recipe(config, vars(config).get("_beneath")) if follows else config


def require_known(path: str, fields: Mapping[str, Any]) -> None:
    if path not in fields:
        raise CarjaxError(f"The config has no field {path}. {_hint(path, fields)}")


def convert(value: Any, kind: type, path: str) -> Any:
    """Returns `value` as a field of type `kind` holds it. Text may come from a command line."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if kind is tuple and isinstance(value, list):
        return tuple(value)
    if not isinstance(value, str) or kind not in KIND_NAMES:
        return value
    if kind is tuple:
        return tuple(map(_literal, filter(None, re.split(r"[\s,+()\[\]'\"]+", value))))
    try:
        return BOOLEANS[value.lower()] if kind is bool else kind(value)
    except (KeyError, ValueError) as error:
        raise CarjaxError(f"{path} should be {KIND_NAMES[kind]}, not {value!r}.") from error


def _layered(layers: Iterable[Changes]) -> ConfigDict:
    config = default_config()
    for layer in layers:
        _assign(config, layer)
    return config


def _assign(config: ConfigDict, changes: Mapping[str, Any]) -> None:
    for path, value in changes.items():
        *sections, name = (path := SHORTHANDS.get(path, path)).split(".")
        if path.startswith(EVERY_CLASSIFIER):
            classifiers = [key for key, settings in config.heads.items() if not settings.attribute]
            _assign(config, {f"heads.{key}.{name}": value for key in classifiers})
        elif isinstance(value, ConfigDict) and (sections == ["heads"] or path == "extra"):
            with config.unlocked():
                _section(config, sections)[name] = copy.deepcopy(value)
        elif len(sections) == 2 and sections[0] in OPEN_SECTIONS:
            with config.unlocked():
                section = _section(config, sections)
                with section.ignore_type():
                    section[name] = _literal(value)
        else:
            if path not in FIELDS:
                require_known(path, flattened(config))
            section = _section(config, sections)
            kind = section.get_type(name)
            try:
                section[name] = convert(value, kind, path)
            except TypeError as error:
                expected = KIND_NAMES.get(kind, "text")
                raise CarjaxError(f"{path} should be {expected}, not {value!r}.") from error


def _section(config: ConfigDict, names: Iterable[str]) -> ConfigDict:
    for name in names:
        if name not in config:
            ConfigDict.__setitem__(config, name, Config())
        config = config[name]
    return config


def _sections(config: ConfigDict) -> list[ConfigDict]:
    children = [value for value in config.values() if isinstance(value, ConfigDict)]
    return [config, *(section for child in children for section in _sections(child))]


def _literal(value: Any) -> Any:
    """Parses text as JSON if it can, for a setting that has no default to give its type."""
    try:
        return json.loads(value) if isinstance(value, str) else convert(value, tuple, "")
    except ValueError:
        return value


def _hint(path: str, fields: Iterable[str]) -> str:
    alike = [field for field in fields if field.endswith(f".{path.rpartition('.')[2]}")]
    near = difflib.get_close_matches(path, list(fields), 1, 0.75) or alike[:1]
    return f"Did you mean {near[0]}?" if near else "docs/fields.md lists them all."


def _parse(arg: str) -> dict[str, str]:
    options = {}
    for option in filter(str.strip, arg.split(",")):
        key, equals, value = option.partition("=")
        if not equals:
            raise CarjaxError(f"Write a config's options as key=value, such as recipe={option}.")
        options[key.strip()] = value.strip()
    return options
