"""The user's own list of cars' names: plain lines, or a table with a header."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from carjax.data.sources.layout import read_text
from carjax.data.sources.photo_table import SYNONYMS, categories, is_heading, read_headed_table
from carjax.data.sources.spreadsheet import SEPARATORS, TITLE_LINES
from carjax.data.table import LEVELS
from carjax.data.taxonomy import ClassPath, class_name
from carjax.errors import CarjaxError

MOST_LABELS = 100_000
HEADINGS = SYNONYMS | {"model": f"{SYNONYMS['model']} name models classes labels names"}


def read_car_names(path: Path) -> list[str]:
    lines = read_text(path).splitlines()
    first_cells = re.split(f"[{SEPARATORS}\n]", "\n".join(lines[:TITLE_LINES]))
    if not any(is_heading(cell, "model", HEADINGS) for cell in first_cells):
        return lines
    cells, columns = read_headed_table(path, "model", HEADINGS)
    levels = [categories(cells, columns[n], n) for n in LEVELS if n in columns]
    return list(map(class_name, zip(*levels, strict=True)))


def parse_labels(
    labels: str | os.PathLike[str] | Sequence[str], makes: Iterable[str]
) -> list[ClassPath]:
    """Splits names such as `Land Rover Defender 2020` into make, model and year."""
    if isinstance(labels, str | os.PathLike):
        labels = read_car_names(Path(labels).expanduser())
    names: dict[str, str] = {}
    for line in labels:
        # A spreadsheet may have put the name in quotes, or in several cells.
        if name := " ".join(re.sub(r'[,;"]', " ", line).split()):
            names.setdefault(name.casefold(), name)
    if not 2 <= len(names) <= MOST_LABELS:
        raise CarjaxError(f"Give from 2 to {MOST_LABELS:,} labels, one a line, not {len(names):,}.")
    long_makes = "|".join(re.escape(make) for make in makes if " " in make)
    year = r"(?:19|20)\d\d"
    pattern = re.compile(rf"(?:({year}) )?(?:({long_makes}|\S+) )?(.+?)(?: ({year}))?", re.I)
    matches = filter(None, map(pattern.fullmatch, names.values()))
    return list(dict.fromkeys((match[2], match[3], match[4] or match[1]) for match in matches))
