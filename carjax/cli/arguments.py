"""Every command's arguments."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import carjax
from carjax.video import DETECT_EVERY

FIELD_PREFIX = "--config."
FIELDS_HELP = "Any field of the config can be set too, as in --config.train.epochs=5."


class _Version(argparse.Action):
    """As argparse's own action, but it looks the version up only when it is asked for."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"carjax {carjax.__version__}")
        parser.exit()


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="carjax", description="Fine-grained car recognition.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_experiments(commands)
    _add_photo_commands(commands)
    _add_export(commands)
    _add_data_commands(commands)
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
        help="import a module that registers your own losses, evaluators, heads and so on",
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
    evaluate.add_argument("run", type=Path, nargs="?", metavar="RUN", help="without one, zero-shot")
    for command in (train, evaluate):
        command.add_argument("--workdir", type=Path, metavar="DIR", help="by default under runs/")
        hosts = command.add_argument_group("many hosts, each of which runs the same command")
        hosts.add_argument("--distributed", action="store_true", help="as Slurm or MPI set them up")
        hosts.add_argument("--coordinator", metavar="HOST:PORT", help="process 0's address")
        hosts.add_argument("--num_processes", type=int, metavar="N")
        hosts.add_argument("--process_id", type=int, metavar="I")
    report = _command(commands, "report", "experiments:report", "Write a report again.")
    report.add_argument("run", type=Path, metavar="RUN")
    report.add_argument("--root", type=Path, metavar="DIR", help="where the photos are now")
    compare = _command(commands, "compare", "experiments:compare", "Compare finished runs.")
    compare.add_argument(
        "runs", type=Path, nargs="+", metavar="RUN", help="the first is the baseline"
    )
    sweeps = train.add_argument_group("sweeps")
    sweeps.add_argument("--sweep", metavar="NAME", help="run the config file's sweep_NAME")
    sweeps.add_argument(
        "--grid",
        action="append",
        default=[],
        type=_grid_axis,
        metavar="FIELD=A,B",
        help="try each value",
    )
    sweeps.add_argument("--sweep_index", type=int, metavar="N", help="run only this point, from 0")
    sweeps.add_argument("--rank_by", metavar="METRIC", help="a val/ metric that orders the table")


def _grid_axis(text: str) -> tuple[str, list[str]]:
    path, equals, values = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("write it as FIELD=A,B, such as seed=0,1,2")
    return path.removeprefix("config."), values.split(",")


def _add_model_options(command: argparse.ArgumentParser) -> None:
    """Adds the options that `photos.load_predictor` reads."""
    command.add_argument("--run", type=Path, help="a trained run; without one, zero-shot")
    command.add_argument("--color-run", type=Path, metavar="RUN", help="a run that gives the color")
    command.add_argument("--labels", type=Path, metavar="FILE", help="zero-shot names, one a line")
    command.add_argument("--backbone", metavar="NAME", help="SigLIP or CLIP, for zero-shot")
    command.add_argument(
        "--closed-set",
        action="store_true",
        help="take every car to be of one of the run's classes, or of the labels",
    )
    command.add_argument(
        "--cascade",
        type=float,
        metavar="P",
        help="keep a quick first pass's answers that are this likely, such as 0.85; 0 is off",
    )


