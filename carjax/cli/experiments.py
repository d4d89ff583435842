"""The commands that take a config."""

import logging
from argparse import Namespace

import jax
from ml_collections import ConfigDict

import carjax
from carjax.cli.printing import print_run
from carjax.config import load_config, override
from carjax.devices import is_lead
from carjax.errors import CarjaxError


def train(arguments: Namespace) -> None:
    _join_hosts(arguments)
    run = carjax.train(config_of(arguments), arguments.workdir)
    if is_lead():
        print_run(run)


def evaluate(arguments: Namespace) -> None:
    _join_hosts(arguments)
    run = carjax.evaluate(arguments.run, config_of(arguments), arguments.workdir)
    if is_lead():
        print_run(run)


def config_of(arguments: Namespace) -> ConfigDict:
    if "recipe" in arguments.changes:
        raise CarjaxError("A recipe goes after the config's name: --config FILE:recipe=NAME.")
    return override(load_config(arguments.config), arguments.changes)


def _join_hosts(arguments: Namespace) -> None:
    place = (arguments.coordinator, arguments.num_processes, arguments.process_id)
    if not arguments.distributed and place == (None, None, None):
        return
    try:
        jax.distributed.initialize(*place)
    except ValueError as error:
        raise CarjaxError(
            f"Could not join the other hosts ({error}). Outside Slurm or MPI, give --coordinator,"
            " --num_processes and --process_id."
        ) from error
    if not is_lead():
        logging.getLogger("carjax").setLevel(logging.ERROR)
