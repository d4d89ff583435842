"""Loads a config file, by its path or by the name it is shipped under."""

import runpy
import sys
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from carjax.errors import CarjaxError

PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, and beside it in a checkout.
SHIPPED = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"


def load_config(name: str | Path) -> ConfigDict:
    """Loads a config named as for `--config`: `compcars`, or `my.py:recipe=finetune`."""
    file, arg = _split(str(name))
    namespace = run_config_file(name)
    if "get_config" not in namespace:
        raise CarjaxError(f"{file} has no get_config(arg) function.")
    try:
        return namespace["get_config"](*filter(None, [arg])).lock()
    except (AttributeError, KeyError) as error:
        raise CarjaxError(f"In {file}: {error}") from error


def run_config_file(name: str | Path) -> dict[str, Any]:
    file = _split(str(name))[0]
    path = Path(file).expanduser()
    if not path.is_file():
        path = SHIPPED / f"{file}.py"
    if not path.is_file():
        shipped = ", ".join(sorted(path.stem for path in SHIPPED.glob("*.py")))
        raise CarjaxError(f"There is no config {file}. Give a file, or one of {shipped}.")
    # As with a script, the modules beside a config can be imported by it.
    if path.parent.resolve() != SHIPPED and str(path.parent.resolve()) not in sys.path:
        sys.path.append(str(path.parent.resolve()))
    return runpy.run_path(str(path))


def _split(name: str) -> tuple[str, str]:
    file, suffix, arg = name.partition(".py:")
    if suffix or name.endswith(".py"):
        return file + suffix.rstrip(":"), arg
    file, _, arg = name.partition(":")
    return file, arg
