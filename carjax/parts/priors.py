"""Where a part usually lies in its object: densities over its `offsets` from the object's box."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from carjax.parts.regions import offsets

COMPONENTS, NEIGHBORS, EM_ROUNDS = 4, 20, 50
# Added to every variance, so that a part seen once still has a density.
MIN_VARIANCE = 1e-3


class Mixture(NamedTuple):
    """Gaussians in four dimensions. `whiteners` are their covariances' inverse Cholesky factors."""

    log_weights: jax.Array
    means: jax.Array
    whiteners: jax.Array

    @classmethod
    def from_responsibilities(cls, points: jax.Array, responsibilities: jax.Array) -> Self:
        """The M step: fits `points` [point, 4], weighted by responsibilities [component, point]."""
        sizes = responsibilities.sum(-1) + 1e-9
        means = (responsibilities[..., None] * points).sum(1) / sizes[:, None]
        centered = points - means[:, None]
        scatter = jnp.einsum(
            "kn,kni,knj->kij", responsibilities, centered, centered, precision="highest"
        )
        covariances = scatter / sizes[:, None, None] + MIN_VARIANCE * jnp.eye(4)
        whiteners = jnp.linalg.inv(jnp.linalg.cholesky(covariances))
        return cls(jnp.log(sizes / sizes.sum()), means, whiteners)

    @classmethod
    def fitted(cls, points: jax.Array, counted: jax.Array) -> Self:
        """Fits by EM. Each component starts with a quarter of the points, from left to right."""
        ranks = jnp.where(counted, points[:, 0], jnp.inf).argsort().argsort()
        quarters = jax.nn.one_hot(COMPONENTS * ranks // counted.sum().clip(1), COMPONENTS)

        def improved(_: int, mixture: Self) -> Self:
            responsibilities = jax.nn.softmax(mixture.by_component(points))
            return cls.from_responsibilities(points, responsibilities.T * counted)

        return jax.lax.fori_loop(
            0, EM_ROUNDS, improved, cls.from_responsibilities(points, quarters.T)
        )

    def by_component(self, points: jax.Array) -> jax.Array:
        centered = points[..., None, :] - self.means
        white = (self.whiteners * centered[..., None, :]).sum(-1)
        log_scales = jnp.log(jnp.diagonal(self.whiteners, axis1=-2, axis2=-1)).sum(-1)
        return self.log_weights + log_scales - (white**2).sum(-1) / 2 - 2 * jnp.log(2 * jnp.pi)

    def log_density(self, points: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(self.by_component(points), -1)


class Priors(NamedTuple):
    """The geometric priors on parts.

    Attributes:
      mixtures: a mixture for each part.
      layouts: [part, training photo, 4], the part's offsets from its object, or NaN if absent.
      poses: [training photo, feature], by which the nearest neighbors are found.
    """

    mixtures: Mixture
    layouts: jax.Array
    poses: jax.Array

    @classmethod
    def fitted(cls, truth: jax.Array, poses: jax.Array) -> Self:
        layouts = offsets(truth[:, 1:], truth[:, :1]).swapaxes(0, 1)
        mixtures = jax.vmap(Mixture.fitted)(jnp.nan_to_num(layouts), ~jnp.isnan(layouts[..., 0]))
        return cls(mixtures, layouts, poses)

    def of_neighbors(self, pose: jax.Array) -> Mixture:
        """Fits a Gaussian for each part, on the photos nearest in pose among those that show it."""
        cosines = jnp.matmul(self.poses, pose, precision="highest")
        cosines = jnp.where(jnp.isnan(self.layouts[..., 0]), -jnp.inf, cosines)
        cosines, nearest = jax.lax.top_k(cosines, min(NEIGHBORS, len(self.poses)))
        points = jnp.nan_to_num(jnp.take_along_axis(self.layouts, nearest[..., None], 1))
        return jax.vmap(Mixture.from_responsibilities)(
            points, jnp.isfinite(cosines)[:, None].astype(float)
        )
