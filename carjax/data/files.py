"""Finds photos on disk and reads their bytes."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from carjax.data.images import UnreadablePhoto
from carjax.data.records import fields_of, parse_record, read_record
from carjax.errors import CarjaxError
from carjax.storage import file_stamp

log = logging.getLogger(__name__)

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".heic", ".heif", ".hif"),
)
# The endings of labels, notes and sidecar files, which nobody would expect to be read as photos.
COMPANIONS = (
    *(".txt", ".csv", ".tsv", ".xlsx", ".parquet", ".json", ".jsonl", ".xml", ".yaml", ".yml"),
    *(".mat", ".names", ".cache", ".md", ".xmp", ".aae", ".db", ".ini", "readme", "license"),
)
DRAWN_SUFFIX = ".carjax.jpg"  # Of the copies that `predict --draw` saves.
OUTPUT_MARKERS = ((".carjax",), ("identity.json", "config.json"), ("sweep.json",))


def is_hidden(name: str) -> bool:
    """Tells whether a file or folder is hidden, or was left by an operating system."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN")


def is_carjax_output(folder: str | Path) -> bool:
    """Tells whether carjax wrote a folder: a run, a sweep, or any folder that it has marked."""
    return any(
        all(os.path.isfile(Path(folder, name)) for name in names)  # noqa: PTH113 (never raises)
        for names in OUTPUT_MARKERS
    )


def find_photos(folder: Path) -> Iterator[str]:
    """Yields every photo under a folder in sorted order, then logs what else was there."""
    others: Counter[str] = Counter()
    for path in _find_files(folder, frozenset()):
        if path.endswith(DRAWN_SUFFIX):
            continue
        if path.lower().endswith(SUFFIXES):
            yield path
        elif not path.lower().endswith(COMPANIONS):
            others[Path(path).suffix.lower() or "with no suffix"] += 1
    if others:
        counts = ", ".join(f"{count:,} {suffix}" for suffix, count in others.most_common())
        log.warning("Files in %s passed over, as not in a format that is read: %s.", folder, counts)


def _find_files(folder: Path, ancestors: frozenset[Path]) -> Iterator[str]:
    """Yields the files that are neither hidden nor carjax's. Follows links, but not in circles."""
    real = folder.resolve()
    if real in ancestors:
        return
    try:
        with os.scandir(folder) as scan:
            entries = sorted((e for e in scan if not is_hidden(e.name)), key=lambda e: e.name)
    except OSError as error:
        raise CarjaxError(f"The folder {folder} cannot be read: {error.strerror}.") from error
    for entry in entries:
        # `entry.is_dir` is faster, but raises on a link to itself.
        if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):  # noqa: PTH112
            yield entry.path
        elif is_carjax_output(entry.path):
            log.info("Skipping %s, which carjax wrote.", entry.path)
        else:
            yield from _find_files(Path(entry), ancestors | {real})


def photo_stamp(image: str) -> str:
    """Returns a string that changes when the photo's file does, or "" if there is no file."""
    record = parse_record(image)
    try:
        return file_stamp(record[0] if record else image)
    except (OSError, ValueError):
        return ""


def read_photo(image: str) -> bytes:
    """Returns the bytes of a photo, given its path or its place in a TFDS shard."""
    try:
        if record := parse_record(image):
            return fields_of(read_record(*record))["image"][0]
        with open(image, "rb", buffering=0) as file:  # noqa: PTH123 (faster than Path)
            return file.read()
    except FileNotFoundError as error:
        raise UnreadablePhoto("missing") from error
    except (OSError, ValueError) as error:
        raise UnreadablePhoto(f"not readable ({error})") from error
