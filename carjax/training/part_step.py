"""The usual update and batches, for the part detectors."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from carjax.data.augmentation import flip_boxes, move_boxes
from carjax.devices import local_shard
from carjax.models.boxes import area
from carjax.parts.finder import PartFinder
from carjax.parts.losses import detector_losses
from carjax.parts.regions import as_grid, pool_regions
from carjax.training.loop import Feed
from carjax.training.state import State
from carjax.training.step import Batch, Losses, Update

DETECTORS = "detectors"  # Their name among the state's heads.
LEAST_SHOWN = 0.4  # A part that is cropped to less than this share counts as absent.


class BoxTargets(NamedTuple):
    truth: Any
    proposals: Any  # None where they are learned.
    flipped: Any = None


class PartFeed(Feed):
    """Boxes need to know that they are flipped, even where the cache has flipped the features."""

    def load(self, step: int) -> Batch:
        batch, flipped = super().load(step), local_shard(self.order.batch(step)[1])
        return batch._replace(targets=batch.targets._replace(flipped=flipped))


@dataclass(frozen=True, eq=False)
class PartUpdate(Update):
    finder: PartFinder

    def _augmented(self, inputs: jax.Array, targets: Any, key: jax.Array) -> tuple[jax.Array, Any]:
        truth, proposals, flipped = targets
        truth = flip_boxes(truth, self.finder.kinds, flipped)
        if proposals is not None:
            proposals = flip_boxes(proposals, [], flipped)
        if self.augmentation:
            inputs, motions = self.augmentation(key, inputs)
            truth, proposals = jax.tree.map(lambda b: move_boxes(b, motions), (truth, proposals))
        return inputs, BoxTargets(truth, proposals)

    def _photo_losses(
        self, state: State, parameters: Any, key: jax.Array, features: jax.Array, targets: Any
    ) -> Losses:
        def one_photo(grid: jax.Array, targets: BoxTargets, key: jax.Array) -> Losses:
            jitter_key, dropout_key, loss_key = jax.random.split(key, 3)
            detectors = self.finder.detectors.bind(
                {"params": parameters["heads"][DETECTORS]}, rngs={"dropout": dropout_key}
            )
            grid, truth, proposals = self._jittered(grid, targets, jitter_key)
            return detector_losses(detectors, grid, truth, proposals, loss_key)

        keys = jax.random.split(key, len(features))
        return jax.vmap(one_photo)(as_grid(features), targets, keys)

    def _jittered(self, grid: jax.Array, targets: BoxTargets, key: jax.Array) -> tuple:
        """A random window of the map: a shift and a zoom that need no new pass of the backbone."""
        shifts = self.config.parts.jitter * (jax.random.uniform(key, (4,)) - 0.5)
        window = np.array([0, 0, 1, 1]) + shifts
        origin, size = jnp.tile(window[:2], 2), jnp.tile(window[2:] - window[:2], 2)
        truth, proposals = jax.tree.map(lambda boxes: (boxes - origin) / size, targets[:2])
        shown = area(truth.clip(0, 1)) > LEAST_SHOWN * area(truth)
        truth = jnp.where(shown[:, None], truth.clip(0, 1), jnp.nan)
        return pool_regions(grid, window[None], len(grid))[0], truth, proposals
