"""The detectors' losses for one photo. `truth` has a box for each kind, or NaN if absent."""

import jax
import jax.numpy as jnp
import optax

from carjax.models.boxes import area, iou
from carjax.parts.detectors import Detections, Detectors, learned_proposals
from carjax.parts.regions import cell_boxes, center_and_size, moved, offsets, pool_regions

NEGATIVE_IOU, POSITIVE_IOU = 0.3, 0.7
HARD_NEGATIVES = 8
COPIES_OF_TRUTH, COPY_NOISE = 2, 0.12
SAMPLED_PROPOSALS = 192
CENTER_SPREAD = 1 / 6  # The deviation of the center target, as a fraction of a box's size.
BOX_WEIGHT = 2.0
MIN_VISIBLE = 0.4  # A part that is cropped to less than this fraction counts as absent.


def detector_losses(
    detectors: Detectors,
    features: jax.Array,
    truth: jax.Array,
    proposals: jax.Array | None,
    key: jax.Array,
) -> dict[str, jax.Array]:
    """Returns the losses by name. If `proposals` is None, a further loss trains learned ones."""
    visible, truth = ~jnp.isnan(truth[:, 0]), jnp.nan_to_num(truth)
    noise_key, sample_key = jax.random.split(key)
    grid, losses = detectors.grid(features, True), {}
    if proposals is None:
        cells = detectors.of_cells(grid)
        losses["proposals"] = (_proposal_loss(cells, truth, len(grid)) * visible).sum()
        proposals = jax.lax.stop_gradient(learned_proposals(cells))
    else:
        proposals = jax.random.choice(sample_key, proposals, (SAMPLED_PROPOSALS,))
    noise = COPY_NOISE * jax.random.normal(noise_key, (COPIES_OF_TRUTH, *truth.shape))
    regions = jnp.concatenate([proposals, moved(truth, noise).reshape(-1, 4)])
    detections = detectors.of_regions(grid, regions)
    ious = iou(truth[:, None], regions) * visible[:, None]
    near = ious > NEGATIVE_IOU
    losses["detection"] = detection_loss(detections.logits, ious).sum()
    losses["refinement"] = _box_loss(detections.boxes, truth, _normalized(near)).sum()
    return {name: loss / len(truth) for name, loss in losses.items()}


def jitter(grid: jax.Array, boxes: tuple, amount: float, key: jax.Array) -> tuple:
    """Crops a random window of a feature map, and moves `boxes` (truth, proposals) to match.

    This augments by shift and zoom with no new pass of the backbone.
    """
    window = jnp.array([0, 0, 1, 1]) + amount * (jax.random.uniform(key, (4,)) - 0.5)
    origin, size = jnp.tile(window[:2], 2), jnp.tile(window[2:] - window[:2], 2)
    truth, proposals = jax.tree.map(lambda each: (each - origin) / size, boxes)
    visible = area(truth.clip(0, 1)) > MIN_VISIBLE * area(truth)
    truth = jnp.where(visible[:, None], truth.clip(0, 1), jnp.nan)
    return pool_regions(grid, window[None], len(grid))[0], truth, proposals


def detection_loss(logits: jax.Array, ious: jax.Array) -> jax.Array:
    """Returns binary cross-entropy with hard-negative mining. Targets rise linearly with IoU."""
    targets = ((ious - NEGATIVE_IOU) / (POSITIVE_IOU - NEGATIVE_IOU)).clip(0, 1)
    losses, negative = optax.sigmoid_binary_cross_entropy(logits, targets), targets == 0
    hardest, _ = jax.lax.top_k(losses * negative, min(HARD_NEGATIVES, losses.shape[-1]))
    return (losses * _normalized(~negative)).sum(-1) + hardest.mean(-1)


def _proposal_loss(cells: Detections, truth: jax.Array, side: int) -> jax.Array:
    """Trains the cells near a box's center to score highest, and to regress the box."""
    center, size = center_and_size(truth[:, None])
    spread = jnp.maximum(CENTER_SPREAD * size, 0.5 / side)
    closeness = jax.nn.softmax(-(((cell_boxes(side, 0)[:, :2] - center) / spread) ** 2).sum(-1) / 2)
    divergence = optax.kl_divergence(jax.nn.log_softmax(cells.logits), closeness)
    return divergence + _box_loss(cells.boxes, truth, closeness)


def _box_loss(boxes: jax.Array, truth: jax.Array, weights: jax.Array) -> jax.Array:
    errors = 1 - iou(boxes, truth[:, None]) + abs(offsets(boxes, truth[:, None])).mean(-1)
    return BOX_WEIGHT * (errors * weights).sum(-1)


def _normalized(counted: jax.Array) -> jax.Array:
    return counted / counted.sum(-1, keepdims=True).clip(1)
