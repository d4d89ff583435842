"""Joint Bayesian for any feature matrix, in the manner of a scikit-learn estimator."""

from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from carjax.errors import CarjaxError
from carjax.verification import joint_bayesian
from carjax.verification.joint_bayesian import JointBayesianModel
from carjax.verification.statistics import class_statistics, exactly, principal_axes

MAX_DIMENSIONS = 16_384


class JointBayesian:
    """Scores how much likelier two feature vectors are to come from one class than from two.

    Args:
      pca_size: dimensions to keep. By default all are, unless the rows are too few for that.
      rounds: the number of EM iterations.
      exact: False takes the 2012 paper's approximate update.
      smoothing: how much of the within-class covariance is added to the between-class one.
    """

    def __init__(
        self,
        pca_size: int | None = None,
        rounds: int = 10,
        exact: bool = True,
        smoothing: float = 0.0,
    ) -> None:
        if (pca_size is not None and pca_size < 1) or rounds < 0 or smoothing < 0:
            raise CarjaxError("pca_size must be positive, and rounds and smoothing not negative.")
        self.pca_size, self.rounds, self.exact, self.smoothing = pca_size, rounds, exact, smoothing
        self._verifier: JointBayesianModel | None = None

    def fit(self, features: ArrayLike, labels: ArrayLike) -> Self:
        """Fits the model to `features` [row, dimension] and a number or string for each row."""
        matrix, labels = _finite(features), np.asarray(labels)
        if matrix.ndim != 2 or labels.shape != matrix.shape[:1]:
            raise CarjaxError(f"Expected a label a row, not {labels.shape} for {matrix.shape}.")
        if matrix.shape[1] > MAX_DIMENSIONS:
            raise CarjaxError(f"The limit is {MAX_DIMENSIONS:,} dimensions. Reduce the features.")
        _, firsts, classes = np.unique(labels, return_index=True, return_inverse=True)
        if reason := why_unfittable(np.bincount(classes)):
            raise CarjaxError(f"Joint Bayesian cannot be fitted: {reason}.")
        if (matrix == matrix[firsts[classes]]).all():
            raise CarjaxError("Joint Bayesian cannot be fitted: no feature varies within a class.")
        # Center and scale at the input's precision, so that float32 keeps small differences.
        self.mean_ = matrix.mean(0, dtype=np.float64).astype(matrix.dtype)
        spans = np.ptp(matrix, axis=0)
        size = min(self.pca_size or matrix.shape[1], largest_size(len(matrix), len(firsts)))
        reduces = size < matrix.shape[1]
        self._scale = (spans > 0) / (spans.max() if reduces else np.where(spans > 0, spans, 1))
        verifier = _fit(
            self._scaled(matrix),
            classes,
            len(firsts),
            size if reduces else None,
            self.rounds,
            self.exact,
        )
        self._verifier = jax.block_until_ready(verifier.smoothed(self.smoothing))
        return self

    def score(self, first: ArrayLike, second: ArrayLike) -> np.ndarray:
        """Returns the log-likelihood ratio of each row of `first` with that row of `second`."""
        first, second = self._checked(first), self._checked(second)
        if first.ndim == second.ndim and first.shape != second.shape:
            raise CarjaxError(f"{first.shape} and {second.shape} do not pair up. See score_all.")
        return np.asarray(_score(self._fitted(), first, second))

    def score_all(self, first: ArrayLike, second: ArrayLike) -> np.ndarray:
        """Returns the log-likelihood ratios of all pairs, as [row of `first`, row of `second`]."""
        first, second = np.atleast_2d(self._checked(first), self._checked(second))
        return np.asarray(_score_all(self._fitted(), first, second))

    @property
    def within_(self) -> np.ndarray:
        """The covariance within a class, W."""
        return self._covariance(np.ones_like(self._fitted().ratios))

    @property
    def between_(self) -> np.ndarray:
        """The covariance between classes, B."""
        return self._covariance(np.asarray(self._fitted().ratios))

    def _covariance(self, diagonal: np.ndarray) -> np.ndarray:
        inverse = np.linalg.pinv(np.asarray(self._fitted().basis, np.float64), rcond=1e-7)
        inverse /= np.where(self._scale > 0, self._scale, np.inf)
        return (inverse.T * diagonal) @ inverse

    def _fitted(self) -> JointBayesianModel:
        if self._verifier is None:
            raise CarjaxError("Call fit first.")
        return self._verifier

    def _checked(self, features: ArrayLike) -> np.ndarray:
        matrix, expected = _finite(features), len(self._fitted().center)
        if matrix.shape[-1:] != (expected,):
            raise CarjaxError(f"Expected rows of {expected} features, not shape {matrix.shape}.")
        return self._scaled(matrix)

    def _scaled(self, matrix: np.ndarray) -> np.ndarray:
        centered = matrix - self.mean_
        centered *= self._scale
        return centered.astype(np.float32, copy=False)


def why_unfittable(counts: np.ndarray) -> str | None:
    """Returns why classes with these numbers of rows cannot be fitted, or None if they can."""
    if len(counts) < 2:
        return "it needs at least two classes"
    return "it needs a class with at least two examples" if counts.max() < 2 else None


def largest_size(rows: int, classes: int) -> int:
    """Returns the largest PCA size at which W can still be estimated from this many rows."""
    return max((rows - classes) // 2, 1)


def _finite(features: ArrayLike) -> np.ndarray:
    matrix = np.asarray(features)
    matrix = matrix.astype(np.result_type(matrix, np.float32), copy=False)
    if not np.isfinite(matrix).all():
        raise CarjaxError("The features hold NaN or infinity.")
    return matrix


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _fit(
    features: jax.Array, classes: jax.Array, count: int, size: int | None, rounds: int, exact: bool
) -> JointBayesianModel:
    with exactly():
        statistics = class_statistics(features, classes, count, jnp.ones(len(features), bool))
        axes = principal_axes(statistics, size) if size else jnp.eye(features.shape[1])
        return joint_bayesian.fit(statistics, axes, rounds, exact)


@jax.jit
def _score(verifier: JointBayesianModel, first: jax.Array, second: jax.Array) -> jax.Array:
    return verifier.score(verifier.project(first), verifier.project(second))


@jax.jit
def _score_all(verifier: JointBayesianModel, first: jax.Array, second: jax.Array) -> jax.Array:
    return verifier.score_all(verifier.project(first), verifier.project(second))
