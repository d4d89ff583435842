"""Metric-learning losses, which shape the embeddings so that photos of one class lie together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl

from carjax.data.masks import REFIT
from carjax.data.splits import leaf_numbers, model_numbers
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
        return {"centers": _random_centers(key, self.experiment, model_numbers)}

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


@dataclass(eq=False)
class SupCon(Loss):
    """The supervised contrastive loss (Khosla et al. 2020), among the photos of a batch."""

    temperature: float = 0.1
    by_model: bool = False  # Photos of one model match, whatever their year.

    def __call__(self, params: Parameters, outputs: Outputs, batch: Batch, key: jax.Array) -> Any:
        labels, embeddings = batch.models if self.by_model else batch.classes, outputs.embeddings
        others = (labels >= 0) & ~jnp.eye(len(labels), dtype=bool)
        positives = others & (labels[:, None] == labels)
        logits = jnp.inner(embeddings, embeddings, precision="highest") / self.temperature
        counts = positives.sum(1)
        # A photo with no positive has no loss. Its row stays unmasked, to keep the gradient finite.
        normalizers = jax.nn.logsumexp(logits, 1, where=others | (counts == 0)[:, None])
        return ((normalizers[:, None] - logits) * positives).sum(1) / counts.clip(1)


@dataclass(eq=False)
class ProxyAnchor(Loss):
    """The Proxy-Anchor loss (Kim et al. 2020). It has one value for the whole batch."""

    margin: float = 0.1
    scale: float = 32.0
    by_model: bool = False  # There is a proxy for each model, and not for each of its years.

    def init(self, key: jax.Array) -> Parameters:
        numbering = model_numbers if self.by_model else leaf_numbers
        return {"proxies": _random_centers(key, self.experiment, numbering)}

    def __call__(self, params: Parameters, outputs: Outputs, batch: Batch, key: jax.Array) -> Any:
        labels = batch.models if self.by_model else batch.classes
        proxies = unit_length(params["proxies"])
        cosines = jnp.inner(proxies, outputs.embeddings, precision="highest")
        own = jnp.arange(len(proxies))[:, None] == labels
        pull = _log_one_plus_sum_exp(self.scale * (self.margin - cosines), own)
        push = _log_one_plus_sum_exp(self.scale * (self.margin + cosines), ~own & (labels >= 0))
        return pull.sum() / own.any(1).sum().clip(1) + push.mean()


def _log_one_plus_sum_exp(logits: jax.Array, counted: jax.Array) -> jax.Array:
    """Returns log(1 + the sum of exp over each row's `counted` logits), without overflow."""
    padded = jnp.pad(jnp.where(counted, logits, -jnp.inf), [(0, 0), (1, 0)])
    return jax.nn.logsumexp(padded, 1)


def _random_centers(
    key: jax.Array, experiment: Experiment, numbering: Callable[[pl.DataFrame], np.ndarray]
) -> jax.Array:
    """Returns a small random vector for each number that `numbering` gives a training photo."""
    trained = experiment.dataset.table[experiment.masks[REFIT].rows]
    count = max(int(numbering(trained).max()) + 1, 1)
    return 0.01 * jax.random.normal(key, (count, experiment.feature_count))
