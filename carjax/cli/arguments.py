"""Every command's arguments."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

FIELD_PREFIX = "--config."
FIELDS_HELP = "Any field of the config can be set too, as in --config.train.epochs=5."


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="carjax", description="Fine-grained car recognition.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_experiments(commands)
    _add_photo_commands(commands)
    rest, changes = _take_fields(argv, parser)
    arguments = parser.parse_args(rest)
    if changes and "config" not in arguments:
        parser.error(f"this command takes no {FIELD_PREFIX}{next(iter(changes))}")
    arguments.changes = changes
    return arguments


def _take_fields(
    argv: Sequence[str], parser: argparse.ArgumentParser
) -> tuple[list[str], dict[str, str]]:
    rest, changes, words = [], {}, iter(argv)
    for word in words:
        if not word.startswith(FIELD_PREFIX):
            rest.append(word)
            continue
        path, equals, value = word.removeprefix(FIELD_PREFIX).partition("=")
        changes[path] = value if equals else next(words, "--")
        if not equals and changes[path].startswith("--"):
            parser.error(f"{word} needs a value, as in {word}=VALUE")
    return rest, changes


def _command(commands: Any, name: str, handler: str, summary: str) -> argparse.ArgumentParser:
    command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    command.set_defaults(handler=handler)
    command.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="MODULE",
        help="import a module that registers your own backbones, heads or sources",
    )
    return command


def _configured(commands: Any, name: str, handler: str, summary: str) -> argparse.ArgumentParser:
    command = _command(commands, name, handler, summary)
    command.epilog = FIELDS_HELP
    command.add_argument(
        "--config",
        required=True,
        metavar="FILE[:OPTIONS]",
        help="a file or a shipped name, as in compcars:recipe=finetune,backbone=NAME",
    )
    return command


def _add_experiments(commands: Any) -> None:
    train = _configured(commands, "train", "experiments:train", "Train, test and save a model.")
    evaluate = _configured(commands, "eval", "experiments:evaluate", "Test a model on a data set.")
    evaluate.add_argument("run", type=Path, metavar="RUN")
    for command in (train, evaluate):
        command.add_argument("--workdir", type=Path, metavar="DIR", help="by default under runs/")
        hosts = command.add_argument_group("many hosts, each of which runs the same command")
        hosts.add_argument("--distributed", action="store_true", help="as Slurm or MPI set them up")
        hosts.add_argument("--coordinator", metavar="HOST:PORT", help="process 0's address")
        hosts.add_argument("--num_processes", type=int, metavar="N")
        hosts.add_argument("--process_id", type=int, metavar="I")


def _add_photo_commands(commands: Any) -> None:
    pass
