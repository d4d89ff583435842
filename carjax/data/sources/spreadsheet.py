"""Reads a CSV file or a workbook into columns of text, as people save or type them."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import polars as pl
import python_calamine as calamine

from carjax.data.sources.layout import read_text
from carjax.errors import CarjaxError

SEPARATORS = ",;\t|"
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls")
MAX_TITLE_LINES = 50
MAX_BYTES = 2_000_000_000
BLANKS = (
    *("", "-", "\u2013", "\u2014", "?", "na", "n/a", "nan", "null", "none", "unknown"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!"),
)
# Terminal color codes, control characters and spaces of no width.
INVISIBLE = r"\x1b\[[0-9;]*m|[[\p{Cc}\u200b\u200e\u200f\ufeff]--\s]"
UNIT = r"(?i)^[$€£¥₹] ?| ?([$€£%]|eur|usd|gbp|km/h|kph|mph|km|mi|miles|[cm]?m|kg|cc|l|hp|ps|kw)$"
ROWS_AT_ONCE = 20_000
MARKDOWN_FENCE = re.compile(r"^ *(?:```|~~~).*$", re.MULTILINE)


class NoHeader(CarjaxError):
    """The file has no line that looks like the start of the table that was asked for."""


@dataclass(frozen=True)
class TextTable:
    """The trimmed text of one CSV file, sheet or Parquet file. An empty cell is null."""

    path: Path
    cells: pl.DataFrame
    lines: pl.Series  # The line or row of the file where each row ends.
    sheet: str = ""
    separator: str = ""

    @property
    def name(self) -> str:
        return f"{self.path}, sheet {self.sheet!r}" if self.sheet else str(self.path)


@dataclass(frozen=True)
class Column:
    """One column of text, which knows where each cell came from so that errors can name it."""

    header: str
    text: pl.Series
    places: pl.DataFrame  # The file and the line of each row.
    decimal_commas: bool = False  # Whether the table seems to write 1,5 for 1.5.
    blanks: tuple[str, ...] = BLANKS

    @cached_property
    def labels(self) -> pl.Series:
        """The cleaned text, with null where it stands for "unknown"."""
        text = clean_text(self.text)
        return text.set(text.str.to_lowercase().is_in(self.blanks).fill_null(False), None)

    def numbers(self) -> pl.Series:
        """Returns the cells as floats. Refuses any other text, and numbers with two readings."""
        numbers, ambiguous = self.parse_numbers()
        self.refuse(numbers.is_null() & self.labels.is_not_null(), "is not a number")
        self.refuse(ambiguous, "may be thousands or a decimal: write 1300, or 1.30 or 1.3000")
        return numbers

    def parse_numbers(self) -> tuple[pl.Series, pl.Series]:
        """Returns the finite numbers, with null for other text, and a mask of the ambiguous."""
        text = self.labels.str.normalize("NFKC").str.replace("\N{MINUS SIGN}", "-")
        units = text.str.extract_all(UNIT).explode().drop_nulls().str.strip_chars()
        if units.str.to_lowercase().n_unique() == 1:  # Mixed units are not numbers of one kind.
            text = text.str.replace(UNIT, "")
        ambiguous = pl.repeat(False, len(text), eager=True)
        for mark, decimal in (("[ '\u2019]", "[.,]"), (",", r"\."), (r"\.", ",")):
            grouped = text.str.contains(rf"^-?[1-9]\d{{0,2}}({mark}\d{{3}})+({decimal}\d+)?$")
            could_be_decimal = grouped & text.str.contains(r"^-?\d+[.,]\d+$")
            if (grouped & ~could_be_decimal).any():  # As in 1,300,000 or 1,300.5.
                text = text.str.replace_all(mark, "").zip_with(grouped, text)
                continue
            is_decimal = (text.str.contains(mark) & ~grouped).any()  # As in 1,5.
            # A point is a decimal point, unless the table has 1,5, or 11.500 is beside 950.
            doubtful = mark == "," or self.decimal_commas or text.str.contains(r"^\d{3}$").any()
            if doubtful and not is_decimal:
                ambiguous |= could_be_decimal
        numbers = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
        return numbers.set(~numbers.is_finite().fill_null(True), None), ambiguous

    def refuse(self, mask: pl.Series, problem: str) -> None:
        """Raises an error that names the first cell in `mask`, if there is one."""
        for row in mask.fill_null(False).arg_true().head(1):
            file, line = self.places.row(row)
            value = (self.text[row] or "")[:80]
            place = f"{file}, line {line}" if line else file
            raise CarjaxError(f"{place}: {value!r} under {self.header!r} {problem}.")


def columns_of(*tables: TextTable) -> dict[str, Column]:
    """Joins tables end to end, and returns their columns by header."""
    cells = pl.concat([table.cells for table in tables], how="diagonal_relaxed")
    places = pl.concat(pl.select(file=pl.lit(table.name), line=table.lines) for table in tables)

    # Polars would take a header such as ^a$ for a pattern, so each series gets a neutral name.
    texts = {text.name: text.alias("text") for text in cells}

    def any_cell(pattern: str) -> bool:
        return any(text.cast(pl.String).str.contains(pattern).any() for text in texts.values())

    # Spreadsheets save with semicolons where the comma is the decimal mark.
    semicolons = any(table.separator == ";" for table in tables)
    decimal_commas = any_cell(r"^-?\d+,\d+$") or (
        semicolons and not any_cell(r"^-?(0\.\d+|\d+\.(\d{1,2}|\d{4,}))$")
    )
    return {header: Column(header, text, places, decimal_commas) for header, text in texts.items()}


def read_tables(path: Path, starts_table: Callable[[str], bool], wanted: str) -> list[TextTable]:
    """Reads a CSV file, or each sheet of a workbook, and names the columns by their header.

    The header is the first line with a cell for which `starts_table` is true. `wanted` describes
    that cell in the error for a file that has none.
    """
    return [_with_header(table) for table in read_rows(path, starts_table, wanted)]


def read_rows(path: Path, starts_table: Callable[[str], bool], wanted: str) -> list[TextTable]:
    """Reads like `read_tables`, but keeps the first line as a row and numbers the columns."""
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise CarjaxError(f"{path} is larger than the limit for a table, {MAX_BYTES / 1e9:.0f} GB.")
    read = _read_workbook if path.suffix.lower() in WORKBOOK_SUFFIXES else _read_csv
    if tables := list(read(path, starts_table)):
        return tables
    raise NoHeader(f"{path} is not a table that carjax can read: it lacks {wanted}.")


def read_unfenced(path: Path) -> str:
    """Returns a file's text, or only its first Markdown code block, with line numbers kept."""
    text = re.sub(r"\r\n?", "\n", read_text(path))
    before, *blocks = MARKDOWN_FENCE.split(text, maxsplit=2)
    return "\n" * before.count("\n") + blocks[0] if blocks and blocks[0].strip() else before


