"""The user's own photos: a table, a YOLO export, or class folders."""

import logging
from pathlib import Path

from ml_collections import ConfigDict

from carjax.data.files import find_photos, is_hidden
from carjax.data.sources.class_folders import ClassFolders
from carjax.data.sources.exclusions import EXCLUDE_HEADERS
from carjax.data.sources.headers import find_header, header_meanings
from carjax.data.sources.layout import NotThere, subfolders
from carjax.data.sources.parquet import parquet_headers
from carjax.data.sources.photo_table import read_photo_lists, read_photo_tables, split_in_name
from carjax.data.sources.split_folders import SPLIT_FOLDER
from carjax.data.sources.spreadsheet import WORKBOOK_SUFFIXES, NoHeader, TextTable
from carjax.data.sources.yolo import NAMES_FILES, find_yolo_names, label_file, read_yolo
from carjax.data.table import LEVELS, Dataset
from carjax.errors import CarjaxError

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
LABELS = {*LEVELS, "class", "color"}


def read_custom(root: Path, settings: ConfigDict) -> Dataset:
    """Reads a table, a YOLO export or class folders, whichever `root` is or holds."""
    if root.is_file() and any(map(root.match, NAMES_FILES)):
        return read_yolo(root, list(find_photos(root.parent)), settings)
    if root.is_file():
        return read_photo_tables(root.parent, read_photo_lists(root, settings.columns), settings)
    photos = list(find_photos(root))
    folders = ClassFolders.from_photos(root, photos)
    has_classes = folders.class_count() > 1
    if has_classes and chosen_folders(settings):
        return folders.read(settings)
    if names_file := find_yolo_names(root, photos):
        if has_classes and label_file(photos[0]).parent == Path(photos[0]).parent:
            raise _two_readings(root, names_file)
        return read_yolo(names_file, photos, settings)
    tables = _find_tables(root, settings, optional=has_classes)
    if has_classes:
        headers = {table.path: table.cells.columns for table in tables}
        headers |= {file: parquet_headers(file) for file in root.glob("[!.]*.parquet")}
        for file, names in headers.items():
            meanings = _meanings(names)
            if "image" in meanings and meanings & ({"color"} if settings.folders else LABELS):
                raise _two_readings(root, file)
    elif tables:
        log.info("Reading %s.", ", ".join(table.name for table in tables))
        return read_photo_tables(root, tables, settings)
    if not folders.class_count():
        raise NotThere(
            f"{root} has no photos in class folders. Put each class's photos in a folder of its"
            " own, or set data.root to a table with an `image` column."
        )
    return folders.read(settings)


def chosen_folders(settings: ConfigDict) -> str:
    """Returns `data.folders` if the user has set it. The color config always sets it to color."""
    return "" if settings.folders == "color" else settings.folders


def _two_readings(root: Path, labels: Path) -> CarjaxError:
    return CarjaxError(
        f"{root} has class folders, and also labels in {labels}. To read those, set data.root to"
        " that file. To read the folders, move it away, or say what they stand for, as in"
        " data.folders=class or data.folders=make/model."
    )


def _find_tables(root: Path, settings: ConfigDict, optional: bool) -> list[TextTable]:
    """Returns the tables of labelled photos in `root` and in its split folders.

    If they are `optional`, a file that cannot be read is only a warning.
    """
    exclude = settings.exclude and Path(settings.exclude).expanduser().resolve()
    folders = [f for f in subfolders(root) if SPLIT_FOLDER.fullmatch(f.name.lower())]
    files = [f for folder in (root, *folders) for f in sorted(folder.iterdir())]
    tables = []
    for file in files:
        if file.suffix.lower() not in TABLE_SUFFIXES or file == exclude:
            continue
        # Excel keeps a lock file, ~$NAME, beside an open workbook.
        if is_hidden(file.name) or file.name.startswith("~$"):
            continue
        try:
            tables += read_photo_lists(file, settings.columns)
        except CarjaxError as error:
            if not optional and not isinstance(error, NoHeader):
                raise
            log.warning("%s The file is passed over.", error)
    tables = [table for table in tables if not _is_carjax_table(table)]

    def has_labels(table: TextTable) -> bool:
        return bool(settings.columns or _meanings(table.cells.columns) & LABELS)

    if not any(map(has_labels, tables)):
        return tables
    # A test set's table may have no labels.
    return [t for t in tables if has_labels(t) or split_in_name(t.path, t.sheet)]


def _meanings(headers: list[str]) -> set[str]:
    return set(header_meanings(headers, {}).values())


def _is_carjax_table(table: TextTable) -> bool:
    """Tells whether a table is a list of predictions or of photos to exclude."""
    headers = table.cells.columns
    predicted = any(header.endswith("_probability") for header in headers)
    return predicted or find_header(headers, EXCLUDE_HEADERS[:2]) is not None
