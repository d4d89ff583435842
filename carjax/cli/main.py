"""The `carjax` command. Heavy imports wait until a command runs, so that `--help` is instant."""

import gc
import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from carjax import sigterm
from carjax.cli.arguments import parse
from carjax.errors import CarjaxError
from carjax.huge_pages import restart_with_huge_pages

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    if argv is None:  # The process is carjax's own, and no caller's.
        restart_with_huge_pages()
    # A plugin or a config file is the user's own code.
    runs_only_carjax = argv is None and not arguments.plugin and "config" not in arguments
    try:
        _set_up(arguments.plugin, runs_only_carjax)
        module, function = arguments.handler.split(":")
        load = _import_without_gc if argv is None else import_module
        return getattr(load(f"carjax.cli.{module}"), function)(arguments) or 0
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (CarjaxError, OSError) as error:
        print(f"carjax: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("carjax: interrupted. Finished work is kept.", file=sys.stderr)
        return INTERRUPTED
    except sigterm.Terminated:
        print("carjax: terminated. Finished work is kept.", file=sys.stderr)
        return sigterm.STATUS


def _import_without_gc(name: str) -> ModuleType:
    """Imports a module, and keeps the garbage collector from ever searching what that loaded."""
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _set_up(plugins: list[str], runs_only_carjax: bool) -> None:
    from carjax import trace_cache
    from carjax.progress import show_progress
    from carjax.storage import cache_folder

    show_progress()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may lack a name's letters.
    logging.getLogger("absl").setLevel(logging.ERROR)
    # JAX reads these when it is first imported.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_folder("compiled")))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    trace_cache.enabled = runs_only_carjax
    if plugins:
        sys.path.append(os.curdir)
    for plugin in plugins:
        try:
            import_module(plugin)
        except ModuleNotFoundError as error:
            raise CarjaxError(f"--plugin {plugin}: {error}.") from error