def clean_text(text: pl.Series) -> pl.Series:
    """Removes invisible characters and surplus spaces, and composes accents."""
    visible = text.str.replace_all(INVISIBLE, "").str.replace_all(r"\s+", " ")
    return visible.str.strip_chars().str.normalize("NFC")


def number_text(number: float) -> str:
    """Writes a typed number so that it has one reading: 2012.0 as 2012, and 1.998 as 1.9980."""
    return re.sub(r"\.\d{3}$", r"\g<0>0", str(number).removesuffix(".0"))


def _read_csv(path: Path, starts_table: Callable[[str], bool]) -> Iterator[TextTable]:
    """Yields the file's table, if it has one. The line that starts it also shows the separator."""
    file = io.StringIO(read_unfenced(path))
    for skipped, line in enumerate(itertools.islice(file, MAX_TITLE_LINES)):
        rows = {
            separator: next(csv.reader([line[:100_000]], delimiter=separator), [])
            for separator in SEPARATORS
        }
        if fitting := [s for s, row in rows.items() if any(starts_table(c.strip()) for c in row)]:
            separator = max(fitting, key=lambda s: len(rows[s]))
            lines = itertools.chain([line], file)
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
            numbered = ((skipped + reader.line_num, row) for row in reader)
            try:
                yield TextTable(path, *_collect(path, numbered), separator=separator)
            except csv.Error as error:
                raise CarjaxError(
                    f"{path}, line {skipped + reader.line_num}: {error}."
                    " Is a quotation mark left open?"
                ) from error
            return


