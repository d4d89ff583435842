"""Fits the cars' boxes to their photos, once the photos' sizes are known."""

from dataclasses import replace

import polars as pl

from carjax.data.table import BOX, EMPTY_BOX, Dataset


def fit_boxes(dataset: Dataset) -> Dataset:
    """Clips each box to its photo. A box with nothing left stands for the whole photo."""
    boxes = dataset.table.select("image", *BOX).join(dataset.sizes, "image", maintain_order="left")
    boxes = boxes.with_columns(
        pl.col("x1", "x2").clip(0, pl.col("width")), pl.col("y1", "y2").clip(0, pl.col("height"))
    )
    usable = boxes.select(pl.when(~EMPTY_BOX).then(pl.col(edge)).alias(edge) for edge in BOX)
    empty = tuple(boxes.filter(EMPTY_BOX)["image"])
    return replace(dataset, table=dataset.table.with_columns(usable), empty_boxes=empty)
