"""Leaves out the photos that the table in `data.exclude` lists or marks."""

import logging
import posixpath
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import polars as pl

from carjax.data.sources.columns import YES_NO, holds_yes_or_no, read_words
from carjax.data.sources.headers import find_header, header_key
from carjax.data.sources.photo_table import image_column, image_paths, read_photo_lists
from carjax.data.sources.spreadsheet import TextTable, columns_of
from carjax.data.table import TRAIN, VAL, Dataset, in_split
from carjax.errors import CarjaxError

log = logging.getLogger(__name__)

EXCLUDE_HEADERS = (
    *("exclude", "excluded", "isexcluded", "remove", "removed", "delete", "drop", "skip"),
    *("ignore", "reject", "rejected", "discard", "leaveout"),
)
KEEP_HEADERS = ("keep", "include", "included", "use")


def without_excluded(dataset: Dataset, path: Path) -> Dataset:
    """Drops the photos that a table lists or, if it has an `exclude` column, those it marks."""
    images = _comparable(dataset.table["image"])
    known = images.implode()
    listed = []
    for table in read_photo_lists(path):
        column, marked = image_column(table), _marked(table)
        # `audit` writes paths relative to the data's root, so that the data can move.
        from_root = _comparable(image_paths(column, dataset.root))
        from_table = _comparable(image_paths(column, path.parent))
        paths = from_root.zip_with(from_root.is_in(known), from_table)
        column.refuse(marked & ~paths.is_in(known), "is not in this data set")
        listed.append(paths.filter(marked))
    excluded = images.is_in(pl.concat(listed).implode())
    dropped = dataset.table.filter(excluded)
    log.info("Photos excluded by %s: %d.", path, len(dropped))
    if len(dropped.remove(in_split(TRAIN, VAL))):
        dataset = replace(dataset, split_name="unofficial")
    return dataset.with_table(dataset.table.filter(~excluded))


def _comparable(paths: Iterable[str]) -> pl.Series:
    """Writes paths with forward slashes and no `..`, so that Windows' spelling matches too."""
    return pl.Series([posixpath.normpath(p.replace("\\", "/")) for p in paths], dtype=pl.String)


def _marked(table: TextTable) -> pl.Series:
    """Returns which rows are to be excluded: all of them, unless a column marks some."""
    columns = columns_of(table)
    if header := find_header(columns, EXCLUDE_HEADERS):
        return read_words(columns[header], YES_NO).eq_missing("yes")
    if header := find_header(columns, KEEP_HEADERS):
        return read_words(columns[header], YES_NO).eq_missing("no")
    for header, column in columns.items():
        if header_key(header) == "unnamed0" or not holds_yes_or_no(column):
            continue  # The first is a column of row numbers, which may be just 0 and 1.
        if not read_words(column, YES_NO).eq_missing("yes").all():
            raise CarjaxError(
                f"{table.name} marks only some rows under {header!r}. Call that column `exclude`"
                " or `keep`, or remove it to exclude every photo that is listed."
            )
    return pl.repeat(True, len(table.cells), eager=True)
