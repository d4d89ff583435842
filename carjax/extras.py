"""The optional dependencies, and the one message that says how to install them."""

from importlib.util import find_spec

from carjax.errors import CarjaxError


def require_extra(extra: str, *modules: str) -> None:
    """Raises unless `modules`, which that extra of pyproject.toml installs, are all present."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise CarjaxError(
            f"This needs carjax's `{extra}` extra, for {', '.join(missing)}. In carjax's folder,"
            f' run: pip install ".[{extra}]"'
        )
