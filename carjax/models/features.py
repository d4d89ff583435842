"""A backbone's output for the rows of a table, with its frozen stages cached across runs."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.data.crops import Crops
from carjax.data.table import BOX
from carjax.devices import on_any_host
from carjax.feature_store import FeatureStore, keys_of
from carjax.models.backbone import Backbone, Weights
from carjax.models.forward import Batched

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CachedFeatures:
    """`features` has a row for each row of the table, and then any mirrored views."""

    features: np.ndarray
    mirrored: np.ndarray | None = None  # For each row of the table, its mirrored view's row.

    def load(self, rows: np.ndarray, flipped: np.ndarray | None = None) -> np.ndarray:
        if flipped is not None and self.mirrored is not None:
            rows = np.where(flipped, self.mirrored[rows], rows)
        return self.features[rows]


def cached_features(
    backbone: Backbone,
    frozen: Weights,
    margin: float,
    table: pl.DataFrame,
    config: ConfigDict,
    also_mirrored: np.ndarray | None = None,
    shortcut: tuple[CachedFeatures, Weights] | None = None,
) -> CachedFeatures:
    """Returns the `frozen` stages' output for every row, and for mirror images of some rows.

    A `shortcut` is the output of the first of those stages, and the stages that remain.
    """
    rows, mirrored = np.arange(len(table)), None
    if also_mirrored is not None:
        rows = np.concatenate([rows, also_mirrored])
        mirrored = np.full(len(table), len(rows))  # A view that was not computed is an IndexError.
        mirrored[also_mirrored] = np.arange(len(table), len(rows))
    flipped = np.arange(len(rows)) >= len(table)
    keys = keys_of(table[rows].select("digest", *BOX).with_columns(flipped=flipped).iter_rows())

    def compute(missing: np.ndarray) -> Iterator[np.ndarray]:
        title = "Coarse features" if backbone.coarse else "Features"
        log.info("%s: %d to compute, of %d.", title, len(missing), len(keys))
        inputs, stages = shortcut or (Crops(table, backbone.cropper(margin)), frozen)
        forward = Batched.from_config(backbone.apply, config).bind(backbone.for_inference(stages))
        return forward.stream(
            lambda n: inputs.load(rows[missing[n]], flipped[missing[n]]),
            len(missing),
            "Caching features",
        )

    store = FeatureStore(backbone.cache_key(frozen, margin))
    features = store.gather(keys, backbone.output_shape(frozen), compute, on_any_host)
    return CachedFeatures(features, mirrored)
