"""The user's own photos, sorted into folders: class/, make/model/ or make/model/year/."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import polars as pl
from ml_collections import ConfigDict

from carjax.data.sources.columns import read_columns
from carjax.data.sources.headers import header_key, match_overrides
from carjax.data.sources.names import YEAR, are_full_names
from carjax.data.sources.split_folders import Folders, find_splits, folders_below
from carjax.data.sources.spreadsheet import Column
from carjax.data.table import LEVELS, Dataset
from carjax.errors import CarjaxError

log = logging.getLogger(__name__)

FOLDER_MEANINGS = (*LEVELS, "color", "class", "ignore")
MEANINGS_BY_DEPTH = {1: ["class"], 2: list(LEVELS[:2]), 3: list(LEVELS)}
# A folder that holds all of the photos is no label if it has a name like these.
CONTAINER = re.compile(
    "(all|raw|my|car|cars|vehicle)?"
    "(images?|imgs?|photos?|pictures|pics|jpe?gs?|jpegimages|crops|data|datasets?|cars|vehicles"
    "|raw|archive|download)"
)
UNDECODED = re.compile("[\udc80-\udcff]")  # Python's stand-ins for bytes that are not text.


@dataclass(frozen=True)
class ClassFolders:
    """Photos under a root, each with its split and the folders that may be its labels."""

    root: Path
    images: list[str]
    splits: list[str | None]
    labels: list[Folders]
    reading: dict[str, str]  # Of the folders that are not labels.

    @classmethod
    def from_photos(cls, root: Path, images: list[str]) -> Self:
        """Takes the split folders, and those that only hold everything, out of each path."""
        if odd := next(filter(UNDECODED.search, images), None):
            raise CarjaxError(f"The name {odd!a} is not in UTF-8. Rename it, or unpack it again.")
        paths = folders_below(root, images)
        splits = find_splits(Counter(paths))
        labels = {path: path for path in paths}
        reading = {}
        above = {path[:depth] for path, (depth, _) in splits.items()}
        for path, (depth, split) in splits.items():
            reading[f"{path[depth]}/"] = f"split {split}"
            labels[path] = (
                path[depth + 1 :] if len(above) == 1 else path[:depth] + path[depth + 1 :]
            )
        if len(above) == 1 and (container := above.pop()):  # As in cars/train and cars/test.
            reading |= {f"{name}/": "ignored" for name in container}
            for path in labels.keys() - splits.keys():
                labels[path] = path[len(container) :] if path[: len(container)] == container else ()
        while len(tops := {path[0] for path in labels.values() if path}) == 1:
            if not _is_container(top := tops.pop(), root, labels.values()):
                break
            reading[f"{top}/"] = "ignored"
            labels = {path: names[1:] for path, names in labels.items()}
        of_photos = [splits[path][1] if path in splits else None for path in paths]
        return cls(root, images, of_photos, [labels[path] for path in paths], reading)

    def class_count(self) -> int:
        return len(set(filter(None, self.labels)))

    def read(self, settings: ConfigDict) -> Dataset:
        """Reads the levels as `data.columns` and `data.folders` say, or else by their depth."""
        headers = [f"level {n + 1}" for n in range(max(map(len, self.labels)))]
        numbered = re.sub(r"(^|,)\s*(?=\d+\s*=)", r"\1level ", settings.columns)
        overrides = match_overrides(numbered, headers)
        given = settings.folders.split("/") if settings.folders else []
        if not set(given) <= set(FOLDER_MEANINGS):
            raise CarjaxError(f"data.folders joins any of {', '.join(FOLDER_MEANINGS)} with /.")
        rest = [header for header in headers if header not in overrides]
        if not given:
            kept = [headers.index(header) for header in rest]
            counts = Counter(tuple(p[n] for n in kept if n < len(p)) for p in self.labels)
            rest_meanings = _guess_meanings(self.root, counts, set(overrides.values()))
            found = dict(zip(rest, rest_meanings, strict=False))
        else:
            found = dict(zip(headers, given, strict=False))
        found = {header: m for header, m in found.items() if m not in overrides.values()}
        meanings = dict.fromkeys(headers, "ignore") | found | overrides
        if loose := self.labels.count(()):
            log.warning("Photos with no label because they are in no class folder: %d.", loose)
        images = pl.Series(self.images, dtype=pl.String)
        places = pl.select(file=images, line=pl.lit(None))
        columns = {}
        for n, header in enumerate(headers):
            names = pl.Series([p[n] if n < len(p) else None for p in self.labels], dtype=pl.String)
            # A folder's name is a class, whatever it says. Only a year can be `unknown`.
            blanks = ("unknown",) if meanings[header] == "year" else ()
            columns[header] = Column(header, names, places, blanks=blanks)
        splits = pl.Series(self.splits, dtype=pl.String)
        dataset = read_columns(self.root, images, splits, columns, meanings, settings.box_format)
        return replace(dataset, reading=self.reading | dict(dataset.reading))


def _is_container(name: str, root: Path, paths: Iterable[Folders]) -> bool:
    """Tells the one folder that holds all photos from the make of a set with only one make."""
    unpacked_twice = name == root.name and any(len(path) > 1 for path in paths)
    return unpacked_twice or bool(CONTAINER.fullmatch(header_key(name)))


def _guess_meanings(root: Path, photo_counts: Counter[Folders], taken: set[str]) -> list[str]:
    """Returns the meanings of the folder levels that hold labels, from the top down."""
    photo_counts.pop((), None)
    if not photo_counts:
        return []
    depth = 1
    while _is_level(root, photo_counts, depth):
        depth += 1
    if taken & set(LEVELS):
        return [level for level in LEVELS if level not in taken][:depth]
    if depth not in MEANINGS_BY_DEPTH:
        raise CarjaxError(
            f"The photos in {root.joinpath(*max(photo_counts, key=len))} lie {depth} folders deep,"
            " where make/model/year takes three. Set data.root to the folder that holds the makes,"
            " or name the levels with data.folders."
        )
    tops, below = ({path[n] for path in photo_counts if len(path) > n} for n in (0, 1))
    if depth == 2 and len(tops) == 1 and are_full_names(list(below)):
        raise CarjaxError(
            f"{root / min(tops)} may be a make, or may only hold classes such as {min(below)!r}."
            " Set data.folders to make/model, or to ignore/class."
        )
    years = [level for level in range(depth) if _are_years(photo_counts, level)]
    if depth == 1 or len(years) != 1:
        return MEANINGS_BY_DEPTH[depth]
    others = list(LEVELS[:2]) if depth == 3 else ["model"]
    return [*others[: years[0]], "year", *others[years[0] :]]


def _is_level(root: Path, photo_counts: Counter[Folders], depth: int) -> bool:
    """Tells whether the folders below the first `depth` are labels, or strays like `edited/`."""
    deeper = Counter({path: n for path, n in photo_counts.items() if len(path) > depth})
    here = Counter({path: n for path, n in photo_counts.items() if len(path) == depth})
    names = {path[depth] for path in deeper}
    if _are_years(deeper, depth):
        return True
    if len(names) <= 1:  # A level with one name is a label only if there is no other.
        alone = not here or len({str(path[:depth]).casefold() for path in photo_counts}) == 1
        return alone and any(not CONTAINER.fullmatch(header_key(name)) for name in names)
    divided = {path[:depth] for path in deeper}
    fraction_divided = len(divided) / len(divided | set(here))
    if fraction_divided >= 0.5 and deeper.total() > here.total():
        return True
    if fraction_divided <= 0.5 and divided <= set(here):
        return False
    shallow, deep = ("/".join(MEANINGS_BY_DEPTH.get(n, ["..."])) for n in (depth, depth + 1))
    raise CarjaxError(
        f"Some photos lie in {root.joinpath(*min(here))}, and others a level deeper, as in"
        f" {root.joinpath(*min(deeper))}. Set data.folders to {shallow} if the deeper folders are"
        f" not labels, or to {deep} if they are."
    )


def _are_years(paths: Iterable[Folders], level: int) -> bool:
    """Tells whether the folders at a level are named by year, but for a few."""
    folders = {path[: level + 1] for path in paths if len(path) > level}
    names = [path[-1] for path in folders if path[-1].lower() != "unknown"]
    return sum(bool(re.fullmatch(YEAR, name)) for name in names) > len(names) * 2 / 3
