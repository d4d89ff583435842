"""The user's own photos: a CSV table, or class folders."""

import logging
from pathlib import Path

import polars as pl
from ml_collections import ConfigDict

from carjax.data.files import is_hidden
from carjax.data.sources.class_folders import read_class_folders
from carjax.data.sources.photo_table import read_photo_table
from carjax.data.sources.spelling import tidy_hierarchy
from carjax.data.table import TRAIN, Dataset, examples
from carjax.errors import CarjaxError

log = logging.getLogger(__name__)


def read_custom(root: Path, settings: ConfigDict) -> Dataset:
    if root.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise CarjaxError(f'{root} is a workbook. Save its sheet as "CSV UTF-8".')
    if root.is_dir():
        for unread in (path for path in root.glob("*.csv") if not is_hidden(path.name)):
            log.warning("%s is not read. To use its labels, set data.root to that file.", unread)
        rows = read_class_folders(root, settings.folders)
    else:
        rows = read_photo_table(root)
    table = tidy_hierarchy(examples(rows)).with_columns(pl.col("split").fill_null(TRAIN))
    return Dataset("custom", root if root.is_dir() else root.parent, table)
