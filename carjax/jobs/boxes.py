"""Boxes from the detector, for data sets that have none."""

import logging
from collections.abc import Iterator

import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.data.loading import load_dataset
from carjax.data.table import BOX, Dataset
from carjax.feature_store import FeatureStore, keys_of
from carjax.inference.inputs import upright
from carjax.models.detector import Detector
from carjax.progress import progress_bar
from carjax.threads import map_ahead

log = logging.getLogger(__name__)


def load_photos(settings: ConfigDict) -> Dataset:
    """The data set, with the boxes that `data.crop` asks for."""
    dataset = load_dataset(settings)
    table = dataset.table
    if settings.crop == "detector":
        return dataset.with_table(_with_detected_boxes(table, Detector(settings.detector)))
    boxless = table.filter(pl.col("x1").is_null())
    if settings.crop == "box" and len(dataset.parts) and len(boxless):
        log.info("Photos with parts but no box for the car, which is detected: %d.", len(boxless))
        found = _with_detected_boxes(boxless, Detector(settings.detector))
        return dataset.with_table(table.update(found.select("id", *BOX), "id"))
    return dataset


def _with_detected_boxes(table: pl.DataFrame, detector: Detector) -> pl.DataFrame:
    """The largest car's box. A photo listed with several cars keeps its own boxes."""
    photos = table.unique("digest", keep="first", maintain_order=True)

    def largest(image: str) -> np.ndarray:
        boxes, _ = detector.find(upright(image))
        return boxes[:1] if len(boxes) else np.full((1, len(BOX)), np.nan)

    def compute(missing: np.ndarray) -> Iterator[np.ndarray]:
        with progress_bar("Detecting cars", len(missing), "photo") as bar:
            for box in map_ahead(largest, photos["image"].gather(missing), ahead=2):
                yield box
                bar.update()

    boxes = FeatureStore(detector.key).gather(keys_of(photos["digest"]), (len(BOX),), compute)
    if carless := np.isnan(boxes[:, 0]).sum():
        log.info("Photos used whole because no car was found in them: %d.", carless)
    found = pl.DataFrame(boxes.astype(float), BOX, orient="row").fill_nan(None)
    found = table.select("digest").join(
        found.hstack([photos["digest"]]), "digest", maintain_order="left"
    )
    alone = pl.len().over("image") == 1
    return table.with_columns(pl.when(alone).then(found[e]).otherwise(e).alias(e) for e in BOX)
