"""Finds photos on disk and reads their bytes."""

import os
from collections.abc import Iterator
from pathlib import Path

from carjax.data.images import UnreadablePhoto
from carjax.data.records import fields_of, parse_record, read_record
from carjax.storage import file_stamp

# HEIC cannot be decoded, but a photo is better named as unreadable than passed over.
SUFFIXES = tuple(".jpg .jpeg .jfif .png .webp .avif .bmp .tif .tiff .gif .heic".split())  # noqa: SIM905
OUTPUT_MARKERS = ((".carjax",), ("identity.json", "config.json"), ("sweep.json",))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def is_carjax_output(folder: str | Path) -> bool:
    """Tells whether carjax wrote a folder: a run, a sweep, or any folder that it has marked."""
    return any(
        all(os.path.isfile(Path(folder, name)) for name in names)  # noqa: PTH113 (never raises)
        for names in OUTPUT_MARKERS
    )


def find_photos(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Every photo under a folder, in sorted order. Links are followed, but not in circles."""
    real = folder.resolve()
    if real in above:
        return
    with os.scandir(folder) as scan:
        entries = sorted((e.name, e.path, e.is_dir()) for e in scan if not is_hidden(e.name))
    for name, path, is_folder in entries:
        if is_folder:
            yield from find_photos(Path(path), above | {real})
        elif name.lower().endswith(SUFFIXES):
            yield path


def photo_stamp(image: str) -> str:
    record = parse_record(image)
    try:
        return file_stamp(record[0] if record else image)
    except (OSError, ValueError):
        return ""


def read_photo(image: str) -> bytes:
    try:
        if record := parse_record(image):
            return fields_of(read_record(*record))["image"][0]
        return Path(image).read_bytes()
    except FileNotFoundError as error:
        raise UnreadablePhoto("missing") from error
    except (OSError, ValueError) as error:
        raise UnreadablePhoto(f"not readable ({error})") from error
