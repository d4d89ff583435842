"""Joint inference: the object box and part boxes whose detectors and geometry agree best."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from carjax.parts.detectors import Detections
from carjax.parts.priors import Mixture, Priors
from carjax.parts.regions import offsets

PRIOR_EXPONENT = 0.1


class Configuration(NamedTuple):
    """The chosen `boxes` [kind, 4] and their `scores` [kind], with NaN for an absent part."""

    boxes: Any
    scores: Any


def log_constraint(
    constraint: str, candidates: Detections, priors: Priors, pose: jax.Array, slack: float
) -> jax.Array:
    """Returns the log geometric prior (the paper's Delta): [part, object box, part box]."""
    roots, parts = candidates.boxes[0][:, None], candidates.boxes[1:, None]
    sticks_out = ((parts - roots) * jnp.array([-1, -1, 1, 1])).max(-1) > slack
    table = jnp.where(sticks_out & (constraint != "null"), -jnp.inf, 0)
    if constraint in ("null", "box"):
        return table
    mixtures = priors.mixtures if constraint == "mixture" else priors.of_neighbors(pose)
    return table + PRIOR_EXPONENT * jax.vmap(Mixture.log_density)(mixtures, offsets(parts, roots))


def best_configuration(
    candidates: Detections, constraint: jax.Array, threshold: jax.Array
) -> Configuration:
    """Returns the boxes with the highest product of scores. An absent part scores `threshold`.

    Given the object's box the parts are independent, so the search is exact.
    """
    log_scores = jax.nn.log_sigmoid(candidates.logits)
    table = log_scores[1:, None] + constraint
    part_scores = table.max(-1)
    root = (log_scores[0] + jnp.maximum(part_scores, jnp.log(threshold)).sum(0)).argmax()
    chosen = jnp.arange(len(log_scores)), jnp.append(root, table.argmax(-1)[:, root])
    present = jnp.append(True, part_scores[:, root] > jnp.log(threshold))
    return Configuration(
        jnp.where(present[:, None], candidates.boxes[chosen], jnp.nan),
        jnp.where(present, jnp.exp(log_scores[chosen]), jnp.nan),
    )


def with_object(candidates: Detections, box: jax.Array) -> Detections:
    """Makes `box` the one candidate for the object, unless it is NaN."""
    boxes = candidates.boxes.at[0].set(jnp.where(jnp.isnan(box), candidates.boxes[0], box))
    return candidates._replace(boxes=boxes)