def _read_workbook(path: Path, starts_table: Callable[[str], bool]) -> Iterator[TextTable]:
    """Yields a table for each sheet that has one."""
    try:
        book = calamine.CalamineWorkbook.from_path(path)
        sheets = [book.get_sheet_by_name(name, load_merged_cells=True) for name in book.sheet_names]
    except (calamine.CalamineError, OSError) as error:
        raise CarjaxError(f"The workbook {path} cannot be read: {error}") from error
    for sheet in sheets:
        rows = _sheet_rows(sheet)
        for skipped, row in enumerate(rows[:MAX_TITLE_LINES]):
            if any(starts_table(cell.strip()) for cell in row):
                numbered = enumerate(rows[skipped:], skipped + 1)
                yield TextTable(path, *_collect(path, numbered), sheet=sheet.name)
                break


def _sheet_rows(sheet: calamine.CalamineSheet) -> list[list[str]]:
    """Returns a sheet's cells as text. A cell that is merged down several rows fills them all."""
    rows = [
        [number_text(cell) if isinstance(cell, float) else str(cell) for cell in row]
        for row in sheet.to_python(skip_empty_area=False)
    ]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _collect(path: Path, rows: Iterable[tuple[int, list[str]]]) -> tuple[pl.DataFrame, pl.Series]:
    """Turns numbered rows into a frame as wide as the first, and the line of each row."""
    frames, lines, width = [], [], 0
    while True:
        batch = []
        for line, row in itertools.islice(rows, ROWS_AT_ONCE):
            width = width or len(row)
            if len(row) != width:
                if any(cell.strip() for cell in row[width:]):
                    raise CarjaxError(
                        f"{path}, line {line}: {len(row)} cells where the table has {width}."
                        " Put quotation marks around a cell that holds the separator."
                    )
                row = row[:width] + [""] * (width - len(row))
            batch.append(row)
            lines.append(line)
        if not batch:
            break
        schema = {f"column {n + 1}": pl.String for n in range(width)}
        frames.append(pl.DataFrame(batch, schema, orient="row"))
    cells = pl.concat(frames).select(pl.all().str.strip_chars().replace("", None))
    # A row with no text is dropped, and so is the rule under a Markdown table's header.
    filled = cells.select(pl.any_horizontal(pl.all().str.contains("[^-:]").fill_null(False)))
    return cells.filter(filled.to_series()), pl.Series(lines).filter(filled.to_series())


def _with_header(table: TextTable) -> TextTable:
    """Names the columns by the first row. Drops it, and its repeats where files were joined."""
    first = table.cells.row(0)
    headers = [cell or f"Unnamed: {n}" for n, cell in enumerate(first)]
    refuse_repeats(table.path, headers)
    same = pl.all_horizontal(pl.nth(n).eq_missing(cell) for n, cell in enumerate(first))
    kept = table.cells.select(~same).to_series()
    cells = table.cells.filter(kept)
    cells.columns = headers
    return TextTable(table.path, cells, table.lines.filter(kept), table.sheet, table.separator)


def refuse_repeats(path: Path, names: Sequence[str]) -> None:
    """Raises an error if two columns have one name."""
    if repeated := [name for name in names if names.count(name) > 1]:
        name = repr(repeated[0])[1:-1]
        raise CarjaxError(f"The table at {path} has two columns called {name}. Rename one.")
