"""What a loss is, and the heads' own.

A loss is a function of `(outputs, batch, key)` that returns a value for each example, or several
such arrays by name. One that owns parameters or needs the run's data is a `Loss` class.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from carjax.experiment import Experiment
from carjax.models.heads import head_settings
from carjax.models.heads.head import Arrays, Parameters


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
