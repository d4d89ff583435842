"""How well parts are found: PCP, false detections, and the recall of the proposals."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from carjax.config.defaults import CONSTRAINTS
from carjax.metrics import Metric
from carjax.models.boxes import iou
from carjax.parts.model import Candidates, PartModel
from carjax.parts.priors import Priors

CORRECT_IOU = 0.5
RECALLS = {"recall_50": 0.5, "recall_70": 0.7}
THRESHOLDS = np.linspace(0.05, 0.95, 19, dtype=np.float32)
UNVALIDATED_THRESHOLD = 0.5
MODES = ("parts/", "parts/given_box/")


class Counts(NamedTuple):
    """The outcomes for one photo. For many photos, each array has a leading photo axis."""

    visible: np.ndarray  # [kind]
    nearest_proposal: np.ndarray  # [kind]: the best proposal's IoU with the true box.
    reported: np.ndarray  # [mode, constraint, threshold, kind]
    correct: np.ndarray  # The same shape.


def count_outcomes(model: PartModel, priors: Priors, found: Candidates, truth: jax.Array) -> Counts:
    """Scores one photo under every mode, constraint and threshold."""

    def under(constraint: str, box: jax.Array) -> jax.Array:
        return jax.vmap(partial(model.locate, found, priors, constraint, box))(THRESHOLDS).boxes

    given = jnp.stack([jnp.full(4, jnp.nan), truth[0]])
    boxes = jnp.stack([jax.vmap(partial(under, name))(given) for name in CONSTRAINTS], 1)
    outcomes = ~jnp.isnan(boxes[..., 0]), iou(boxes, truth) >= CORRECT_IOU
    nearest = iou(truth[:, None], found.proposals).max(-1)
    return Counts(*jax.tree.leaves([~jnp.isnan(truth[:, 0]), nearest, outcomes]))


def best_thresholds(model: PartModel, counts: Counts) -> np.ndarray:
    """Returns, for each constraint, the threshold with the best F1 over the main parts."""
    main = model.main_parts
    reported, correct = (events[:, 0][..., main].sum((0, -1)) for events in counts[2:])
    return THRESHOLDS[(correct / (reported + counts.visible[:, main].sum()).clip(1)).argmax(-1)]


def part_metrics(model: PartModel, counts: Counts, thresholds: np.ndarray) -> dict[str, Metric]:
    """Returns each kind's rates, and their means over the main parts."""
    visible = counts.visible
    rates = {
        ("parts/proposals", name): (counts.nearest_proposal >= least, visible)
        for name, least in RECALLS.items()
    }
    for m, mode in enumerate(MODES):
        for c, constraint in enumerate(CONSTRAINTS):
            chosen = np.s_[:, m, c, abs(THRESHOLDS - thresholds[c]).argmin()]
            rates[mode + constraint, "pcp"] = counts.correct[chosen], visible
            rates[mode + constraint, "false_detections"] = counts.reported[chosen], ~visible
    metrics = {}
    for (group, name), (events, counted) in rates.items():
        by_kind, known = (events & counted).sum(0) / counted.sum(0).clip(1), counted.any(0)
        rate = partial(Metric, by_kind, higher_is_better=name != "false_detections")
        metrics[f"{group}/{name}"] = rate(known & model.main_parts)
        for n, kind in enumerate(model.kinds):
            metrics[f"{group}/{kind}/{name}"] = rate(known & (np.arange(len(model.kinds)) == n))
    return metrics
