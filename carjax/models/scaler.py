"""A fixed map in front of a head, so that one set of head settings suits any backbone."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

# Whitening adds this many times the mean variance to every direction.
SHRINKAGE = 3.0
SMALLEST_DEVIATION = 1e-4
SCALER_PHOTOS = 20_000  # Enough to fit one on.


class Scaler(NamedTuple):
    """Gives embeddings zero mean, and a variance of one on average over their dimensions."""

    center: Any
    scale: Any  # A number, or a matrix if it whitens.

    @classmethod
    def fitted(cls, embeddings: np.ndarray, classes: np.ndarray | None = None) -> Self:
        """Fits the mean and the scale. With `classes`, it also whitens within classes.

        That shrinks the directions of viewpoint and paint, which say little about the class.
        """
        center = embeddings.mean(0)
        centered = embeddings - center
        scale = np.float32(1) if classes is None else _whitening(centered, classes)
        deviation = max(np.sqrt(np.mean(np.dot(centered, scale) ** 2)), SMALLEST_DEVIATION)
        return cls(center, np.asarray(scale / deviation, np.float32))

    @classmethod
    def plain(cls, dimensions: int) -> Self:
        """Returns a fixed scale with no centering, for embeddings that tuning will move."""
        return cls(np.zeros(dimensions, np.float32), np.array(dimensions**0.5, np.float32))

    def equivalent_layer(self, kernel: np.ndarray) -> dict[str, Any]:
        """Returns the layer that, after this scaler, computes `embeddings @ kernel`."""
        undone = np.linalg.solve(self.scale, kernel) if self.scale.ndim else kernel / self.scale
        return {"kernel": undone, "bias": self.center @ kernel}

    def __call__(self, embeddings: jax.Array | np.ndarray) -> jax.Array:
        return jnp.dot(embeddings - self.center, self.scale, precision="highest")


def _whitening(centered: np.ndarray, classes: np.ndarray) -> np.ndarray:
    sums = np.zeros((classes.max() + 1, centered.shape[1]), np.float32)
    np.add.at(sums, classes, centered)
    residuals = centered - sums[classes] / np.bincount(classes)[classes, None].astype(np.float32)
    variances, axes = np.linalg.eigh(residuals.T @ residuals)
    relative = variances.clip(0) / max(variances.mean(), 1e-12)
    # The symmetric root does not depend on the signs or the order of the axes.
    return (axes / np.sqrt(1 + relative / SHRINKAGE)) @ axes.T
