"""The detectors of the object and of each part, on one photo's feature map.

Arrays have a row for each kind of region: the object, and then the parts.
"""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from carjax.models.families.transformer import Block
from carjax.models.layers import Conv
from carjax.models.network import unit_length
from carjax.models.precision import HIGHEST
from carjax.parts.regions import around, cell_boxes, center_and_size, moved, pool_regions

WIDTH, HIDDEN, BINS, OVERVIEW_BINS, POSE_BINS = 128, 256, 4, 10, 3
ANCHOR_SIZE = 0.2
PROPOSALS_PER_KIND = 8
CONTEXT = 1.5  # A region is pooled at this many times its size.
DROPOUT = 0.2
WHOLE_PHOTO = ((0.0, 0.0, 1.0, 1.0),)

Dense = partial(nn.Dense, precision=HIGHEST)


class Detections(NamedTuple):
    """The detectors' `logits` [kind, region] and refined `boxes` [kind, region, 4]."""

    logits: jax.Array
    boxes: jax.Array


class Detectors(nn.Module):
    kinds: int

    def setup(self) -> None:
        self.neck = Neck()
        self.cell_head = DetectionHead(self.kinds)
        self.region_layers = [Dense(HIDDEN), Dense(HIDDEN)]
        self.region_head = DetectionHead(self.kinds)

    def __call__(self, features: jax.Array) -> tuple[Detections, Detections]:
        """Runs every layer once, so that `init` creates all parameters."""
        grid = self.grid(features, False)
        return self.of_cells(grid), self.of_regions(grid, jnp.array(WHOLE_PHOTO))

    def grid(self, features: jax.Array, train: bool) -> jax.Array:
        return self.neck(features, train)

    def of_cells(self, grid: jax.Array) -> Detections:
        return self.cell_head(grid.reshape(-1, WIDTH), cell_boxes(len(grid), ANCHOR_SIZE))

    def of_regions(self, grid: jax.Array, regions: jax.Array) -> Detections:
        center, size = center_and_size(regions)
        pooled = pool_regions(grid, around(center, CONTEXT * size), BINS)
        x = jnp.concatenate([pooled.reshape(len(regions), -1), center, jnp.log(size)], -1)
        for layer in self.region_layers:
            x = nn.gelu(layer(x))
        return self.region_head(x, regions)


class Neck(nn.Module):
    """Reduces the map's channels, and adds each cell's position and the photo's context."""

    @nn.compact
    def __call__(self, features: jax.Array, train: bool) -> jax.Array:
        side = len(features)
        x = nn.LayerNorm(use_bias=False, use_scale=False)(features)
        x = Dense(WIDTH)(nn.Dropout(DROPOUT, broadcast_dims=(0, 1))(x, not train))
        x += Dense(WIDTH)(2 * cell_boxes(side, 0)[:, :2] - 1).reshape(x.shape)
        x = self._with_neighbors(x)
        # Telling a left light from a right one takes attention over the whole car.
        overview = pool_regions(x, jnp.array(WHOLE_PHOTO), OVERVIEW_BINS).reshape(1, -1, WIDTH)
        learned = Block(4, 2 * WIDTH, 1e-6, "float32")(overview, train) - overview
        x += jax.image.resize(learned.reshape(OVERVIEW_BINS, OVERVIEW_BINS, -1), x.shape, "linear")
        return nn.LayerNorm()(self._with_neighbors(x))

    def _with_neighbors(self, x: jax.Array) -> jax.Array:
        return x + Conv(WIDTH, 3, "float32")(nn.gelu(nn.LayerNorm()(x))[None])[0]


class DetectionHead(nn.Module):
    kinds: int

    @nn.compact
    def __call__(self, features: jax.Array, regions: jax.Array) -> Detections:
        outputs = Dense(5 * self.kinds, kernel_init=nn.initializers.zeros)(features)
        outputs = outputs.reshape(-1, self.kinds, 5).swapaxes(0, 1)
        return Detections(outputs[..., 0], moved(regions, outputs[..., 1:] / 4))


def best(detections: Detections, count: int) -> Detections:
    """Keeps the `count` highest-scoring regions for each kind."""
    logits, indices = jax.lax.top_k(detections.logits, min(count, detections.logits.shape[-1]))
    return Detections(
        logits, jnp.take_along_axis(detections.boxes, indices[..., None], -2).clip(0, 1)
    )


def learned_proposals(cells: Detections) -> jax.Array:
    """Returns the boxes of the few cells that are likeliest to be each kind's center."""
    return best(cells, PROPOSALS_PER_KIND).boxes.reshape(-1, 4)


def pose_of(grid: jax.Array, box: jax.Array) -> jax.Array:
    """Returns the object's coarsely pooled, unit-length features, for finding similar poses."""
    return unit_length(pool_regions(grid, box[None], POSE_BINS).ravel())
