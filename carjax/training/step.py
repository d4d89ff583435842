"""The training state, and the jitted step: augmentation, losses, gradients and the optimizer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from carjax.data.augmentation import Augmentation
from carjax.errors import CarjaxError
from carjax.experiment import Experiment
from carjax.models.backbone import Weights
from carjax.models.heads import head_settings
from carjax.models.network import Variables, unit_length
from carjax.models.scaler import Scaler
from carjax.training import adapters
from carjax.training.head_init import HeadInit
from carjax.training.losses import Batch, Loss, Outputs
from carjax.training.optimizer import make_optimizer, schedule

Scalars = dict[str, jax.Array]


@struct.dataclass
class Trainable:
    params: dict[str, Any]  # `backbone` by tuned stage, `heads` and `losses` by name.
    batch_stats: Weights  # By tuned stage, its Flax collections other than "params".

    def backbone(self, initial: Variables | None) -> Weights:
        """Returns the tuned stages, with any adapters added to the `initial` kernels."""
        stages = self.params["backbone"]
        if initial is not None:
            stages = adapters.merged(_params(initial.backbone), stages)
        return {name: {"params": stages[name], **self.batch_stats[name]} for name in stages}


@struct.dataclass
class TrainState:
    """All that a checkpoint holds. Its arrays are saved under these fields' names."""

    step: jax.Array
    variables: Trainable
    ema: Trainable | None
    opt_state: Any
    scalers: dict[str, Scaler]
    reference: dict[str, Any]
    initial: Variables | None = None  # Kept only for adapters and for interpolation.
    interpolation: float = struct.field(pytree_node=False, default=0.0)

    def result(self) -> Variables:
        """Returns what is evaluated and saved: the tuned stages and the heads, or their EMA."""
        chosen = self.ema or self.variables
        tuned = Variables(chosen.backbone(self.initial), {}, chosen.params["heads"])
        if self.interpolation:
            tuned = jax.tree.map(
                lambda w, w0: w + self.interpolation * (w0 - w), tuned, self.initial
            )
        return tuned._replace(scalers=self.scalers)