def _add_photo_commands(commands: Any) -> None:
    predict = _command(commands, "predict", "photos:predict", "Name the cars in photos or videos.")
    _add_model_options(predict)
    predict.add_argument(
        "--draw", type=Path, metavar="DIR", help="save copies with boxes and names"
    )
    predict.add_argument("--largest", action="store_true", help="only each photo's largest car")
    predict.add_argument(
        "--min-size", type=int, default=0, metavar="PIXELS", help="skip narrower or lower cars"
    )
    predict.add_argument(
        "--detect-every",
        type=float,
        default=DETECT_EVERY,
        metavar="SECONDS",
        help="in a video (%(default)s)",
    )
    formats = predict.add_mutually_exclusive_group()
    formats.add_argument(
        "--json", action="store_true", help="one line a photo, or a video's vehicle"
    )
    formats.add_argument("--csv", action="store_true", help="one row a car")

    verify = _command(commands, "verify", "photos:verify", "Are two cars of the same model?")
    verify.add_argument("photos", nargs=2, metavar="PHOTO")
    search = _command(commands, "search", "photos:search", "Find a car's model in a gallery.")
    search.add_argument("photo", metavar="PHOTO")
    search.add_argument("--gallery", type=Path, required=True, metavar="DIR")
    search.add_argument("--top", type=int, default=10, metavar="N", help="how many matches (10)")
    for command in (verify, search):
        command.add_argument("--run", type=Path, required=True)
        command.add_argument("--json", action="store_true")
        command.add_argument(
            "--false-accept-rate",
            "--far",
            dest="far",
            type=float,
            metavar="RATE",
            help="such as 0.01; by default, a probability of 0.5 decides",
        )

    embed = _command(commands, "embed", "photos:embed", "Save pooled features, a row a photo.")
    embed.add_argument("--output", type=Path, required=True, metavar="FILE.npy")
    embed.add_argument("--overwrite", action="store_true", help="even a file that is not carjax's")
    network = embed.add_mutually_exclusive_group(required=True)
    network.add_argument("--run", type=Path)
    network.add_argument("--backbone", metavar="NAME")
    for command in (predict, embed):
        command.add_argument("photos", nargs="+", metavar="PHOTO_OR_DIR")
    for command in (predict, verify, search, embed, _add_serve(commands)):
        command.add_argument(
            "--no-detect",
            dest="detect",
            action="store_false",
            help="take each whole photo as the car",
        )
        command.add_argument("--detector", metavar="NAME", help="a DETR on the Hub or in a folder")
        command.add_argument("--precision", choices=("auto", "float32", "bfloat16", "int8"))


def _add_serve(commands: Any) -> argparse.ArgumentParser:
    serve = _command(commands, "serve", "serve:serve", "Answer over HTTP, and on a web page.")
    _add_model_options(serve)
    serve.add_argument("--gallery", type=Path, metavar="DIR", help="the photos for POST /search")
    serve.add_argument("--host", default="127.0.0.1", help="by default, this machine only")
    serve.add_argument("--port", type=int, default=8000, metavar="N", help="8000; 0 is any")
    serve.add_argument("--token", help="that clients must send; by default, $CARJAX_TOKEN")
    serve.add_argument("--no-token", action="store_true", help="let in anyone who reaches --host")
    serve.add_argument(
        "--queue-size", type=int, default=64, metavar="N", help="photos that may wait (64)"
    )
    return serve


def _add_export(commands: Any) -> None:
    export = _command(commands, "export", "export:export", "Write a model in ONNX, or to share.")
    export.add_argument("--run", type=Path, help="a trained run; without one, zero-shot")
    export.add_argument("--output", type=Path, required=True, metavar="DIR")
    export.add_argument("--format", choices=("onnx", "carjax"), default="onnx", help="onnx")
    export.add_argument("--labels", type=Path, metavar="FILE", help="zero-shot names, one a line")
    export.add_argument("--backbone", metavar="NAME", help="SigLIP or CLIP, for zero-shot")
    onnx = export.add_argument_group("for ONNX")
    onnx.add_argument("--precision", choices=("float32", "int8"), default="float32")
    onnx.add_argument("--closed-set", action="store_true", help="leave the catalog out")
    detector = onnx.add_mutually_exclusive_group()
    detector.add_argument("--detector", metavar="NAME", help="a DETR on the Hub or in a folder")
    detector.add_argument(
        "--no-detect", dest="detect", action="store_false", help="leave the detector out"
    )


def _add_data_commands(commands: Any) -> None:
    audit = _configured(commands, "audit", "data:audit", "Count a data set and list its problems.")
    audit.add_argument("--json", action="store_true")
    audit.add_argument("--workdir", type=Path, metavar="DIR", help="for the files of --labels")
    depth = audit.add_mutually_exclusive_group()
    depth.add_argument("--labels", action="store_true", help="also rank likely wrong labels")
    depth.add_argument("--quick", action="store_true", help="read the annotations, and no photo")
    prepare = _configured(commands, "prepare", "data:prepare", "Pack a data set as TFDS shards.")
    prepare.add_argument("--output", type=Path, required=True, metavar="DIR")
    _command(commands, "backbones", "data:backbones", "List the backbones and their sizes.")
