"""The user's own list of cars' names: plain lines, or a table with a header."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import polars as pl

from carjax.data.sources.columns import read_labels
from carjax.data.sources.headers import find_header, header_key, spellings
from carjax.data.sources.names import split_name
from carjax.data.sources.spreadsheet import (
    MAX_TITLE_LINES,
    SEPARATORS,
    WORKBOOK_SUFFIXES,
    clean_text,
    columns_of,
    read_rows,
    read_tables,
    read_unfenced,
)
from carjax.data.table import LEVELS
from carjax.data.taxonomy import ClassPath, class_name
from carjax.errors import CarjaxError

MAX_LABELS = 100_000
HEADINGS = {
    "make": [*spellings("make"), "makes", "brands"],
    "model": [
        *spellings("model"),
        *spellings("class"),
        *("name", "carname", "vehiclename", "models", "classes", "labels", "names"),
    ],
    "year": spellings("year"),
}
NAME_HEADINGS = {*HEADINGS["make"], *HEADINGS["model"]}
LIST_MARKER = re.compile(r"^\s*(?:[-*•]|\d{1,3}[.)])\s+")


def parse_labels(
    labels: str | os.PathLike[str] | Sequence[str], makes: Iterable[str]
) -> list[ClassPath]:
    """Returns the distinct (make, model, year) of a list of names, or of a file of them.

    `makes` are further known makes, which show where a name's make ends.
    """
    makes = tuple(makes)
    if isinstance(labels, str | os.PathLike):
        rows = _read_file(Path(labels).expanduser(), makes)
    else:
        rows = _as_models(labels)
    distinct: dict[str, ClassPath] = {}
    for make, model, year in rows:
        if not (make and model):
            # A spreadsheet may have put the name in quotes, or in several cells.
            name = re.sub(r'[,;|"]', " ", class_name((make, model)))
            make, model, year_in_name = split_name(name, makes)
            year = year or year_in_name
        if model:
            distinct.setdefault(class_name((make, model, year)).casefold(), (make, model, year))
    if not 2 <= len(distinct) <= MAX_LABELS:
        raise CarjaxError(
            f"Give from 2 to {MAX_LABELS:,} labels, one a line, not {len(distinct):,}."
        )
    return list(distinct.values())


def _as_models(names: Iterable[str]) -> list[ClassPath]:
    return [(None, name, None) for name in clean_text(pl.Series(list(names), dtype=pl.String))]


def _read_file(path: Path, makes: tuple[str, ...]) -> list[ClassPath]:
    """Returns a table's make, model and year columns, or else each line as a model."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        lines = [
            ";".join(filter(None, row)) for row in read_rows(path, bool, "text")[0].cells.rows()
        ]
    else:
        lines = read_unfenced(path).split("\n")
    if not _has_header(path, lines[:MAX_TITLE_LINES], makes):
        return _as_models([LIST_MARKER.sub("", line) for line in lines])
    columns = columns_of(*read_tables(path, lambda c: header_key(c) in NAME_HEADINGS, "a header"))
    found = {level: find_header(columns, HEADINGS[level]) for level in LEVELS}
    meanings = {header: level for level, header in found.items() if header}
    levels = pl.DataFrame([read_labels(header, columns, meanings)[0] for header in meanings])
    return [tuple(map(row.get, LEVELS)) for row in levels.iter_rows(named=True)]


def _has_header(path: Path, lines: list[str], makes: tuple[str, ...]) -> bool:
    """Tells a header, perhaps under a title, from a list in which some cell is just `Model`."""
    first_words = {header_key(make.split()[0]) for make in makes}
    car_seen = False
    for n, line in enumerate(lines):
        cells = [header_key(cell) for cell in re.split(f"[{SEPARATORS}]", line)]
        levels = {level for level in LEVELS for cell in cells if cell in HEADINGS[level]}
        words = [header_key(word) for word in re.split(rf"[\s{SEPARATORS}]+", line)]
        car_seen |= not first_words.isdisjoint(words[:2])
        if NAME_HEADINGS.isdisjoint(cells):
            continue
        if len(levels) > 1:
            return True
        if not car_seen and n and any(map(header_key, lines[n - 1 : n])) and len(cells) == 1:
            raise CarjaxError(
                f"{path}, line {n + 1}: {line.strip()!r} may be a header or a name. Remove it,"
                " or the lines above it."
            )
        return not car_seen
    return False
