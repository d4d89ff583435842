"""Finds the split in the names of the folders that photos lie in."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from carjax.data.table import SPLIT_WORDS

Folders = tuple[str, ...]  # The names of the folders from the root down to a photo.
# As in `train`, `cars_train`, `Test Images` or `val2017`.
SPLIT_FOLDER = re.compile(
    rf"(?:\w+[-_ ])?({'|'.join(SPLIT_WORDS)})(?:[-_ ]?(?:set|data|images|photos|\d+))?"
)


def folders_below(root: Path, images: Iterable[str]) -> list[Folders]:
    """Returns each photo's folders under `root`, and none for a photo that lies elsewhere."""
    prefix = f"{root}/".replace(os.sep, "/").replace("//", "/")
    paths = (image.replace(os.sep, "/") for image in images)
    return [tuple(p[len(prefix) :].split("/")[:-1]) if p.startswith(prefix) else () for p in paths]


def find_splits(photo_counts: Counter[Folders]) -> dict[Folders, tuple[int, str]]:
    """Returns, for the paths that have a split folder, its depth from 0 and its split.

    `train`, `val` and `test` count at the top. Deeper folders, and names like `cars_train`, count
    only where they divide most of the photos, so that a stray one changes nothing.
    """
    found = {}
    for path in photo_counts:
        matches = (SPLIT_FOLDER.fullmatch(name.lower()) for name in path)
        for depth, match in enumerate(matches):
            if match and path not in found:
                found[path] = depth, SPLIT_WORDS[match[1]]
    covered = sum(photo_counts[path] for path in found) / (photo_counts.total() or 1)
    splits = {split for _, split in found.values()}
    if covered == 1 or (covered > 0.5 and len(splits) > 1):
        return found
    top = {path: found[path] for path in found if path[0].lower() in SPLIT_WORDS}
    # A lone folder of photos called `train`, beside `bus` and `car`, is a class.
    is_class = [tuple(map(str.lower, path)) for path in top] == [("train",)]
    return {} if is_class else top
