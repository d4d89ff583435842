"""The sufficient statistics of a labelled feature matrix, for PCA and Joint Bayesian."""

from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

# GPUs multiply float32 at reduced precision unless asked not to.
exactly = partial(jax.default_matmul_precision, "highest")
# A principal axis with less than this share of the largest variance holds only rounding.
NOISE_SHARE = 1e-6


class ClassStatistics(NamedTuple):
    center: jax.Array
    counts: jax.Array
    means: jax.Array  # Of each class, less the center.
    scatter: jax.Array  # Around the class means.

    def covariance(self) -> jax.Array:
        return (self.scatter + (self.means.T * self.counts) @ self.means) / self.counts.sum()

    def along(self, axes: jax.Array) -> Self:
        return self._replace(means=self.means @ axes, scatter=axes.T @ self.scatter @ axes)


def class_statistics(
    features: jax.Array, classes: jax.Array, class_count: int, included: jax.Array
) -> ClassStatistics:
    """Counts only the rows that are `included`, so that folds all have one shape."""
    weights = included.astype(features.dtype)
    counts = jax.ops.segment_sum(weights, classes, class_count)
    center = weights @ features / counts.sum()
    centered = (features - center) * weights[:, None]
    means = jax.ops.segment_sum(centered, classes, class_count) / jnp.maximum(counts, 1)[:, None]
    residuals = centered - means[classes] * weights[:, None]
    return ClassStatistics(center, counts, means, residuals.T @ residuals)


def principal_axes(statistics: ClassStatistics, size: int) -> jax.Array:
    """Returns the `size` axes of most variance, as columns. An axis with none is all zeros."""
    variances, axes = jnp.linalg.eigh(statistics.covariance())
    axes *= variances > NOISE_SHARE * variances[-1]
    return axes[:, ::-1][:, :size]
