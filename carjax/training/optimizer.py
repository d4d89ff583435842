"""The optimizer, with a learning rate for each stage of the backbone."""

from typing import Any

import jax
import optax
from ml_collections import ConfigDict

from carjax.models.backbone import PROJECTION, Backbone

SGD_MOMENTUM = 0.9
# A faster projection fits the training classes, at the cost of new ones.
PROJECTION_RATE = 0.2


def schedule(settings: ConfigDict, steps: int) -> optax.Schedule:
    warmup, peak = int(settings.warmup * steps), settings.learning_rate
    after_warmup = {
        "cosine": optax.cosine_decay_schedule(peak, steps - warmup),
        "linear": optax.linear_schedule(peak, 0, steps - warmup),
        "constant": optax.constant_schedule(peak),
        "step": optax.piecewise_constant_schedule(peak, {max(steps // 2 - warmup, 1): 0.1}),
    }[settings.schedule]
    rising = optax.linear_schedule(peak / (warmup + 1), peak, max(warmup, 1))
    return optax.join_schedules([rising, after_warmup], [warmup])


def stage_rates(settings: ConfigDict, backbone: Backbone) -> dict[str, float]:
    """Returns each stage's learning rate, as a fraction of the heads'."""
    top = settings.backbone_rate
    top = backbone.architecture.tuning_rate if top is None else top
    names = [name for name in reversed(backbone.stages) if name != PROJECTION]
    rates = {name: top * settings.layer_decay**n for n, name in enumerate(names)}
    return rates | {PROJECTION: PROJECTION_RATE}


def make_optimizer(
    settings: ConfigDict, backbone: Backbone, steps: int
) -> optax.GradientTransformation:
    """Returns AdamW or SGD on the schedule, with clipping and weight decay for the backbone only.

    Clipping by one norm over all parameters would make each head depend on the others.
    """
    rates = stage_rates(settings, backbone)

    def by_stage(updates: dict[str, Any], _: Any) -> dict[str, Any]:
        return jax.tree.map_with_path(lambda path, update: rates[path[1].key] * update, updates)

    def kernels(params: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)

    direction = optax.trace(SGD_MOMENTUM) if settings.optimizer == "sgd" else optax.scale_by_adam()
    decay = optax.add_decayed_weights(settings.weight_decay, kernels)
    for_backbone = optax.chain(
        optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity(),
        # SGD's decay is part of the gradient, as in Caffe. AdamW's is apart from it.
        *((decay, direction) if settings.optimizer == "sgd" else (direction, decay)),
        optax.stateless(by_stage),
    )
    return optax.chain(
        optax.partition(
            {"backbone": for_backbone, "heads": direction},
            lambda params: {key: key if key == "backbone" else "heads" for key in params},
        ),
        optax.scale_by_learning_rate(schedule(settings, steps)),
    )
