"""Reads a table as a spreadsheet saves it or a person types it."""

import csv
import io
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, Self

import polars as pl

from carjax.data.sources.layout import read_text
from carjax.errors import CarjaxError

SEPARATORS = ",;\t|"
TITLE_LINES = 50
MAX_BYTES = 2_000_000_000
BLANKS = ("", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none", "unknown")
ROWS_AT_ONCE = 20_000


@dataclass(frozen=True)
class Cells:
    """Rows of trimmed text, with the line of the file where each ends."""

    path: Path
    frame: pl.DataFrame
    lines: pl.Series

    def below_header(self) -> Self:
        """The rows after the first, less any repeat of it where two files were joined."""
        header = self.frame.row(0)
        same = [pl.nth(n).eq_missing(cell) for n, cell in enumerate(header)]
        kept = self.frame.select(~pl.all_horizontal(same)).to_series()
        return replace(self, frame=self.frame.filter(kept), lines=self.lines.filter(kept))

    def text(self, column: int) -> pl.Series:
        return self.frame.to_series(column)

    def labels(self, column: int) -> pl.Series:
        """The text, or null where it stands for "unknown"."""
        text = self.text(column).str.replace_all(r"\s+", " ").str.normalize("NFC")
        return text.set(text.str.to_lowercase().is_in(BLANKS).fill_null(False), None)

    def numbers(self, column: int) -> pl.Series:
        labels = self.labels(column)
        numbers = as_numbers(labels)
        self.refuse(numbers.is_null() & labels.is_not_null(), column, "is not a number")
        # 1,300 may be thirteen hundred, and so may 1.300 in a table that has decimal commas.
        for mark in (",", r"\."):
            grouped = labels.str.contains(rf"^-?[1-9]\d{{0,2}}{mark}\d{{3}}$")
            is_decimal = (labels.str.contains(mark) & ~grouped).any()
            if grouped.any() and not is_decimal and self._has_commas_in_numbers():
                fault = "may be thousands or a decimal: write 1300, or 1.30 with two decimals"
                self.refuse(grouped, column, fault)
        return numbers

    def _has_commas_in_numbers(self) -> bool:
        return any(column.str.contains(r"^-?\d+,\d+$").any() for column in self.frame)

    def whole_numbers(self, column: int) -> pl.Series:
        numbers = self.numbers(column)
        self.refuse((numbers % 1 != 0).fill_null(True), column, "is not a whole number")
        return numbers.cast(pl.Int64)

    def refuse(self, faulty: pl.Series, column: int, fault: str) -> None:
        """Stops at the first row that is `faulty`, if there is one."""
        for row in faulty.fill_null(False).arg_true().head(1):
            value = (self.text(column)[row] or "")[:80]
            _stop(self.path, self.lines[row], f"{value!r} in column {column + 1} {fault}")


def as_numbers(labels: pl.Series) -> pl.Series:
    """Finite numbers, written with a decimal point or comma. All else becomes null."""
    numbers = labels.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    return numbers.set(~numbers.is_finite().fill_null(True), None)


def read_cells(path: Path, marks_start: Callable[[str], bool], start: str) -> Cells:
    """Reads from the first line with a cell that `marks_start`, which also shows the separator."""
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise CarjaxError(f"{path} is larger than the limit for a table, {MAX_BYTES / 1e9:.0f} GB.")
    file = io.StringIO(read_text(path), newline=None)
    for skipped, line in enumerate(itertools.islice(file, TITLE_LINES)):
        rows = {s: next(csv.reader([line[:100_000]], delimiter=s), []) for s in SEPARATORS}
        marked = [s for s, row in rows.items() if any(marks_start(cell.strip()) for cell in row)]
        if marked:
            separator = max(marked, key=lambda s: len(rows[s]))
            reader = csv.reader(
                itertools.chain([line], file),
                delimiter=separator,
                skipinitialspace=True,
                strict=True,
            )
            return _collect(path, reader, len(rows[separator]), skipped)
    raise CarjaxError(f"{path} is not a table that carjax can read: it lacks {start}.")


def _collect(path: Path, reader: Any, width: int, skipped: int) -> Cells:
    def padded(row: list[str]) -> list[str]:
        line = skipped + reader.line_num
        if any(cell.strip() for cell in row[width:]):
            _stop(path, line, f"{len(row)} cells where the table has {width}: quote any separator")
        return row[:width] + [""] * (width - len(row))

    schema = {str(n): pl.String for n in range(width)}
    frames, lines = [], []
    try:
        while True:
            rows = []
            for row in itertools.islice(reader, ROWS_AT_ONCE):
                rows.append(row if len(row) == width else padded(row))
                lines.append(skipped + reader.line_num)
            if not rows:
                break
            frames.append(pl.DataFrame(rows, schema, orient="row"))
    except csv.Error as error:
        _stop(path, skipped + reader.line_num, f"{error}. Is a quotation mark left open?")
    frame = pl.concat(frames).select(pl.all().str.strip_chars().replace("", None))
    filled = frame.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
    return Cells(path, frame.filter(filled), pl.Series(lines).filter(filled))


def _stop(path: Path, line: int, fault: str) -> NoReturn:
    raise CarjaxError(f"{path}, line {line}: {fault}.")
