"""Boxes from the detector for data that has none, and what kind of crop a run trains on."""

import logging
from collections.abc import Iterator
from itertools import batched

import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.data.photo import Photo
from carjax.data.table import BOX, TRAIN, Dataset
from carjax.feature_store import FeatureStore, keys_of
from carjax.models.detector import Detector
from carjax.progress import progress_bar
from carjax.threads import map_ahead

log = logging.getLogger(__name__)

# A box that covers this fraction of its photo leaves a crop that is as good as the whole photo.
WHOLE_PHOTO_AREA = 0.97


def with_detected_boxes(dataset: Dataset, settings: ConfigDict) -> Dataset:
    """Returns the data with the largest detected car's box, wherever `data.crop` asks for one."""
    table = dataset.table
    if settings.crop == "detector":  # A photo that is listed with several cars keeps its boxes.
        rows = table.filter(pl.len().over("image") == 1)
    elif settings.crop == "box" and len(dataset.parts):  # Parts need the car's box too.
        rows = table.filter(pl.col("x1").is_null())
    else:
        return dataset
    if rows.is_empty():
        return dataset
    boxes = pl.DataFrame(_largest_boxes(rows, Detector(settings.detector)), BOX, orient="row")
    found = boxes.cast(pl.Float64).fill_nan(None).with_columns(rows["id"])
    if carless := found["x1"].null_count():
        log.info("Photos used whole because no car was found in them: %d.", carless)
    return dataset.with_table(table.update(found, "id", include_nulls=True))


def has_whole_photos(dataset: Dataset) -> bool:
    """Whether most training photos are used uncropped, as ready-made crops also are."""
    rows = dataset.rows(TRAIN).select("image", *BOX).join(dataset.sizes, "image")
    area = (pl.col("x2") - pl.col("x1")) * (pl.col("y2") - pl.col("y1"))
    is_whole = (area >= WHOLE_PHOTO_AREA * pl.col("width") * pl.col("height")).fill_null(True)
    return rows.select(is_whole.mean() > 0.5).item()


def small_car_size(dataset: Dataset) -> float:
    """Returns the longer side, in pixels, that a tenth of the training cars are below."""
    rows = dataset.rows(TRAIN).select("image", *BOX).join(dataset.sizes, "image")
    width, height = pl.col("x2") - pl.col("x1"), pl.col("y2") - pl.col("y1")
    side = pl.max_horizontal(width.fill_null(pl.col("width")), height.fill_null(pl.col("height")))
    return rows.select(side.quantile(0.1).cast(float)).item()


def _largest_boxes(table: pl.DataFrame, detector: Detector) -> np.ndarray:
    def detect(images: tuple[str, ...]) -> np.ndarray:
        photos = list(map(Photo.open, images))
        found = detector(photos, list(map(detector.resize, photos)))
        return np.array([boxes[0] if len(boxes) else np.full(4, np.nan) for boxes, _ in found])

    def compute(missing: np.ndarray) -> Iterator[np.ndarray]:
        with progress_bar("Detecting cars", len(missing), "photo") as bar:
            for boxes in map_ahead(detect, batched(table["image"][missing], detector.batch_size)):
                yield boxes
                bar.update(len(boxes))

    return FeatureStore(detector.key).gather(keys_of(table["digest"]), (len(BOX),), compute)
