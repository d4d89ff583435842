"""Named components that a user's module can add to, and a hash of the code behind a run."""

import contextlib
import functools
import inspect
import marshal
import sys
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

from carjax.errors import CarjaxError
from carjax.storage import fingerprint

PACKAGE = Path(__file__).parent


class Registry[Component](dict[str, Component]):
    """Components of one kind by name. A name that is missing is a message for the user."""

    def __init__(self, kind: str, built_in: dict[str, Component]) -> None:
        super().__init__(built_in)
        self.kind = kind

    def __missing__(self, name: str) -> Component:
        raise CarjaxError(
            f"There is no {self.kind} called {name!r}, only {', '.join(self)}. For one of your"
            " own, import its module in your config, or name it with --plugin."
        )


def code_version(components: Iterable[Any]) -> dict[str, Any]:
    """Returns carjax's version, a hash of its source, and one of each plugin in `components`."""
    plugins: dict[str, list[str]] = {}
    for component in components:
        name = getattr(component, "__module__", None) or type(component).__module__
        if name.partition(".")[0] != "carjax":
            plugins.setdefault(name, []).extend(_source_of(component, sys.modules.get(name)))
    hashes = {name: fingerprint(sorted(set(sources))) for name, sources in plugins.items()}
    return {"version": version("carjax"), "source": source_hash(), "plugins": hashes}


@functools.cache
def source_hash() -> str:
    return fingerprint([path.read_text("utf-8") for path in sorted(PACKAGE.rglob("*.py"))])


def _source_of(component: Any, module: ModuleType | None) -> Iterator[str]:
    """Yields the source of the component's file, and of the files beside it that it imports."""
    if module is None or not getattr(module, "__file__", None):
        # It was defined in a notebook or in the config file, so its functions stand for it.
        members = vars(component).values() if inspect.isclass(component) else [component]
        for function in filter(inspect.isfunction, members):
            try:
                yield inspect.getsource(function)
            except OSError:
                yield marshal.dumps(function.__code__, 2).hex()
        return
    folder, modules = Path(str(module.__file__)).parent, [module]
    for each in modules:
        with contextlib.suppress(OSError):
            yield inspect.getsource(each)
        for used in map(inspect.getmodule, list(vars(each).values())):
            parents = Path(getattr(used, "__file__", None) or "").parents
            beside = folder in parents[:2] and PACKAGE not in parents
            if used and beside and used not in modules:
                modules.append(used)
