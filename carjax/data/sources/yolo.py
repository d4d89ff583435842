"""A YOLO export, as Roboflow, CVAT and Ultralytics write it. Each box becomes a row."""

import logging
import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
import yaml
from ml_collections import ConfigDict

from carjax.data.files import is_hidden
from carjax.data.sources.columns import read_columns
from carjax.data.sources.headers import match_overrides
from carjax.data.sources.layout import read_text
from carjax.data.sources.split_folders import find_splits, folders_below
from carjax.data.sources.spreadsheet import Column, number_text, read_unfenced
from carjax.data.table import SPLIT_WORDS, Dataset
from carjax.errors import CarjaxError

log = logging.getLogger(__name__)

NAMES_FILES = ("data.yaml", "dataset.yaml", "*.yaml", "*.yml", "classes.txt", "obj.names")
HEADERS = ("class", "cx", "cy", "w", "h")
PHOTOS_TRIED = 200
LABEL_LINE = re.compile(rb"\W*\d[\d.]*([ \t]+[-\d.eE]+){4}")


def find_yolo_names(root: Path, photos: Sequence[str]) -> Path | None:
    """Returns the file that names the classes, if the photos under `root` have YOLO labels."""
    some = map(label_file, photos[:: len(photos) // PHOTOS_TRIED + 1])
    if not any(file.is_file() and LABEL_LINE.match(file.read_bytes()) for file in some):
        return None
    common = Path(os.path.commonpath([Path(photo).parent for photo in photos]))
    above = [folder for folder in (*common.parents[::-1], common) if folder.is_relative_to(root)]
    folders = [below for folder in above for below in (folder, folder / "labels")]
    files = (f for folder in folders for name in NAMES_FILES for f in sorted(folder.glob(name)))
    return next((f for f in files if not is_hidden(f.name) and "names" in _description(f)), None)


def read_yolo(names_file: Path, photos: Sequence[str], settings: ConfigDict) -> Dataset:
    """Reads the boxes of `photos`, with the class names in data.yaml or in a list of names."""
    if settings.box_format:
        raise CarjaxError("data.box_format has no effect on a YOLO export. Unset it.")
    root, description = names_file.parent, _description(names_file)
    if root.name == "labels":
        root = root.parent
    names = description.get("names")
    if not isinstance(names, list | dict):
        raise CarjaxError(f"{names_file} does not list the classes of a YOLO export under `names`.")
    numbered = names.items() if isinstance(names, dict) else enumerate(names)
    classes = {str(number): str(name) for number, name in numbered}
    rows = []
    for photo, split in zip(photos, _splits(root, photos, description), strict=True):
        file = label_file(photo)
        lines = read_text(file).splitlines() if file.is_file() else []
        for number, line in enumerate(lines, 1):
            if line.strip():
                cells = _read_line(line, classes, "kpt_shape" in description)
                if cells is None:
                    raise CarjaxError(
                        f"{file}, line {number}: {line[:80]!r} is not one of the {len(classes)}"
                        f" classes in {names_file.name}, followed by a box or a polygon."
                    )
                rows.append((photo, split, str(file), str(number), *cells))
    schema = dict.fromkeys(("image", "split", "file", "line", *HEADERS), pl.String)
    table = pl.DataFrame(rows, schema, orient="row")
    if table.is_empty():
        raise CarjaxError(f"No photo under {root} has a box in a labels/ folder beside images/.")
    if empty := len(photos) - table["image"].n_unique():
        log.info("Photos left out because they have no box: %d.", empty)
    columns = {h: Column(h, table[h], table.select("file", "line")) for h in HEADERS}
    overrides = match_overrides(settings.columns, columns)
    dataset = read_columns(root, table["image"], table["split"], columns, overrides)
    return replace(dataset, name="yolo")


def _description(file: Path) -> dict[str, Any]:
    """Returns the contents of data.yaml, or the like for a plain list of names."""
    if file.suffix.lower() not in (".yaml", ".yml"):
        return {"names": read_text(file).strip().splitlines()}
    try:
        # The base loader keeps every value as text, so a class called `no` or 007 stays that.
        content = yaml.load(read_unfenced(file), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise CarjaxError(f"{file} is not valid YAML: {error}") from error
    return content if isinstance(content, dict) else {}


def label_file(photo: str) -> Path:
    """Returns where a photo's labels are: beside it, or else under labels/ in place of images/."""
    beside = Path(photo).with_suffix(".txt")
    before, found, after = beside.as_posix().rpartition("/images/")
    return Path(before, "labels", after) if found and not beside.is_file() else beside


def _splits(root: Path, photos: Sequence[str], description: dict[str, Any]) -> list[str | None]:
    """Returns each photo's split: that of its folder, or of the folder or list in data.yaml."""
    paths = folders_below(root, photos)
    of_folders = find_splits(Counter(paths))
    listed: dict[str, str] = {}  # By a photo's name, or by its folder.
    # A photo that is listed under both train and val stays in train.
    for word, split in SPLIT_WORDS.items():
        entries = description.get(word) or []
        for entry in [entries] if isinstance(entries, str) else entries:
            place = root / str(entry).removeprefix("../")
            is_list = place.suffix == ".txt" and place.is_file()
            lines = read_text(place).replace("\\", "/").splitlines() if is_list else []
            for key in [Path(line.strip()).name for line in lines] or [str(place)]:
                listed.setdefault(key, split)
    return [
        of_folders[path][1]
        if path in of_folders
        else listed.get(Path(photo).name) or listed.get(str(Path(photo).parent))
        for photo, path in zip(photos, paths, strict=True)
    ]


def _read_line(line: str, classes: dict[str, str], has_keypoints: bool) -> tuple[str, ...] | None:
    """Returns a line's class name and its box's center and size, or None if it is not valid."""
    try:
        label, *numbers = map(float, line.split())
    except ValueError:
        return None
    if number_text(label) not in classes or len(numbers) < 4 or not math.isfinite(sum(numbers)):
        return None
    box = numbers[:4]  # A fifth number is a detector's confidence.
    if len(numbers) >= 6 and not has_keypoints:
        xs, ys = numbers[:-1:2], numbers[1::2]
        left, top, right, bottom = min(xs), min(ys), max(xs), max(ys)
        box = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
    return classes[number_text(label)], *map(number_text, box)
