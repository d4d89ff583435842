"""The built-in catalog of car models, and the matching of a user's class names to it."""

import re
import tomllib
import unicodedata
from functools import cache
from importlib.resources import files
from typing import NamedTuple


class Entry(NamedTuple):
    """One car model, over all its generations, trims and body styles."""

    make: str
    model: str
    years: tuple[int, int | None] | None = None
    other_names: tuple[tuple[str, str], ...] = ()
    rare: bool = False


@cache
def load_catalog() -> tuple[Entry, ...]:
    """Reads every entry of the catalog, in the file's order."""
    listed = tomllib.loads(files(__package__).joinpath("catalog.toml").read_text("utf-8"))
    return tuple(
        Entry(make, model)
        for make, models in listed.items()
        for model in re.split(r",\s*", models.strip())
    )


def canonical_make(make: str) -> str | None:
    """Returns the catalog's spelling of a make, or None if the make is unknown."""
    return _makes().get("".join(_words(make)))


def find_entry(make: str | None, model: str) -> Entry | None:
    """Returns the entry with the longest name that a class starts with, if there is one."""
    words = _words(f"{make or ''} {model}")
    starts = ("".join(words[:count]) for count in range(len(words), 0, -1))
    return next(filter(None, map(_entries().get, starts)), None)


def _words(name: str) -> list[str]:
    plain = unicodedata.normalize("NFKD", name.casefold()).encode("ascii", "ignore").decode()
    return re.findall(r"[a-z0-9]+", plain)


@cache
def _makes() -> dict[str, str]:
    return {"".join(_words(entry.make)): entry.make for entry in load_catalog()}


@cache
def _entries() -> dict[str, Entry]:
    return {"".join(_words(f"{entry.make} {entry.model}")): entry for entry in load_catalog()}
