"""Part boxes in COCO's JSON format."""

import logging
import re
from pathlib import Path
from typing import Any

import polars as pl

from carjax.data.files import is_hidden
from carjax.data.sources.headers import snake_case
from carjax.data.sources.layout import NotThere, subfolders
from carjax.data.sources.spelling import tidy_hierarchy
from carjax.data.table import BOX, LEVELS, PART_COLUMNS, TEST, TRAIN, VAL, Dataset, examples
from carjax.errors import CarjaxError
from carjax.storage import read_json

log = logging.getLogger(__name__)

WHOLE_OBJECT = ("car", "vehicle", "object")
SPLIT_WORD = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation|val)?(?:set)?(?![a-z])")
IMAGES = pl.Schema(
    dict.fromkeys(("id", "file_name", *LEVELS), pl.String())
    | dict.fromkeys(("width", "height"), pl.Float64())
)
BOXES = pl.Schema({"image": pl.String, "name": pl.String} | dict.fromkeys(BOX, pl.Float64))
AREA = (pl.col("x2") - pl.col("x1")) * (pl.col("y2") - pl.col("y1"))


def read_coco(root: Path) -> Dataset:
    """Reads one COCO file, or a folder with a file for each split, named in its path."""
    found = [root]
    if root.is_dir():
        found = sorted(f for folder in (root, *subfolders(root)) for f in folder.glob("*.json"))
    contents = {file: read_json(file) for file in found if not is_hidden(file.name)}
    files = {f: c for f, c in contents.items() if isinstance(c, dict) and "annotations" in c}
    if not files:
        raise NotThere(
            f"{root} has neither a COCO file of part boxes nor CUB's parts/part_locs.txt. For"
            " photos without parts, set data.source, and init_from to a run that learned them."
        )
    folder = root.parent if root.is_file() else root
    images, boxes = zip(
        *(_read_file(f, content, folder) for f, content in files.items()), strict=True
    )
    table = pl.concat(images).with_columns(id=pl.int_range(pl.len()))
    if len(repeated := table.filter(pl.col("image").is_duplicated())):
        raise CarjaxError(
            f"{repeated['image'][0]} is listed twice under {root}. Keep one COCO file a split,"
            " or set data.root to one of the files."
        )
    listed = pl.concat(boxes).join(table.select("id", "image"), "image").sort(AREA, descending=True)
    objects = listed.filter(pl.col("name").is_in(WHOLE_OBJECT)).unique("id", keep="first")
    table = table.join(objects.select("id", *BOX), "id", "left", maintain_order="left")
    parts = _of_the_largest_object(listed.remove(pl.col("name").is_in(WHOLE_OBJECT)), table)
    labels = examples(table.select("image", "split", *BOX, *LEVELS))
    return Dataset("coco_parts", folder, tidy_hierarchy(labels), parts=parts)


def _read_file(file: Path, content: dict, root: Path) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns one file's photos, and its boxes as corners."""
    try:
        names = {_text(c["id"]): snake_case(c["name"]) for c in content["categories"]}
        rows = [[_text(image.get(key)) for key in IMAGES] for image in content["images"]]
        images = pl.DataFrame(rows, dict.fromkeys(IMAGES, pl.String), orient="row").cast(IMAGES)
        relative = images["file_name"].str.replace_all("\\", "/", literal=True)
        folder = _photo_folder(file, root, relative)
        paths = {id: str(folder / name) for id, name in zip(images["id"], relative, strict=True)}
        images = images.hstack([pl.Series("image", list(paths.values()), pl.String)])
        listed = [
            (paths[_text(a["image_id"])], names[_text(a["category_id"])], *_corners(a["bbox"]))
            for a in content["annotations"]
        ]
        boxes = pl.DataFrame(listed, BOXES, orient="row")
    except (KeyError, TypeError, ValueError, AttributeError, pl.exceptions.PolarsError) as error:
        raise CarjaxError(
            f"{file} is not valid COCO ({error!r:.100}). It needs images, categories"
            " and annotations, each of these with a bbox, and the ids of an image and a category."
        ) from error
    valid = AREA.is_finite() & (pl.col("x2") >= pl.col("x1")) & (pl.col("y2") >= pl.col("y1"))
    if len(invalid := boxes.remove(valid & (pl.col("name") != ""))):
        raise CarjaxError(
            f"In {file}, an annotation of {invalid['image'][0]} has no named category, or no bbox"
            " of x, y, width and height."
        )
    words = SPLIT_WORD.findall(str(file.relative_to(root)).lower())
    split = next((s for s in (TRAIN, VAL, TEST) if s in words), TRAIN)
    return images.drop("id").with_columns(split=pl.lit(split)), boxes


def _text(value: Any) -> str | None:
    """Returns an id as text, since tools write the same one as 7, 7.0 or "7"."""
    return None if value is None else str(value).removesuffix(".0")


def _corners(bbox: list) -> tuple[float, ...]:
    x, y, width, height = map(float, bbox)
    return x, y, x + width, y + height


def _photo_folder(file: Path, root: Path, names: pl.Series) -> Path:
    """Returns the folder that has the photos, among those that labelling tools use."""
    own = file.stem.rpartition("_")[2]
    folders = [
        base / below
        for base in (file.parent, root, file.parent.parent)
        for below in ("", own, f"images/{own}", "images", "JPEGImages")
    ]
    return max(folders, key=lambda folder: sum((folder / name).exists() for name in names[:20]))


def _of_the_largest_object(boxes: pl.DataFrame, table: pl.DataFrame) -> pl.DataFrame:
    """Keeps the largest box of each part that lies on the photo's largest object.

    `boxes` are sorted from the largest down.
    """
    boxes = boxes.join(table, "id", suffix="_object", maintain_order="left")
    inside = pl.all_horizontal(
        ((pl.col(start) + pl.col(end)) / 2).is_between(f"{start}_object", f"{end}_object")
        for start, end in (("x1", "x2"), ("y1", "y2"))
    )
    kept = boxes.filter(inside.fill_null(True)).unique(["id", "name"], keep="first")
    if len(kept) < len(boxes):
        log.info("Boxes left out, as repeats or another car's parts: %d.", len(boxes) - len(kept))
    return kept.select(*PART_COLUMNS).cast(pl.Schema(PART_COLUMNS)).sort("id", "name")
