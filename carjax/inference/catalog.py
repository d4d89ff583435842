"""The built-in catalog of car models, and the matching of a user's class names to it.

The first lines of catalog.toml describe its format.
"""

import re
import tomllib
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from itertools import accumulate, product
from typing import Any, NamedTuple

Name = tuple[str, str]  # A make and a model.

LINE = re.compile(
    r"(?P<model>[^(=~]+?)"
    r"(?: \((?P<first>\d{4})(?P<span>-(?P<last>\d{4})?)?\))?"
    r"(?P<rare> rare)?"
    r"(?: = (?P<other_names>[^(=~]+))?"
    r"(?: ~ (?P<variants>[^(=~]+))?"
)
# A word also ends where letters meet digits, as in `golf3` and `RX350`. An engine's size stays
# whole, so that `Mazda 3 2.3` is no Mazda 323.
WORD = re.compile(r"[a-z]+|[0-9][.,][0-9](?![0-9])|[0-9]+")
ACCENT = re.compile("[\u0300-\u036f]")
YEARS = frozenset(map(str, range(1900, 2100)))
BODY_STYLES = frozenset(
    {"sedan", "saloon", "hatchback", "hatch", "coupe", "convertible", "cabriolet", "roadster"}
    | {"spider", "spyder", "fastback", "wagon", "estate", "suv", "mpv", "minivan", "van", "pickup"}
)
MOST_WORDS = 16  # More than in any name of the catalog, with its make written twice.


class Entry(NamedTuple):
    """One car model, over all its generations, trims and body styles.

    Attributes:
      years: the first and last model years, or None if they are not known. The last is None for
        a model that is still made.
      other_names: the makes and models that the same car is also sold as.
      rare: whether it is a concept or racing car, or was made in very small numbers.
    """

    make: str
    model: str
    years: tuple[int, int | None] | None = None
    other_names: tuple[Name, ...] = ()
    rare: bool = False

    @property
    def names(self) -> tuple[Name, ...]:
        """Every make and model that the car is sold as, starting with its own."""
        return ((self.make, self.model), *self.other_names)


@cache
def load_catalog() -> tuple[Entry, ...]:
    """Returns every entry of the catalog, in the file's order."""
    return tuple(_variants_by_entry())


def canonical_make(make: str) -> str | None:
    """Returns the catalog's spelling of a make or of its alias, or None if it is unknown."""
    return _makes_by_key().get(name_key(make))


def find_entry(make: str | None, model: str) -> Entry | None:
    """Returns the entry that a user's class is, or None if the catalog does not have it.

    The class matches the longest name that it starts with, which leaves out trims and body
    styles. Case, accents, punctuation, spacing and years are ignored. The make may be given in
    `make`, at the start of `model`, or in both. A class with no make must be the whole name of
    exactly one model, apart from a year and a body style: `Golf` is a car, and `golf cart` is not.
    """
    words = _words(f"{make or ''} {model}")[:MOST_WORDS]
    without_years = [word for word in words if word not in YEARS]
    # What looks like a year may be part of the model, as in `2015 Peugeot 2008` and `S2000`.
    without_leading_year = words[1:] if words and words[0] in YEARS else words
    return (
        _longest_match(without_years)
        or _longest_match(without_leading_year)
        or _match_without_make(without_years)
        or _match_without_make(without_leading_year)
    )


def _longest_match(words: list[str]) -> Entry | None:
    entries = _entries_by_key()
    for key in reversed(list(accumulate(words))):
        if key in entries:
            return entries[key]
    return None


def _match_without_make(words: list[str]) -> Entry | None:
    entries = _entries_by_model_key()
    entry = entries.get("".join(words))
    if entry is None and words and words[-1] in BODY_STYLES:
        return _match_without_make(words[:-1])
    return entry


def _words(name: str) -> list[str]:
    """Splits a name into lowercase words and numbers, with no accents or punctuation."""
    plain = ACCENT.sub("", unicodedata.normalize("NFKD", name).casefold())
    return WORD.findall(plain.replace("&", " and "))


def name_key(name: str) -> str:
    """Returns the form in which names are compared: `Citroën C-Zero` is `citroenczero`."""
    return "".join(_words(name))


@cache
def _read_file() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("catalog.toml").read_text("utf-8"))


@cache
def _variants_by_entry() -> dict[Entry, tuple[Name, ...]]:
    return dict(
        _parse_line(make, line)
        for make, lines in _read_file()["models"].items()
        for line in lines.splitlines()
    )


def _parse_line(make: str, line: str) -> tuple[Entry, tuple[Name, ...]]:
    """Parses one model's line into its entry and its variants."""
    parts = LINE.fullmatch(line)
    if parts is None:
        raise ValueError(f"catalog.toml has a malformed line under {make}: {line!r}")
    years = None
    if parts["first"]:
        last = parts["last"] if parts["span"] else parts["first"]
        years = (int(parts["first"]), int(last) if last else None)
    other_names = _parse_names(make, parts["other_names"])
    entry = Entry(make, parts["model"], years, other_names, rare=bool(parts["rare"]))
    return entry, _parse_names(make, parts["variants"])


def _parse_names(make: str, text: str | None) -> tuple[Name, ...]:
    """Parses a list such as `Jazz, Acura: RL`, where a bare model belongs to `make`."""
    if text is None:
        return ()
    names = (name.rpartition(": ") for name in text.split(", "))
    return tuple((other_make or make, model) for other_make, _, model in names)


@cache
def _makes_by_key() -> dict[str, str]:
    sold_as = {make for entry in load_catalog() for make, _ in entry.names}
    makes = {name_key(make): make for make in sold_as}
    for make, aliases in _read_file()["aliases"].items():
        makes.update(dict.fromkeys(map(name_key, aliases), make))
    return makes


@cache
def _make_prefixes(make: str) -> list[str]:
    """Lists the keys that may come before a model: any spelling of its make, once or twice."""
    make = canonical_make(make) or make
    spellings = [name_key(name) for name in (make, *_read_file()["aliases"].get(make, ()))]
    return spellings + [first + second for first, second in product(spellings, repeat=2)]


def _keys_and_entries() -> Iterator[tuple[str, Entry]]:
    """Yields the key of every way to write each entry with its make."""
    for entry, variants in _variants_by_entry().items():
        for make, model in (*entry.names, *variants):
            model_key = name_key(model)
            for prefix in _make_prefixes(make):
                yield prefix + model_key, entry


@cache
def _entries_by_key() -> dict[str, Entry]:
    return dict(_keys_and_entries())


@cache
def _entries_by_model_key() -> dict[str, Entry]:
    """Indexes the models whose name identifies them with no make."""
    candidates = defaultdict(set)
    for entry in load_catalog():
        for _, model in entry.names:
            candidates[name_key(model)].add(entry)
    return {
        key: entries.pop()
        for key, entries in candidates.items()
        if len(entries) == 1 and _is_distinctive(key)
    }


def _is_distinctive(key: str) -> bool:
    """Tells a model's name from what may be a class's number or letter, a body style or a make."""
    is_code = len(key) == 1 or not any(map(str.isalpha, key))
    return not (is_code or key in BODY_STYLES or key in _makes_by_key())
