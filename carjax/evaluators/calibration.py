"""Temperature scaling, and the max-logit score below which a car is unfamiliar."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from carjax.models.heads import Head, Tree
from carjax.models.heads.head import Arrays

# The temperatures that are tried, in steps of 4%.
TEMPERATURES = 1 / np.geomspace(1 / 8, 32, 129)
MAX_PHOTOS = 5_000
# The fraction of held-out photos, all of known cars, that are called unfamiliar.
FALSE_ALARM_RATE = 0.03
LEAST_RELATIVE_SPREAD = 0.1  # A handful of photos may score alike by chance.


@dataclass(frozen=True)
class Calibration:
    temperatures: Mapping[str, float] = field(default_factory=dict)
    unfamiliar_below: float | None = None
    familiarity: Sequence[float] | None = None  # The score's mean and standard deviation.


def calibrate(
    heads: Mapping[str, Head], outputs: Arrays, labels: Mapping[str, Arrays]
) -> Calibration:
    """Fits on held-out photos. `outputs` and `labels` are by head, with a row a photo."""
    temperatures, unfamiliar_below, familiarity = {}, None, None
    for name, head in heads.items():
        rows = np.flatnonzero(np.any([label >= 0 for label in labels[name].values()], axis=0))
        if not head.has_logits or not len(rows):
            continue
        rows = rows[:: -(-len(rows) // MAX_PHOTOS)]
        known = {level: label[rows] for level, label in labels[name].items()}
        losses, scores = _losses_and_max_logits(head, outputs[name][rows], known)
        temperatures[name] = float(TEMPERATURES[np.argmin(losses)])
        if scores is not None:
            scores = np.asarray(scores) / temperatures[name]
            unfamiliar_below = float(np.quantile(scores, FALSE_ALARM_RATE))
            mean = float(scores.mean())
            familiarity = mean, max(float(scores.std()), LEAST_RELATIVE_SPREAD * mean, 1e-6)
    return Calibration(temperatures, unfamiliar_below, familiarity)


@partial(jax.jit, static_argnums=0)
def _losses_and_max_logits(
    head: Head, logits: jax.Array, labels: Arrays
) -> tuple[jax.Array, jax.Array | None]:
    """Returns the negative log-likelihood at each temperature, and a tree's max-logit scores."""
    # A few photos, all of them right, are no proof that the head is never wrong.
    smoothing = 0.5 / (len(logits) + 1)  # Jeffreys' prior on the error rate.
    losses = jax.lax.map(
        lambda temperature: head.loss(logits / temperature, labels, smoothing).sum(),
        jnp.array(TEMPERATURES),
    )
    return losses, head.predict(logits)["max_logit"] if isinstance(head, Tree) else None
