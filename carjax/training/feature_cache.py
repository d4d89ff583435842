"""Computes a frozen prefix's output once, for all epochs and all runs."""

import hashlib
import inspect
import logging
import math
import tempfile
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import PIL
import polars as pl

from carjax.data import pixels
from carjax.data.augmentation import flip
from carjax.data.batches import Photos
from carjax.data.pixels import Cropper
from carjax.data.table import BOX
from carjax.devices import on_any_host
from carjax.evaluation.loop import Passes
from carjax.models.backbone import Backbone, Weights, weights_digest
from carjax.storage import cache_folder, fingerprint
from carjax.training.feature_store import KEY, FeatureStore

log = logging.getLogger(__name__)

# A chunk is written once it has either, which bounds the work that a killed run loses.
CHUNK_PHOTOS, CHUNK_BYTES = 256, 64_000_000
IN_MEMORY_BYTES = 500_000_000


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
    cropper: Cropper,
    table: pl.DataFrame,
    passes: Passes,
    also_flipped: np.ndarray | None = None,
) -> Features:
    """The prefix's output for every row, and for the mirror image of the rows `also_flipped`."""
    views = np.arange(len(table))
    if also_flipped is not None:
        views = np.concatenate([views, also_flipped + len(table)])
    rows, flipped = views % len(table), views >= len(table)
    keys, firsts, inverse = _in_first_order(_view_keys(table[rows], flipped))

    lowered = jax.jit(backbone.apply).lower(prefix, backbone.pixels(1))
    store = FeatureStore(_prefix_key(lowered.as_text(), prefix, cropper))
    features = _matrix((len(keys), *lowered.out_info.shape[1:]))
    absent = np.ones(len(keys), bool)
    for places, stored in store.read({key: n for n, key in enumerate(keys.tolist())}):
        features[places], absent[places] = stored, False
    missing = np.flatnonzero(on_any_host(absent))
    log.info("Features: %d cached, %d to compute.", len(keys) - len(missing), len(missing))
    if len(missing):
        chosen = firsts[missing]
        batches = _embed_views(
            backbone, prefix, Photos(table, cropper), rows[chosen], flipped[chosen], passes
        )
        done = written = 0
        for batch in batches:
            places = missing[done : done + len(batch)]
            features[places] = batch[: len(places)]
            done += len(places)
            chunk = missing[written:done]
            full = len(chunk) >= CHUNK_PHOTOS or len(chunk) * batch[0].nbytes >= CHUNK_BYTES
            if full or done == len(missing):
                store.write(keys[chunk], features[chunk])
                written = done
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
            jax.jit(step, out_shardings=passes.devices.everywhere), passes.devices.replicate(prefix)
        ),
        lambda at: (photos[rows[at]], flipped[at]),
        len(rows),
        "Caching features",
    )


def _prefix_key(lowered_code: str, prefix: Weights, cropper: Cropper) -> str:
    """The lowered code stands for the architecture, the frozen depth and the precision."""
    pixel_code = inspect.getsource(pixels), PIL.__version__
    return fingerprint(lowered_code, weights_digest(prefix), astuple(cropper), pixel_code)


def _view_keys(table: pl.DataFrame, flipped: np.ndarray) -> np.ndarray:
    views = table.select("digest", *BOX).with_columns(flipped=flipped).iter_rows()
    return np.array([hashlib.sha256(repr(view).encode()).hexdigest() for view in views], KEY)


def _in_first_order(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`np.unique` without the sorting, so that photos are read in the order of the table."""
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    return keys[firsts[order]], firsts[order], np.argsort(order)[inverse]


def _matrix(shape: tuple[int, ...]) -> np.ndarray:
    """A large one lives in a file with no name, which eviction cannot reach nor a kill leave."""
    if 4 * math.prod(shape) <= IN_MEMORY_BYTES:
        return np.empty(shape, np.float32)
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        return np.memmap(file, np.float32, "w+", shape=shape)
