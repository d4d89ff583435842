"""Where carjax keeps files, and how it writes them so that a killed process leaves none torn."""

import glob
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

from carjax.errors import CarjaxError

PARTIAL_SUFFIX = ".partial"


def cache_folder(*parts: str) -> Path:
    """A folder of the cache that all runs share."""
    root = os.environ.get("CARJAX_CACHE") or platformdirs.user_cache_path("carjax")
    folder = Path(root, *parts).expanduser().absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a draft path for a file or folder, which takes the name `path` once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield draft
        draft.replace(path)
    finally:
        remove(draft)


def create_once(path: Path, make: Callable[[Path], None]) -> None:
    """Has `make` write `path` unless it exists, however many processes ask at one time."""
    if path.exists():
        return
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            remove_drafts(path.parent, of=path.name)
            with atomic_write(path) as draft:
                make(draft)


def remove_drafts(folder: Path, of: str = "") -> None:
    """Clears what a killed process left half written. No other process may be writing it."""
    for draft in folder.glob(f".{glob.escape(of)}*{PARTIAL_SUFFIX}"):
        remove(draft)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with atomic_write(path) as draft:
        draft.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise CarjaxError(f"{path} is not valid JSON: {error}") from error


def file_stamp(path: str | Path) -> str:
    """Changes when the file does. The change time shows an edit even if its date is set back."""
    status = os.stat(path)  # noqa: PTH116 (several times faster than Path)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def fingerprint(*contents: Any) -> str:
    """A 128-bit hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:32]
