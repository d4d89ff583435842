"""Joint Bayesian (Chen et al. 2012): x = mu + e, with mu ~ N(0, B) a class and e ~ N(0, W) a row.

The model is kept in the basis where W is the identity and B is diagonal. There the E step and
the score are both elementwise, and a singular B is only a zero on the diagonal.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from carjax.verification.statistics import ClassStatistics

# Added to W, as a share of each dimension's total variance.
RIDGE = 1e-5
# The origin counts as this many classes in the center of an isotropic model.
CENTER_PRIOR = 2
Rows = jax.Array | np.ndarray


class JointBayesianModel(NamedTuple):
    center: jax.Array
    basis: jax.Array
    ratios: jax.Array  # B's diagonal: variance between classes over variance within them.
    normalizes: jax.Array | bool = False

    def project(self, features: Rows) -> jax.Array:
        """Maps features to the model's basis, and length-normalizes them if it `normalizes`.

        Without that, a photo near the mean scores fairly high against every class. The length is
        measured along the directions in which classes differ.
        """
        rows = jnp.matmul(features - self.center, self.basis, precision="highest")
        squared_length = (rows**2 * self.ratios / (1 + self.ratios)).sum(-1, keepdims=True)
        scale = jnp.sqrt(self.ratios.sum() / squared_length)
        return rows * jnp.where(self.normalizes & (squared_length > 0), scale, 1)

    def smoothed(self, amount: jax.Array | float) -> Self:
        """Adds `amount` W to B: new classes also differ in ways that a few known ones do not."""
        return self._replace(ratios=self.ratios + amount * self.basis.any(axis=0))

    def mixed(self, other: Self, weight: float) -> Self:
        """Returns a model that scores with both, with `weight` on `other`, about its center.

        Each counts for less by having its W divided by its weight.
        """
        parts = ((self, 1 - weight), (other, weight))
        return self._replace(
            center=other.center,
            basis=jnp.hstack([model.basis * share**0.5 for model, share in parts]),
            ratios=jnp.hstack([model.ratios * share for model, share in parts]),
        )

    def score(self, first: Rows, second: Rows) -> jax.Array:
        """Returns the log-likelihood ratio of one class against two, for each projected pair."""
        shared = (first * second * self.shared_weights()).sum(-1)
        return shared + (self.own_terms(first) + self.own_terms(second))

    def score_all(self, first: Rows, second: Rows) -> jax.Array:
        """As `score`, for every row of `first` against every row of `second`."""
        shared = jnp.matmul(first * self.shared_weights(), second.T, precision="highest")
        return shared + (self.own_terms(first)[:, None] + self.own_terms(second))

    def shared_weights(self) -> jax.Array:
        return self.ratios / (1 + 2 * self.ratios)

    def own_terms(self, projected: Rows) -> jax.Array:
        weights = self.shared_weights() * self.ratios / (2 + 2 * self.ratios)
        constant = jnp.sum(jnp.log1p(self.ratios) - jnp.log1p(2 * self.ratios) / 2)
        return constant / 2 - (projected**2 * weights).sum(-1)


def fit(
    statistics: ClassStatistics, axes: jax.Array, rounds: int, exact: bool
) -> JointBayesianModel:
    """Fits by EM in the span of `axes`. The paper's inexact update drops the posterior variance."""
    reduced = statistics.along(axes)
    variances = jnp.diag(reduced.covariance())
    ridge = jnp.where(variances > 0, RIDGE * variances, 1)
    counts = statistics.counts[:, None]
    present = counts > 0
    rows, classes = counts.sum(), present.sum()

    def improve(_: int, model: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        basis, ratios = model
        local = reduced.along(basis)
        variance = present * ratios / (1 + counts * ratios)
        posterior = counts * variance * local.means
        gaps = local.means - posterior
        between = posterior.T @ posterior + exact * jnp.diag(variance.sum(0))
        within = local.scatter + gaps.T @ (counts * gaps)
        within += exact * jnp.diag((counts * variance).sum(0))
        turn, ratios = _diagonalize(between / classes, within / rows + (basis.T * ridge) @ basis)
        return basis @ turn, ratios

    between = reduced.means.T @ reduced.means / classes
    within = reduced.scatter / jnp.maximum(rows - classes, 1) + jnp.diag(ridge)
    basis, ratios = jax.lax.fori_loop(0, rounds, improve, _diagonalize(between, within))
    return JointBayesianModel(statistics.center, axes @ basis, ratios)


def isotropic(statistics: ClassStatistics) -> JointBayesianModel:
    """Returns the model with B = W = a multiple of the identity. Normalized, it ranks as cosine.

    The mean of a few classes is a poor center for new ones, so it is shrunk toward the origin.
    """
    width, classes = len(statistics.center), (statistics.counts > 0).sum()
    variance = jnp.trace(statistics.covariance()) / width / 2
    center = statistics.center * classes / (classes + CENTER_PRIOR)
    return JointBayesianModel(center, jnp.eye(width) / jnp.sqrt(variance), jnp.ones(width))


def _diagonalize(between: jax.Array, within: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns V and ratios with V'WV = I and V'BV = diag(ratios)."""
    whitening = solve_triangular(jnp.linalg.cholesky(within), jnp.eye(len(within)), lower=True)
    ratios, rotation = jnp.linalg.eigh(whitening @ between @ whitening.T)
    return whitening.T @ rotation, jnp.maximum(ratios, 0)
