"""Computes a frozen prefix's output once, for all epochs and all runs."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import polars as pl

from carjax.data.augmentation import flip
from carjax.data.pipeline import Photos
from carjax.data.table import BOX
from carjax.devices import on_any_host
from carjax.evaluators.loop import Passes
from carjax.feature_store import FeatureStore, keys_of
from carjax.models.backbone import COMPILER_OPTIONS, Backbone, Weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Features:
    """Row `n` is the table's row `n`, and row `n + len(table)` is its flipped view."""

    distinct: np.ndarray
    places: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.distinct[self.places[rows]]


def cached_features(
    backbone: Backbone,
    prefix: Weights,
    margin: float,
    table: pl.DataFrame,
    passes: Passes,
    also_flipped: np.ndarray | None = None,
) -> Features:
    """The prefix's output for every row, and for the mirror image of the rows `also_flipped`."""
    views = np.arange(len(table))
    if also_flipped is not None:
        views = np.concatenate([views, also_flipped + len(table)])
    rows, flipped = views % len(table), views >= len(table)
    described = table[rows].select("digest", *BOX).with_columns(flipped=flipped)
    keys, firsts, inverse = in_first_order(keys_of(described.iter_rows()))

    def compute(missing: np.ndarray) -> Iterator[np.ndarray]:
        log.info("Features: %d cached, %d to compute.", len(keys) - len(missing), len(missing))
        chosen, photos = firsts[missing], Photos(table, backbone.cropper(margin))
        return _embed_views(backbone, prefix, photos, rows[chosen], flipped[chosen], passes)

    store = FeatureStore(backbone.prefix_key(prefix, margin))
    shape = backbone.jitted.eval_shape(prefix, backbone.pixels(1)).shape[1:]
    features = store.gather(keys, shape, compute, on_any_host)
    places = np.full(2 * len(table), len(keys))  # A view that was not asked for is an IndexError.
    places[views] = inverse
    return Features(features, places)


def _embed_views(
    backbone: Backbone,
    prefix: Weights,
    photos: Photos,
    rows: np.ndarray,
    flipped: np.ndarray,
    passes: Passes,
) -> Iterator[np.ndarray]:
    def step(weights: Weights, batch: Any) -> jax.Array:
        (images, flips), _ = batch
        return backbone.apply(weights, flip(images, flips))

    return passes.map(
        partial(
            jax.jit(
                step, out_shardings=passes.devices.replicated, compiler_options=COMPILER_OPTIONS
            ),
            passes.devices.replicate(backbone.for_inference(prefix)),
        ),
        lambda at: (photos[rows[at]], flipped[at]),
        len(rows),
        "Caching features",
    )


def in_first_order(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`np.unique` without the sorting, so that photos are read in the order of the table."""
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    return keys[firsts[order]], firsts[order], np.argsort(order)[inverse]
