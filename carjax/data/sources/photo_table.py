"""The user's own photos, listed in CSV files, workbooks or Parquet files."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path, PureWindowsPath

import polars as pl
from ml_collections import ConfigDict

from carjax.data.sources.columns import read_columns
from carjax.data.sources.headers import (
    find_header,
    header_key,
    match_overrides,
    parse_overrides,
    spellings,
)
from carjax.data.sources.layout import subfolders
from carjax.data.sources.split_folders import find_splits, folders_below
from carjax.data.sources.spreadsheet import Column, TextTable, columns_of, read_tables
from carjax.data.table import SPLIT_WORDS, TRAIN, Dataset
from carjax.errors import CarjaxError

log = logging.getLogger(__name__)

WANTED = 'the `image` column, which data.columns can name, as in "Snapshot=image"'
PATHS_TRIED = 20


def image_keys(columns_setting: str) -> list[str]:
    """Returns the keys of the headers that may head the photos, given `data.columns`."""
    overrides = {header_key(h): meaning for h, meaning in parse_overrides(columns_setting).items()}
    named = [key for key, meaning in overrides.items() if meaning == "image"]
    return named or [key for key in spellings("image") if key not in overrides]


def read_photo_lists(path: Path, columns_setting: str = "") -> list[TextTable]:
    """Reads a CSV file, or those sheets of a workbook that list photos."""
    keys = set(image_keys(columns_setting))
    return read_tables(path, lambda cell: header_key(cell) in keys, WANTED)


def image_column(table: TextTable, columns_setting: str = "") -> Column:
    """Returns the column of photos of a table that is known to have one."""
    return columns_of(table)[find_header(table.cells.columns, image_keys(columns_setting)) or ""]


def split_in_name(file: Path, sheet: str = "") -> str | None:
    """Returns the split that a table's sheet, file or folder is named after, if any."""
    words = [*re.split(r"[-_. ]", f"{sheet} {file.name}".lower()), file.parent.name.lower()]
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)


def read_photo_tables(root: Path, tables: Sequence[TextTable], settings: ConfigDict) -> Dataset:
    """Reads one table of photos, or one for each split."""
    splits: list[str | None] = [None]
    if len(tables) > 1:
        splits = [split_in_name(table.path, table.sheet) for table in tables]
        if TRAIN not in splits:
            raise CarjaxError(
                f"There is more than one table of photos: {tables[0].name} and {tables[1].name}."
                " Set data.root to a file with only one, or name them train, val and test."
            )
        for table in (table for table, split in zip(tables, splits, strict=True) if not split):
            log.warning("%s is not read, as it is named after no split.", table.name)
        tables, splits = list(compress(tables, splits)), list(filter(None, splits))
    images = [listed_photos(table, settings.columns) for table in tables]
    return join_tables(root, tables, images, splits, settings)


def join_tables(
    root: Path,
    tables: Sequence[TextTable],
    images: Sequence[pl.Series],
    splits: Sequence[str | None],
    settings: ConfigDict,
) -> Dataset:
    """Reads tables as one, given the photos of each and the split of each, if it has one."""
    columns = columns_of(*tables)
    overrides = match_overrides(settings.columns, columns)
    paths = pl.concat(images)
    of_rows = pl.concat(
        pl.repeat(split, len(of_table), dtype=pl.String, eager=True)
        for split, of_table in zip(splits, images, strict=True)
    )
    dataset = read_columns(root, paths, of_rows, columns, overrides, settings.box_format)
    if any(splits) or "split" in dataset.reading.values():
        return dataset
    return _with_splits_of_folders(dataset)


def _with_splits_of_folders(dataset: Dataset) -> Dataset:
    """Takes the splits from the paths, if all photos lie in folders like train/ and test/."""
    paths = folders_below(dataset.root, dataset.table["image"])
    found = find_splits(Counter(paths))
    splits = {split for _, split in found.values()}
    if set(paths) != set(found) or TRAIN not in splits:
        return dataset
    table = dataset.table.with_columns(split=pl.Series([found[path][1] for path in paths]))
    reading = {f"{path[depth]}/": f"split {split}" for path, (depth, split) in found.items()}
    return replace(dataset, table=table, reading={**dataset.reading, **reading})


def listed_photos(table: TextTable, columns_setting: str) -> pl.Series:
    """Returns a table's photos. Refuses a row that is no photo, such as a line of totals."""
    column = image_column(table, columns_setting)
    if table.cells.is_empty():
        raise CarjaxError(f"{table.name} lists no photos under its header.")
    paths = image_paths(column, _photo_folder(table, column))
    odd = ~paths.str.contains(r"\.\w+$")
    odd.scatter(odd.arg_true(), [not Path(path).is_file() for path in paths.filter(odd)])
    column.refuse(odd, "names no photo")
    return paths


def image_paths(column: Column, folder: Path) -> pl.Series:
    """Returns a column's paths as absolute ones. Relative paths start from `folder`."""
    # carjax's own tables put an apostrophe before a name that a spreadsheet would run.
    paths = column.text.str.replace(r"^'([=+@-])", "$1").str.replace_all("\\", "/", literal=True)
    column.refuse(paths.is_null(), "names no photo")
    column.refuse(paths.str.contains("^https?://"), "is an address. Download the photos first")
    on_drive = paths.str.contains(r"^([A-Za-z]:|/)/")
    if on_drive.any() and not Path(first := paths.filter(on_drive)[0]).exists():
        # A table from a Windows machine: find the folder there that is the table's folder here.
        tails = (
            first.removeprefix(parent.as_posix()).lstrip("/")
            for parent in PureWindowsPath(first).parents[::-1]
        )
        if tail := next((tail for tail in tails if (folder / tail).is_file()), None):
            paths = paths.str.strip_prefix(first.removesuffix(tail))
    absolute = paths.str.contains(r"^([A-Za-z]:)?/")
    return paths.zip_with(absolute, f"{folder}/" + paths.str.strip_prefix("./"))


def _photo_folder(table: TextTable, column: Column) -> Path:
    """Returns the table's folder or, if its photos are not there, the subfolder that has them."""
    home = table.path.parent
    first = replace(column, text=column.text.head(PATHS_TRIED))

    def has_photos(folder: Path) -> bool:
        return any(Path(path).is_file() for path in image_paths(first, folder))

    if has_photos(home):
        return home
    found = list(filter(has_photos, subfolders(home)))
    if len(found) > 1:  # As with train.csv and train/, beside a test/ that reuses the names.
        found = [folder for folder in found if folder.name.lower() == table.path.stem.lower()]
    if len(found) != 1:
        return home
    log.info("The photos of %s are in %s.", table.name, found[0])
    return found[0]
