"""Finds a data set's files under the folder that the user named, and reads its annotations."""

from pathlib import Path
from typing import Any

import scipy.io
import webencodings

from carjax.data.files import is_carjax_output, is_hidden
from carjax.errors import CarjaxError

SEARCH_DEPTH = 3
# Folders of photos and labels, which are large and hold no other part of a data set.
BULK_FOLDERS = {"image", "label", "part", "cars_train", "cars_test", "car_ims", "train", "test"}


class NotThere(CarjaxError):
    """The root holds nothing in a source's own layout. It may still hold a packed set."""


def find(root: Path, pattern: str) -> Path | None:
    """Returns the match of a glob nearest to `root`, since archives unpack at various depths."""
    folders = [root]
    for _ in range(SEARCH_DEPTH + 1):
        matches = sorted(match for folder in folders for match in folder.glob(pattern))
        if len({match.parent for match in matches}) > 1:
            raise CarjaxError(
                f"{root} holds more than one data set: {matches[0]} and {matches[-1]}."
                " Set data.root to the folder of the one you want."
            )
        if matches:
            return matches[0]
        children = (child for folder in folders for child in subfolders(folder))
        folders = [child for child in children if child.name not in BULK_FOLDERS]
    return None


def subfolders(folder: Path) -> list[Path]:
    """Returns the folders in `folder`, except hidden ones and those that carjax wrote."""
    children = sorted(folder.glob("*/"))
    return [
        child for child in children if not is_hidden(child.name) and not is_carjax_output(child)
    ]


def read_text(path: Path) -> str:
    """Returns a file's text. It is UTF-8, unless a byte order mark says UTF-16."""
    try:
        return webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0]
    except FileNotFoundError as error:
        raise CarjaxError(f"{path} is missing. Check that all of the data is unpacked.") from error
    except OSError as error:
        raise CarjaxError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise CarjaxError(f'{path} is not Unicode text. Save it as "CSV UTF-8".') from error


def read_mat(path: Path, variable: str) -> Any:
    """Returns one variable of a MATLAB file."""
    try:
        return scipy.io.loadmat(str(path), appendmat=False)[variable]
    except (OSError, ValueError, KeyError, IndexError, scipy.io.matlab.MatReadError) as error:
        raise CarjaxError(
            f"Could not read `{variable}` from {path} ({error}). Unpack or download it again."
        ) from error


def cell_text(cell: Any) -> str | None:
    """Returns the text in a MATLAB cell, or None if the cell is empty."""
    return str(cell.item()).strip() if cell.size else None
