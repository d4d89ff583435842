"""What the detectors learn from one photo. `truth` has a box for each kind, or NaN if absent."""

import jax
import jax.numpy as jnp
import optax

from carjax.models.boxes import iou
from carjax.parts.detectors import Detectors, Guesses, learned_proposals
from carjax.parts.regions import cell_boxes, center_and_size, moved, offsets

NEGATIVE_UP_TO, POSITIVE_FROM = 0.3, 0.7
HARD_NEGATIVES = 8
COPIES_OF_TRUTH, COPY_NOISE = 2, 0.12
SAMPLED_PROPOSALS = 192
CENTER_SPREAD = 1 / 6  # Of a box's size.
BOX_WEIGHT = 2.0


def detector_losses(
    detectors: Detectors,
    features: jax.Array,
    truth: jax.Array,
    proposals: jax.Array | None,
    key: jax.Array,
) -> dict[str, jax.Array]:
    """`detectors` is bound to its parameters. Without `proposals`, it learns to make its own."""
    visible, truth = ~jnp.isnan(truth[:, 0]), jnp.nan_to_num(truth)
    noise_key, sample_key = jax.random.split(key)
    grid, losses = detectors.grid(features, True), {}
    if proposals is None:
        cells = detectors.of_cells(grid)
        losses["proposals"] = _proposal_loss(cells, truth, len(grid)) @ visible
        proposals = jax.lax.stop_gradient(learned_proposals(cells))
    else:
        proposals = jax.random.choice(sample_key, proposals, (SAMPLED_PROPOSALS,))
    noise = COPY_NOISE * jax.random.normal(noise_key, (COPIES_OF_TRUTH, *truth.shape))
    regions = jnp.concatenate([proposals, moved(truth, noise).reshape(-1, 4)])
    guesses = detectors.of_regions(grid, regions)
    overlaps = iou(truth[:, None], regions) * visible[:, None]
    near = overlaps > NEGATIVE_UP_TO
    losses["detection"] = detection_loss(guesses.logits, overlaps).sum()
    losses["refinement"] = _box_loss(guesses.boxes, truth, _shares(near)).sum()
    return {name: loss / len(truth) for name, loss in losses.items()}


def detection_loss(logits: jax.Array, overlaps: jax.Array) -> jax.Array:
    """Of all the negatives only the hardest count. A region in between gets a target in between."""
    targets = ((overlaps - NEGATIVE_UP_TO) / (POSITIVE_FROM - NEGATIVE_UP_TO)).clip(0, 1)
    losses, negative = optax.sigmoid_binary_cross_entropy(logits, targets), targets == 0
    hardest, _ = jax.lax.top_k(losses * negative, min(HARD_NEGATIVES, losses.shape[-1]))
    return (losses * _shares(~negative)).sum(-1) + hardest.mean(-1)


def _proposal_loss(cells: Guesses, truth: jax.Array, side: int) -> jax.Array:
    """The cells about a box's center should score highest, and should know its extent."""
    center, size = center_and_size(truth[:, None])
    spread = jnp.maximum(CENTER_SPREAD * size, 0.5 / side)
    closeness = jax.nn.softmax(-(((cell_boxes(side, 0)[:, :2] - center) / spread) ** 2).sum(-1) / 2)
    divergence = optax.kl_divergence(jax.nn.log_softmax(cells.logits), closeness)
    return divergence + _box_loss(cells.boxes, truth, closeness)


def _box_loss(boxes: jax.Array, truth: jax.Array, shares: jax.Array) -> jax.Array:
    errors = 1 - iou(boxes, truth[:, None]) + abs(offsets(boxes, truth[:, None])).mean(-1)
    return BOX_WEIGHT * (errors * shares).sum(-1)


def _shares(counted: jax.Array) -> jax.Array:
    return counted / counted.sum(-1, keepdims=True).clip(1)
