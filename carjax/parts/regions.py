"""Regions of a feature map: their features, and their positions relative to each other.

Boxes are in normalized coordinates, so that nothing here depends on the photo's size.
"""

import math

import jax
import jax.numpy as jnp

SHORTEST_SIDE = 0.005
MAX_LOG_GROWTH = 4.0


def as_grid(features: jax.Array) -> jax.Array:
    """Reshapes a transformer's tokens to [photo, y, x, channel], without any class token."""
    if features.ndim == 4:
        return features
    side = math.isqrt(features.shape[1])
    return features[:, -side * side :].reshape(len(features), side, side, -1)


def pool_regions(grid: jax.Array, boxes: jax.Array, bins: int) -> jax.Array:
    """RoI pooling: returns each bin's mean, [box, bins, bins, channel]. Small bins interpolate."""
    down = _bin_weights(boxes[:, 1], boxes[:, 3], bins, grid.shape[0])
    across = _bin_weights(boxes[:, 0], boxes[:, 2], bins, grid.shape[1])
    rows = jnp.einsum("ryh,hwc->rywc", down, grid, precision="highest")
    return jnp.einsum("rxw,rywc->ryxc", across, rows, precision="highest")


def _bin_weights(start: jax.Array, end: jax.Array, bins: int, cells: int) -> jax.Array:
    width = ((end - start) * cells / bins)[:, None, None]
    centers = start[:, None, None] * cells + (jnp.arange(bins)[:, None] + 0.5) * width
    centers, reach = centers.clip(0, cells), jnp.maximum(width, 1) / 2
    edges = jnp.arange(cells)
    covered = jnp.minimum(centers + reach, edges + 1) - jnp.maximum(centers - reach, edges)
    return covered.clip(0) / covered.clip(0).sum(-1, keepdims=True)


def center_and_size(boxes: jax.Array) -> tuple[jax.Array, jax.Array]:
    start, end = boxes[..., :2], boxes[..., 2:]
    return (start + end) / 2, (end - start).clip(SHORTEST_SIDE)


def around(center: jax.Array, size: jax.Array) -> jax.Array:
    return jnp.concatenate([center - size / 2, center + size / 2], -1)


def offsets(boxes: jax.Array, anchors: jax.Array) -> jax.Array:
    """Returns each box's center and log size, in units of its anchor's size."""
    (center, size), (origin, unit) = center_and_size(boxes), center_and_size(anchors)
    return jnp.concatenate([(center - origin) / unit, jnp.log(size / unit)], -1)


def moved(anchors: jax.Array, by: jax.Array) -> jax.Array:
    """Applies offsets to anchor boxes. This is the inverse of `offsets`."""
    origin, unit = center_and_size(anchors)
    growth = jnp.exp(by[..., 2:].clip(-MAX_LOG_GROWTH, MAX_LOG_GROWTH))
    return around(origin + unit * by[..., :2], unit * growth)


def cell_boxes(side: int, size: float) -> jax.Array:
    """Returns a square around each cell of a map, row by row."""
    along = (jnp.arange(side) + 0.5) / side
    return around(jnp.stack(jnp.meshgrid(along, along), -1).reshape(-1, 2), jnp.array(size))
