"""ROC curves and their summaries, traceable by `jax.jit`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Roc(NamedTuple):
    """One point for each pair, from the highest score down, after a first that accepts none."""

    thresholds: jax.Array
    false_accepts: jax.Array
    true_accepts: jax.Array

    def auc(self) -> jax.Array:
        return jnp.trapezoid(self.true_accepts, self.false_accepts)

    def equal_error_rate(self) -> jax.Array:
        return jnp.interp(1.0, self.false_accepts + self.true_accepts, self.false_accepts)

    def best_threshold(self) -> jax.Array:
        """The threshold of the fewest errors, with both kinds of error counted alike."""
        return self.thresholds[jnp.argmax(self.true_accepts - self.false_accepts)]


def roc(scores: jax.Array, same: jax.Array) -> Roc:
    """A pair is accepted when its score is above the threshold."""
    negated, same = jax.lax.sort((-scores, same), num_keys=1)
    # Tied scores are accepted together, so each takes the place of the last of them.
    last = jnp.searchsorted(negated, negated, side="right") - 1
    following = jnp.minimum(last + 1, len(scores) - 1)
    thresholds = -(negated + negated[following]) / 2

    def rates(counted: jax.Array) -> jax.Array:
        return jnp.pad(jnp.cumsum(counted)[last] / counted.sum(), (1, 0))

    return Roc(jnp.append(-negated[0], thresholds), rates(~same), rates(same))


def accuracy(scores: jax.Array, same: jax.Array, threshold: jax.Array) -> jax.Array:
    return jnp.mean((scores > threshold) == same)