@dataclass(frozen=True, eq=False)
class TrainStep:
    """One optimizer update, for a phase of `steps` steps on `train_size` photos.

    `move_labels(batch, affine_maps)` makes labels such as boxes follow a flip and an augmentation.
    """

    experiment: Experiment
    losses: dict[str, Loss]
    augmentation: Augmentation
    steps: int
    train_size: int
    move_labels: Callable[[Batch, jax.Array | None], Batch] = lambda batch, _: batch

    @cached_property
    def optimizer(self) -> optax.GradientTransformation:
        experiment = self.experiment
        return make_optimizer(experiment.config.train, experiment.network.backbone, self.steps)

    def init(self, tuned: Weights, heads: HeadInit) -> TrainState:
        config = self.experiment.config
        key, rank = jax.random.key(config.seed), config.train.adapter_rank
        tuned = {name: {"params": {}} | stage for name, stage in tuned.items()}
        params = {
            "backbone": adapters.with_adapters(_params(tuned), rank, key)
            if rank
            else _params(tuned),
            "heads": heads.params,
            "losses": {name: loss.init(key) for name, loss in self.losses.items()},
        }
        variables = Trainable(params, _batch_stats(tuned))
        ema = variables if config.train.average else None
        opt_state = self.optimizer.init(params)
        state = TrainState(jnp.array(0), variables, ema, opt_state, heads.scalers, heads.reference)
        if not (tuned and (rank or config.train.interpolation)):
            return state
        initial = Variables(tuned, {}, heads.params)
        return replace(state, initial=initial, interpolation=config.train.interpolation)

    def __call__(self, state: TrainState, frozen: Weights, batch: Batch) -> tuple[Any, Scalars]:
        """Returns the next state, and the scalars to log.

        `frozen` holds the frozen stages that the batch's inputs have yet to pass through.
        """
        config, params = self.experiment.config, state.variables.params
        step_key = jax.random.fold_in(jax.random.key(config.seed), state.step)
        augment_key, dropout_key = jax.random.split(step_key)
        augmented = self._augment(batch, augment_key)
        gradient_of = jax.grad(partial(self._loss, state, frozen), has_aux=True)

        def add_microbatch(carry: tuple[Weights, Any], numbered: Any) -> tuple[Any, Scalars]:
            (batch_stats, total), (number, microbatch) = carry, numbered
            key = jax.random.fold_in(dropout_key, number)
            grads, (batch_stats, losses) = gradient_of(params, batch_stats, key, *microbatch)
            return (batch_stats, optax.tree.add(total, grads)), losses

        carry = state.variables.batch_stats, optax.tree.zeros_like(params)
        if (count := config.train.accumulate) == 1:
            (batch_stats, grads), losses = add_microbatch(carry, (0, augmented))
        else:
            # A microbatch takes every n-th row, so that it has rows on every device.
            split = jax.tree.map(
                lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), augmented
            )
            (batch_stats, grads), losses = jax.lax.scan(
                add_microbatch, carry, (jnp.arange(count), split)
            )
        grads = optax.tree.scale(1 / count, grads)
        losses = {f"loss/{name}": loss.mean() for name, loss in losses.items()}
        scalars = {
            "loss": jnp.stack(list(losses.values())).sum(),
            "grad_norm": optax.tree.norm(grads),
            "learning_rate": schedule(config.train, self.steps)(state.step),
        }
        return self._apply_gradients(state, grads, batch_stats), scalars | losses

    def outputs(self, state: TrainState, params: dict[str, Any], features: jax.Array) -> Outputs:
        """Runs the heads. Only `backbone_share` of a head's gradient flows back to the features."""
        network, embeddings, heads = self.experiment.network, unit_length(features), {}
        variables, fixed = Variables({}, state.scalers, params), jax.lax.stop_gradient(embeddings)
        for name in network.heads:
            fraction = head_settings(self.experiment.config.heads, name).backbone_share
            heads[name] = network.outputs(name, variables, fixed + fraction * (embeddings - fixed))
        return Outputs(features, embeddings, heads, params, state.reference, self.train_size)

    def _augment(self, batch: Batch, key: jax.Array) -> tuple[Batch, Batch | None, Any]:
        """Returns the batch and, under mixup, the blended-in labels and each photo's own weight."""
        (change_key, mix_key), inputs, affine_maps = jax.random.split(key), batch.inputs, None
        if self.augmentation:
            inputs, affine_maps = self.augmentation(change_key, inputs)
        batch = self.move_labels(batch._replace(inputs=None), affine_maps)
        if not self.augmentation.mixup:
            return batch._replace(inputs=inputs), None, None
        inputs, own_weight = self.augmentation.mix(mix_key, inputs)
        others = jax.tree.map(partial(jnp.roll, shift=1, axis=0), batch)
        return batch._replace(inputs=inputs), others, own_weight

    def _loss(
        self,
        state: TrainState,
        frozen: Weights,
        params: dict[str, Any],
        batch_stats: Weights,
        key: jax.Array,
        batch: Batch,
        others: Batch | None,
        own_weight: Any,
    ) -> tuple[jax.Array, tuple[Weights, Scalars]]:
        backbone = self.experiment.network.backbone
        tuned = Trainable(params, batch_stats).backbone(state.initial)
        features, tuned = backbone.run(tuned, backbone.apply(frozen, batch.inputs), key)
        outputs = self.outputs(state, params["heads"], features)
        losses = self._losses(params["losses"], outputs, batch, key)
        if others is not None:
            losses = jax.tree.map(
                lambda own, other: own_weight * own + (1 - own_weight) * other,
                losses,
                self._losses(params["losses"], outputs, others._replace(inputs=batch.inputs), key),
            )
        losses = jax.tree.map(jnp.mean, losses)
        return jnp.stack(list(losses.values())).sum(), (_batch_stats(tuned), losses)

    def _losses(self, params: Any, outputs: Outputs, batch: Batch, key: jax.Array) -> Scalars:
        """Returns every term's weighted value for each example."""
        terms: Scalars = {}
        for name, loss in self.losses.items():
            weight = self.experiment.config.loss.get(name, {}).get("weight", 1.0)
            values = loss(params[name], outputs, batch, key)
            for term, value in (values if isinstance(values, dict) else {name: values}).items():
                if jnp.shape(value) not in ((), batch.flipped.shape):
                    raise CarjaxError(
                        f"The loss {name} should give a value for each example, but its shape is"
                        f" {jnp.shape(value)}."
                    )
                terms[f"{name}/{term}" if term in terms else term] = weight * value
        return terms

    def _apply_gradients(self, state: TrainState, grads: Any, batch_stats: Weights) -> TrainState:
        params = state.variables.params
        updates, opt_state = self.optimizer.update(grads, state.opt_state, params)
        variables, ema = Trainable(optax.apply_updates(params, updates), batch_stats), None
        if state.ema is not None:
            # The window grows with the run, so a short run does not average in its start.
            rate = 1 / (1 + self.experiment.config.train.average * state.step)
            ema = optax.incremental_update(variables, state.ema, rate)
        return replace(
            state, step=state.step + 1, variables=variables, ema=ema, opt_state=opt_state
        )


def _params(weights: Weights) -> Weights:
    return {name: stage["params"] for name, stage in weights.items()}


def _batch_stats(weights: Weights) -> Weights:
    return {
        name: {key: value for key, value in stage.items() if key != "params"}
        for name, stage in weights.items()
    }
