"""The user's own list of cars' names: plain lines, or a table with a header."""

import re
from pathlib import Path

from carjax.data.sources.layout import read_text
from carjax.data.sources.photo_table import SYNONYMS, categories, is_heading, read_headed_table
from carjax.data.sources.spreadsheet import SEPARATORS, TITLE_LINES
from carjax.data.table import LEVELS
from carjax.data.taxonomy import class_name

HEADINGS = SYNONYMS | {"model": f"{SYNONYMS['model']} name models classes labels names"}


def read_car_names(path: Path) -> list[str]:
    lines = read_text(path).splitlines()
    first_cells = re.split(f"[{SEPARATORS}\n]", "\n".join(lines[:TITLE_LINES]))
    if not any(is_heading(cell, "model", HEADINGS) for cell in first_cells):
        return lines
    cells, columns = read_headed_table(path, "model", HEADINGS)
    levels = [categories(cells, columns[n], n) for n in LEVELS if n in columns]
    return list(map(class_name, zip(*levels, strict=True)))
