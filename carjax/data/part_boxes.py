"""A data set's object and part boxes as one array, in normalized coordinates."""

import numpy as np
import polars as pl

from carjax.data.table import BOX, TRAIN, Dataset
from carjax.errors import CarjaxError

MAX_PARTS = 64


def part_names(dataset: Dataset) -> tuple[str, ...]:
    """Returns the sorted names of the parts that the training photos show."""
    trained = dataset.parts.join(dataset.rows(TRAIN), "id", "semi")
    names = tuple(trained["name"].unique().sort())
    if len(names) > MAX_PARTS:
        raise CarjaxError(f"{dataset.root} has {len(names)} parts. The limit is {MAX_PARTS}.")
    return names


def photo_extents(dataset: Dataset) -> np.ndarray:
    """Returns [row, 4]: width, height, width, height, which scale a normalized box to pixels."""
    sizes = dataset.table.select("image").join(dataset.sizes, "image", maintain_order="left")
    return np.tile(sizes.select("width", "height").to_numpy(), 2)


def box_array(dataset: Dataset, names: tuple[str, ...]) -> np.ndarray:
    """Returns normalized boxes [row, 1 + part, 4], with NaN for a part that is absent.

    The object's box comes first. Where it has none, that is the whole photo.
    """
    table, extents = dataset.table, photo_extents(dataset)
    parts = dataset.parts.filter(pl.col("name").is_in(names))
    parts = parts.join(table.select("id", "image").with_row_index("row"), "id")
    rows = parts["row"].to_numpy()
    _require_stated_sizes(parts, extents[rows, :2])
    boxes = np.full((len(table), 1 + len(names), 4), np.nan)
    boxes[:, 0] = np.where(
        np.isnan(whole := table.select(BOX).to_numpy()), extents * [0, 0, 1, 1], whole
    )
    boxes[rows, 1 + parts["name"].cast(pl.Enum(names)).to_physical().to_numpy()] = parts[list(BOX)]
    return (boxes / extents[:, None]).clip(0, 1).astype(np.float32)


def _require_stated_sizes(parts: pl.DataFrame, actual: np.ndarray) -> None:
    """Raises an error if a photo's size is not the one that its annotations state."""
    stated = parts.select("width", "height").to_numpy()
    if len(wrong := np.flatnonzero(((stated > 0) & (abs(stated - actual) > 1)).any(1))):
        said, found = ("{:g} x {:g}".format(*size[wrong[0]]) for size in (stated, actual))
        raise CarjaxError(
            f"{parts['image'][int(wrong[0])]} is {found} pixels when upright, but its boxes were"
            f" drawn on {said}. It has been resized or turned since, so they would miss."
        )
