"""What a loss is, and the ones that a config can list.

A loss is a function of `(outputs, batch, key)` that returns a value for each example, or several
such arrays by name. One that owns parameters or needs the run's data is a `Loss` class.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from carjax.data.splits import model_numbers
from carjax.experiment import Experiment
from carjax.models.heads import head_settings
from carjax.models.heads.head import Arrays, Parameters, partial_label_cross_entropy
from carjax.models.network import unit_length
from carjax.plugins import Registry


class Outputs(NamedTuple):
    """What the network computed for a batch, and the heads' weights for any penalty on them."""

    features: Any  # The backbone's output.
    embeddings: Any  # The same, at length one.
    heads: Arrays  # By head, its logits or standardized values.
    params: dict[str, Parameters]
    reference: dict[str, Parameters]  # What an L2-SP penalty draws `params` toward.
    train_size: int  # The number of training photos.


class Batch(NamedTuple):
    """Arrays with a row an example. A class that is not known is -1."""

    inputs: Any  # Pixels, or the output of the frozen stages.
    flipped: Any
    labels: dict[str, Any]  # By head, what its `encode` gives.
    classes: Any  # A number for each photo's finest class.
    models: Any  # A number for each photo's make and model.
    targets: dict[str, Any]  # By loss, the rows of what its `targets` gives.


@dataclass(eq=False)
class Loss(ABC):
    """A loss that owns parameters or needs the run's data. Its further fields are its settings."""

    experiment: Experiment

    def init(self, key: jax.Array) -> Parameters:
        """Returns its own parameters, which train at the heads' learning rate."""
        return {}

    def targets(self) -> Any:
        """Returns any arrays that it needs in each batch, with a row for each row of the table."""
        return None

    @abstractmethod
    def __call__(self, params: Parameters, outputs: Outputs, batch: Batch, key: jax.Array) -> Any:
        """Returns a value for each example, or a dict of such arrays."""


class HeadsLoss(Loss):
    """Each head's own loss, and its L2-SP penalty. Their settings are the config's `heads`."""

    def __call__(self, params: Parameters, outputs: Outputs, batch: Batch, key: jax.Array) -> Any:
        losses = {}
        for name, head in self.experiment.network.heads.items():
            settings = head_settings(self.experiment.config.heads, name)
            loss = head.loss(outputs.heads[name], batch.labels[name], settings.label_smoothing)
            squares = jax.tree.map(
                lambda start, now: 0 if start is None else jnp.sum((now - start) ** 2),
                outputs.reference[name],
                outputs.params[name],
                is_leaf=lambda start: start is None,
            )
            penalty = settings.penalty + settings.prior / outputs.train_size
            losses[name] = settings.weight * (loss + penalty * sum(jax.tree.leaves(squares)) / 2)
        return losses


@dataclass(eq=False)
class ArcFace(Loss):
    """The additive angular margin loss (Deng et al. 2019), over car models."""

    margin: float = 0.3  # In radians.
    scale: float = 30.0

    def init(self, key: jax.Array) -> Parameters:
        return {"centers": 0.01 * jax.random.normal(key, centers_shape(self.experiment))}

    def __call__(self, params: Parameters, outputs: Outputs, batch: Batch, key: jax.Array) -> Any:
        centers, margin = unit_length(params["centers"]), self.margin
        cosines = jnp.matmul(outputs.embeddings, centers.T, precision="highest")
        angles = jnp.arccos(cosines.clip(-1 + 1e-6, 1 - 1e-6))
        # Past half a turn the cosine would rise again, and reward a worse embedding.
        widened = jnp.where(
            angles + margin < jnp.pi, jnp.cos(angles + margin), cosines + jnp.cos(margin) - 1
        )
        own = batch.models[:, None] == jnp.arange(len(centers))
        return partial_label_cross_entropy(self.scale * jnp.where(own, widened, cosines), own, 0)


def centers_shape(experiment: Experiment) -> tuple[int, int]:
    """Returns the shape of a matrix with an embedding for each value of `Batch.models`."""
    trained = experiment.dataset.table[experiment.masks["refit"].rows]
    return max(int(model_numbers(trained).max()) + 1, 1), experiment.feature_count


LOSSES = Registry[Callable[..., Any]]("loss", {"heads": HeadsLoss, "arcface": ArcFace})


def register_loss(name: str, loss: Callable[..., Any]) -> None:
    """Adds a function of `(outputs, batch, key)`, or a `Loss` class, for `config.losses`."""
    LOSSES[name] = loss


@dataclass(eq=False)
class _FunctionLoss(Loss):
    function: Callable[..., Any]

    def __call__(self, params: Parameters, outputs: Outputs, batch: Batch, key: jax.Array) -> Any:
        return self.function(outputs, batch, key)


def build_losses(experiment: Experiment) -> dict[str, Loss]:
    """Returns the losses that the config lists, by name."""
    config = experiment.config
    defaults: dict[str, dict[str, Any]] = {name: {} for name in config.losses}
    if config.train.angular_margin:
        defaults["arcface"] = {"margin": config.train.angular_margin}
    built = {n: experiment.build(LOSSES[n], f"loss.{n}", **given) for n, given in defaults.items()}
    return {n: f if isinstance(f, Loss) else _FunctionLoss(experiment, f) for n, f in built.items()}
