"""Fits the cars' boxes to their photos, once the photos' sizes are known."""

from dataclasses import replace

import polars as pl

from carjax.data.table import BOX, EMPTY_BOX, Dataset
from carjax.errors import CarjaxError

# A box misfits if it passes its photo's edge by more than this fraction of the photo.
MAX_OVERHANG = 0.05
TOLERATED_FRACTION, TOLERATED_COUNT = 0.1, 5
WIDTH, HEIGHT = pl.col("width"), pl.col("height")


def scale_boxes(dataset: Dataset, sizes: pl.DataFrame) -> Dataset:
    """Converts boxes from normalized coordinates to pixels, given each image's size."""
    boxes = _with_sizes(dataset, sizes)
    pixels = boxes.select(pl.col("x1", "x2") * WIDTH, pl.col("y1", "y2") * HEIGHT)
    return replace(dataset, table=dataset.table.with_columns(pixels))


def fit_boxes(dataset: Dataset) -> Dataset:
    """Clips each box to its photo. A box with nothing left stands for the whole photo."""
    boxes = _with_sizes(dataset, dataset.sizes)
    if dataset.box_format:
        _refuse_misfits(boxes.drop_nulls("x1"), dataset.box_format)
    boxes = boxes.with_columns(
        pl.col("x1", "x2").clip(0, WIDTH), pl.col("y1", "y2").clip(0, HEIGHT)
    )
    usable = boxes.select(pl.when(~EMPTY_BOX).then(pl.col(edge)).alias(edge) for edge in BOX)
    empty = tuple(boxes.filter(EMPTY_BOX)["image"])
    return replace(dataset, table=dataset.table.with_columns(usable), empty_boxes=empty)


def _with_sizes(dataset: Dataset, sizes: pl.DataFrame) -> pl.DataFrame:
    """Returns each row's image, box and photo size, apart from any `width` of the user's."""
    sizes = sizes.select("image", WIDTH, HEIGHT)
    return dataset.table.select("image", *BOX).join(sizes, "image", "left", maintain_order="left")


def _refuse_misfits(boxes: pl.DataFrame, box_format: str) -> None:
    """Raises an error if many boxes are inside out, empty or well past their photo's edge."""
    x1, y1, x2, y2 = map(pl.col, BOX)
    overhang = pl.max_horizontal(-x1 / WIDTH, -y1 / HEIGHT, x2 / WIDTH - 1, y2 / HEIGHT - 1)
    given = boxes.remove(x1 == x2, y1 == y2)  # Some tools write 0, 0, 0, 0 for no box.
    misfits = given.filter(EMPTY_BOX | (overhang > MAX_OVERHANG))
    tolerated = max(1, min(TOLERATED_COUNT, len(given) / 2), TOLERATED_FRACTION * len(given))
    if len(misfits) > tolerated:
        image, *box, width, height = misfits.row(0)
        raise CarjaxError(
            f"Read as {box_format}, {len(misfits):,} of {len(given):,} boxes do not fit their"
            f" photos: {image} is {width} x {height}, and its box has the corners"
            f" {', '.join(f'{edge:g}' for edge in box)}. Set data.box_format to the boxes' own"
            " convention. If the photos were resized or turned since, correct the boxes."
        )
