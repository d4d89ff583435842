"""From a command's arguments to its config."""

from argparse import Namespace

from ml_collections import ConfigDict

from carjax.config import load_config, override
from carjax.errors import CarjaxError


def config_of(arguments: Namespace) -> ConfigDict:
    return override(load_config(arguments.config), without_recipe(arguments.changes))


def without_recipe(changes: dict) -> dict:
    if "recipe" in changes:
        raise CarjaxError("A recipe goes after the config's name: --config FILE:recipe=NAME.")
    return changes
