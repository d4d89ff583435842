"""Metric-learning losses, which shape the embeddings so that photos of one class lie together."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from carjax.data.splits import model_numbers
from carjax.experiment import Experiment
from carjax.models.heads.head import Parameters, partial_label_cross_entropy
from carjax.models.network import unit_length
from carjax.training.losses.loss import Batch, Loss, Outputs


@dataclass(eq=False)
class ArcFace(Loss):
    """The additive angular margin loss (Deng et al. 2019), over car models."""

    margin: float = 0.3  # In radians.
    scale: float = 30.0

    def init(self, key: jax.Array) -> Parameters:
        return {"centers": 0.01 * jax.random.normal(key, centers_shape(self.experiment))}

    def __call__(self, params: Parameters, outputs: Outputs, batch: Batch, key: jax.Array) -> Any:
        centers, margin = unit_length(params["centers"]), self.margin
        cosines = jnp.matmul(outputs.embeddings, centers.T, precision="highest")
        angles = jnp.arccos(cosines.clip(-1 + 1e-6, 1 - 1e-6))
        # Past half a turn the cosine would rise again, and reward a worse embedding.
        widened = jnp.where(
            angles + margin < jnp.pi, jnp.cos(angles + margin), cosines + jnp.cos(margin) - 1
        )
        own = batch.models[:, None] == jnp.arange(len(centers))
        return partial_label_cross_entropy(self.scale * jnp.where(own, widened, cosines), own, 0)


def centers_shape(experiment: Experiment) -> tuple[int, int]:
    """Returns the shape of a matrix with an embedding for each value of `Batch.models`."""
    trained = experiment.dataset.table[experiment.masks["refit"].rows]
    return max(int(model_numbers(trained).max()) + 1, 1), experiment.feature_count
