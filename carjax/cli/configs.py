"""From a command's arguments to its config."""

from argparse import Namespace

from ml_collections import ConfigDict

from carjax.config import load_config, override


def config_of(arguments: Namespace) -> ConfigDict:
    return override(load_config(arguments.config), arguments.changes)
