"""CUB-200-2011 (Wah et al. 2011), with the head and body boxes of Zhang et al. (2014)."""

from pathlib import Path
from typing import Any

import polars as pl

from carjax.data.sources.layout import read_text
from carjax.data.table import PART_COLUMNS, TEST, TRAIN, Dataset, examples
from carjax.errors import CarjaxError

KEYPOINTS_FILE = "parts/part_locs.txt"
OFFICIAL_SIZES = {TRAIN: 5_994, TEST: 5_794}
# A part's box is the tightest around those of its keypoints that show. The throat is in both.
KEYPOINTS = {"body": (1, 3, 4, 8, 9, 12, 13, 14, 15), "head": (2, 5, 6, 7, 10, 11, 15)}
MIN_KEYPOINTS = 3
X, Y, NUMBER = pl.col("x"), pl.col("y"), pl.Float64


def read_cub(root: Path) -> Dataset:
    """Reads the birds and their part boxes. A species takes the place of a model."""
    rows = _read(root / "images.txt", id=pl.Int64, path=pl.String)
    for listed in (
        _read(root / "image_class_labels.txt", id=pl.Int64, class_rank=pl.Int64),
        _read(root / "train_test_split.txt", id=pl.Int64, trains=pl.Int64),
        _read(root / "bounding_boxes.txt", id=pl.Int64, x=NUMBER, y=NUMBER, w=NUMBER, h=NUMBER),
        _read(root / "classes.txt", class_rank=pl.Int64, species=pl.String),
    ):
        rows = rows.join(listed, listed.columns[0], "left", maintain_order="left")
    if len(gaps := rows.filter(pl.any_horizontal(pl.all().is_null()))):
        raise CarjaxError(f"The lists in {root} lack a class, split or box for {gaps['path'][0]}.")
    table = rows.select(
        "class_rank",
        image=f"{root}/images/" + pl.col("path"),
        model=pl.col("species").str.replace(r"^\d+\.", "").str.replace_all("_", " "),
        split=pl.when(pl.col("trains") == 1).then(pl.lit(TRAIN)).otherwise(pl.lit(TEST)),
        x1=X,
        y1=Y,
        x2=X + pl.col("w"),
        y2=Y + pl.col("h"),
    )
    official = dict(table["split"].value_counts().iter_rows()) == OFFICIAL_SIZES
    return Dataset(
        "cub",
        root,
        examples(table),
        split_name="official" if official else "unofficial",
        parts=_part_boxes(root, rows["id"]),
    )


def _part_boxes(root: Path, ids: pl.Series) -> pl.DataFrame:
    """Returns the head and body boxes of the photos in `ids`, from their keypoints."""
    columns = {"id": pl.Int64, "point": pl.Int64, "x": NUMBER, "y": NUMBER, "visible": NUMBER}
    points = _read(root / KEYPOINTS_FILE, **columns).filter(pl.col("visible") > 0)
    row = pl.col("id").replace_strict(ids, pl.int_range(len(ids), eager=True), default=None)
    boxes = pl.concat(
        points.filter(pl.col("point").is_in(numbers), row.is_not_null())
        .group_by(row)
        .agg(pl.len(), x1=X.min(), y1=Y.min(), x2=X.max(), y2=Y.max())
        .filter(pl.col("len") >= MIN_KEYPOINTS)
        .with_columns(name=pl.lit(name), width=None, height=None)
        for name, numbers in KEYPOINTS.items()
    )
    return boxes.select(*PART_COLUMNS).cast(pl.Schema(PART_COLUMNS)).sort("id", "name")


def _read(path: Path, /, **columns: Any) -> pl.DataFrame:
    """Reads a list whose cells are separated by spaces into columns of the given types."""
    rows = [line.split() for line in read_text(path).splitlines() if line.strip()]
    try:
        text = pl.DataFrame(rows, dict.fromkeys(columns, pl.String), orient="row")
        return text.cast(pl.Schema(columns))
    except pl.exceptions.PolarsError as error:
        raise CarjaxError(f"{path} should have the columns {', '.join(columns)}.") from error
