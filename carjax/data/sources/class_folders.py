"""The user's own photos, sorted into folders: class/, make/model/ or make/model/year/."""

import logging
import os
import re
from pathlib import Path

import polars as pl

from carjax.data.files import find_photos
from carjax.data.sources.layout import NotThere
from carjax.data.table import LEVELS, SPLIT_WORDS
from carjax.errors import CarjaxError

log = logging.getLogger(__name__)

LEVELS_BY_DEPTH = {1: ("model",), 2: LEVELS[:2], 3: LEVELS}
UNDECODED = re.compile("[\udc80-\udcff]")  # Python's stand-ins for bytes that are not text.
FOLDER_LABELS = (*LEVELS, "color")


def read_class_folders(root: Path, levels: str) -> pl.DataFrame:
    """`levels` says what the folders stand for, such as "color". Without it, their depth does."""
    found = list(find_photos(root))
    if odd := next((path for path in found if UNDECODED.search(path)), None):
        raise CarjaxError(f"The name {odd!a} is not in UTF-8. Rename it, or unpack it again.")
    images = pl.Series("image", found, pl.String)
    steps = pl.col("image").str.strip_prefix(f"{root}{os.sep}").str.split(os.sep)  # noqa: PTH206
    table = images.to_frame().with_columns(folders=steps.list.head(steps.list.len() - 1))
    folder = pl.col("folders")
    split = folder.list.first().str.to_lowercase().replace_strict(SPLIT_WORDS, default=None)
    table = table.with_columns(split=split).with_columns(
        folder.list.slice(pl.col("split").is_not_null().cast(pl.Int64))
    )
    depths = table["folders"].list.len()
    if not (depth := int(depths.to_numpy().max(initial=0))):
        raise NotThere(
            f"{root} has no photos in class folders. Put each class's photos in a folder of its"
            " own, or set data.root to a CSV table."
        )
    names = levels.split("/") if levels else LEVELS_BY_DEPTH.get(depth)
    if names is None:
        raise CarjaxError(
            f"{images[depths.arg_max() or 0]} lies {depth} folders deep, where make/model/year"
            " takes three. Set data.root to the folder that holds the makes."
        )
    if not set(names) <= set(FOLDER_LABELS):
        raise CarjaxError(f"data.folders joins any of {', '.join(FOLDER_LABELS)} with slashes.")
    if loose := (depths == 0).sum():
        log.warning("Photos with no label because they are in no class folder: %d.", loose)
    log.info("Reading the folders under %s as %s.", root, "/".join(names))
    labels = {name: folder.list.get(n, null_on_oob=True) for n, name in enumerate(names)}
    if "year" in labels:
        labels["year"] = pl.when(labels["year"].str.to_lowercase() != "unknown").then(
            labels["year"]
        )
    return table.select("image", "split", **labels)
