"""An export's folder, whose manifest lists its files so that only they are ever replaced."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import carjax
from carjax.errors import CarjaxError
from carjax.storage import read_json, write_json, writing_to

MANIFEST = "export.json"


@contextmanager
def export_folder(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yields a draft folder and its manifest to fill. Their content then replaces `folder`'s.

    The folder itself stays, with its hidden files, since it may be a mount or a Git clone.
    """
    _earlier_export(folder)  # Refuses a wrong folder before the slow work.
    is_new, manifest = not folder.exists(), {"carjax_version": carjax.__version__}
    try:
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(".partial", ".", folder) as name:
                yield (draft := Path(name)), manifest
                manifest["files"] = {file.name: _sha256(file) for file in sorted(draft.iterdir())}
                write_json(draft / MANIFEST, manifest)
                for file in _earlier_export(folder):
                    file.unlink()
                for filename in (MANIFEST, *manifest["files"]):
                    (draft / filename).replace(folder / filename)
    except BaseException:
        if is_new:
            with suppress(OSError):
                folder.rmdir()
        raise


def _earlier_export(folder: Path) -> list[Path]:
    """Returns the files beside the manifest. Raises unless all are as an export left them."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise CarjaxError(
            f"{folder} is a file. An export is several, so give a folder as --output."
        )
    try:
        checksums = dict(read_json(folder / MANIFEST)["files"])
    except (FileNotFoundError, CarjaxError, KeyError, TypeError, ValueError):
        checksums = {}
    files = [
        file
        for file in sorted(folder.iterdir())
        if not file.name.startswith((".", "__pycache__"))
        and (file.name != MANIFEST or not checksums)
    ]
    for file in files:
        if file.name not in checksums or _sha256(file) != checksums[file.name]:
            origin = (
                "was edited since the last export" if file.name in checksums else "is no export's"
            )
            raise CarjaxError(
                f"{file} {origin}. Move it, or give a new or empty folder as --output."
            )
    return files


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
