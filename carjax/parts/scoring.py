"""How well parts are found: PCP, false detections, and the recall of the proposals."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from carjax.config.defaults import CONSTRAINTS
from carjax.models.boxes import iou
from carjax.parts.finder import Detection, PartFinder
from carjax.parts.priors import Priors

CORRECT_FROM = 0.5
RECALLS = {"recall_50": 0.5, "recall_70": 0.7}
THRESHOLDS = np.linspace(0.05, 0.95, 19, dtype=np.float32)
UNVALIDATED_THRESHOLD = 0.5
MODES = ("parts/", "parts/given_box/")


class Tally(NamedTuple):
    """One photo's outcomes, or with a first axis many photos'."""

    visible: np.ndarray  # [kind]
    nearest_proposal: np.ndarray  # [kind], as an overlap.
    reported: np.ndarray  # [mode, constraint, threshold, kind]
    correct: np.ndarray  # The same.


def tally(finder: PartFinder, priors: Priors, found: Detection, truth: jax.Array) -> Tally:
    def under(constraint: str, box: jax.Array) -> jax.Array:
        return jax.vmap(partial(finder.locate, found, priors, constraint, box))(THRESHOLDS).boxes

    given = jnp.stack([jnp.full(4, jnp.nan), truth[0]])
    boxes = jnp.stack([jax.vmap(partial(under, name))(given) for name in CONSTRAINTS], 1)
    outcomes = ~jnp.isnan(boxes[..., 0]), iou(boxes, truth) >= CORRECT_FROM
    nearest = iou(truth[:, None], found.proposals).max(-1)
    return Tally(*jax.tree.leaves([~jnp.isnan(truth[:, 0]), nearest, outcomes]))


def best_thresholds(finder: PartFinder, tallies: Tally) -> np.ndarray:
    """For each constraint, the one with the best F1 over the main parts, with no box given."""
    main = finder.main_parts
    reported, correct = (counts[:, 0][..., main].sum((0, -1)) for counts in tallies[2:])
    return THRESHOLDS[(correct / (reported + tallies.visible[:, main].sum()).clip(1)).argmax(-1)]


def part_metrics(finder: PartFinder, tallies: Tally, thresholds: np.ndarray) -> dict[str, float]:
    """Each kind's rates, and their means over the main parts."""
    visible = tallies.visible
    rates = {
        ("parts/proposals", name): (tallies.nearest_proposal >= least, visible)
        for name, least in RECALLS.items()
    }
    for m, mode in enumerate(MODES):
        for c, constraint in enumerate(CONSTRAINTS):
            chosen = np.s_[:, m, c, abs(THRESHOLDS - thresholds[c]).argmin()]
            rates[mode + constraint, "pcp"] = tallies.correct[chosen], visible
            rates[mode + constraint, "false_detections"] = tallies.reported[chosen], ~visible
    metrics = {}
    for (group, name), (events, counted) in rates.items():
        by_kind, known = (events & counted).sum(0) / counted.sum(0).clip(1), counted.any(0)
        if (averaged := known & finder.main_parts).any():
            metrics[f"{group}/{name}"] = float(by_kind[averaged].mean())
        for n in np.flatnonzero(known):
            metrics[f"{group}/{finder.kinds[n]}/{name}"] = float(by_kind[n])
    return metrics
