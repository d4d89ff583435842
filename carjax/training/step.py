"""One update: augmentation, losses, gradients and the optimizer, as a single jitted function."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from carjax.data.augmentation import Augmentation, flip
from carjax.models.backbone import COMPILER_OPTIONS, Weights
from carjax.models.heads import head_settings
from carjax.models.heads.head import Arrays
from carjax.models.network import Network, Variables, unit_length
from carjax.training.margin import angular_margin_loss
from carjax.training.start import Start
from carjax.training.state import Learned, State, parameters_of, statistics_of

Losses = dict[str, jax.Array]


class Targets(NamedTuple):
    labels: dict[str, Arrays]
    models: Any  # A number for each photo's model, for the margin loss.


class Batch(NamedTuple):
    inputs: Any
    flipped: Any  # None for cached features, whose view the loader chose.
    targets: Any  # `Targets`, or the part detectors' boxes.


@dataclass(frozen=True, eq=False)
class Update:
    network: Network
    optimizer: optax.GradientTransformation
    config: ConfigDict
    augmentation: Augmentation
    photos: int

    def initial_state(self, tuned: Weights, start: Start, models: int) -> State:
        parameters: dict[str, Any] = {"backbone": parameters_of(tuned), "heads": start.heads}
        if self.config.train.angular_margin and start.scalers:
            shape = (models, len(next(iter(start.scalers.values())).center))
            parameters["centers"] = 0.01 * jax.random.normal(
                jax.random.key(self.config.seed), shape
            )
        learned = Learned(parameters, statistics_of(tuned))
        average = learned if self.config.train.average else None
        return State(
            jnp.array(0),
            learned,
            average,
            self.optimizer.init(parameters),
            start.scalers,
            start.anchors,
        )

    def jitted(self, **options: Any) -> Any:
        """The old state is donated, so that its memory holds the new one."""
        return jax.jit(self, donate_argnums=0, compiler_options=COMPILER_OPTIONS, **options)

    def __call__(self, state: State, frozen: Weights, batch: Batch) -> tuple[State, Losses]:
        """`frozen` holds the frozen stages, unless the batch is already their output."""
        step_key = jax.random.fold_in(jax.random.key(self.config.seed), state.step)
        augment_key, dropout_key = jax.random.split(step_key)
        inputs = batch.inputs if batch.flipped is None else flip(batch.inputs, batch.flipped)
        whole = self._augmented(inputs, batch.targets, augment_key)
        gradient_of = jax.grad(partial(self._loss, state, frozen), has_aux=True)

        def add_piece(sums: tuple[Weights, Any], piece: Any) -> tuple[tuple[Weights, Any], Losses]:
            (statistics, total), (number, rows) = sums, piece
            key = jax.random.fold_in(dropout_key, number)
            gradients, (statistics, losses) = gradient_of(
                state.learned.parameters, statistics, key, *rows
            )
            return (statistics, optax.tree.add(total, gradients)), losses

        sums = (state.learned.statistics, optax.tree.zeros_like(state.learned.parameters))
        if (pieces := self.config.train.accumulate) == 1:
            (statistics, gradients), losses = add_piece(sums, (0, whole))
        else:
            # A piece takes every n-th row, so that it has rows on every device.
            split = jax.tree.map(
                lambda x: x.reshape(-1, pieces, *x.shape[1:]).swapaxes(0, 1), whole
            )
            (statistics, gradients), losses = jax.lax.scan(
                add_piece, sums, (jnp.arange(pieces), split)
            )
        gradients = optax.tree.scale(1 / pieces, gradients)
        return self._advanced(state, gradients, statistics), jax.tree.map(jnp.mean, losses)

    def _augmented(self, inputs: jax.Array, targets: Any, key: jax.Array) -> tuple[jax.Array, Any]:
        (change, mix), own_share = jax.random.split(key), None
        if self.augmentation:
            inputs, _ = self.augmentation(change, inputs)
        if self.augmentation.mixup:
            inputs, own_share = self.augmentation.mix(mix, inputs)
        mixed_in = jax.tree.map(partial(jnp.roll, shift=1, axis=0), targets)
        return inputs, (targets, mixed_in, own_share)

    def _loss(
        self,
        state: State,
        frozen: Weights,
        parameters: dict[str, Any],
        statistics: Weights,
        key: jax.Array,
        inputs: jax.Array,
        targets: Any,
    ) -> tuple[jax.Array, tuple[Weights, Losses]]:
        backbone, tuned = self.network.backbone, Learned(parameters, statistics).tuned_weights()
        features, tuned = backbone.run(tuned, backbone.apply(frozen, inputs), key)
        losses = self._photo_losses(state, parameters, key, features, targets)
        losses = jax.tree.map(jnp.mean, losses)
        return jnp.stack(list(losses.values())).sum(), (statistics_of(tuned), losses)

    def _photo_losses(
        self, state: State, parameters: Any, key: jax.Array, features: jax.Array, targets: Any
    ) -> Losses:
        """`targets` are as `_augmented` leaves them."""
        own, mixed_in, own_share = targets
        variables = Variables({}, state.scalers, parameters["heads"])
        losses_for = partial(
            self._losses, variables, state.anchors, parameters.get("centers"), unit_length(features)
        )
        if own_share is None:
            return losses_for(own)
        return jax.tree.map(
            lambda ours, others: own_share * ours + (1 - own_share) * others,
            losses_for(own),
            losses_for(mixed_in),
        )

    def _losses(
        self,
        variables: Variables,
        anchors: dict[str, jax.Array],
        centers: jax.Array | None,
        embeddings: jax.Array,
        targets: Targets,
    ) -> Losses:
        losses, fixed = {}, jax.lax.stop_gradient(embeddings)
        for name, head in self.network.heads.items():
            settings = head_settings(self.config.heads, name)
            shared = fixed + settings.backbone_share * (embeddings - fixed)
            outputs = self.network.outputs(name, variables, shared)
            loss = head.loss(outputs, targets.labels[name], settings.label_smoothing)
            penalty = settings.penalty + settings.prior / self.photos
            size = jnp.sum((variables.heads[name]["kernel"] - anchors[name]) ** 2) / 2
            losses[name] = settings.weight * (loss + penalty * size)
        if centers is not None:
            margin = self.config.train.angular_margin
            losses["angular_margin"] = angular_margin_loss(
                embeddings, centers, targets.models, margin
            )
        return losses

    def _advanced(self, state: State, gradients: Any, statistics: Weights) -> State:
        parameters = state.learned.parameters
        updates, moments = self.optimizer.update(gradients, state.moments, parameters)
        learned, average = Learned(optax.apply_updates(parameters, updates), statistics), None
        if state.average is not None:
            # The window grows with the run, so a short run does not average in its start.
            rate = 1 / (1 + self.config.train.average * state.step)
            average = optax.incremental_update(learned, state.average, rate)
        return State(state.step + 1, learned, average, moments, state.scalers, state.anchors)
