"""All that training changes, and so all that a checkpoint holds."""

from typing import Any

import jax
from flax import struct

from carjax.models.backbone import Weights
from carjax.models.network import Variables
from carjax.models.scaler import Scaler


@struct.dataclass
class Learned:
    # Under "backbone" by tuned stage, under "heads" by name, and the margin loss's "centers".
    parameters: dict[str, Any]
    # By tuned stage, its Flax collections other than "params".
    statistics: Weights

    def tuned_weights(self) -> Weights:
        return {
            name: {"params": parameters, **self.statistics[name]}
            for name, parameters in self.parameters["backbone"].items()
        }


@struct.dataclass
class State:
    step: jax.Array
    learned: Learned
    average: Learned | None
    moments: Any
    scalers: dict[str, Scaler]
    anchors: dict[str, jax.Array]

    def variables(self, frozen: Weights) -> Variables:
        """What is evaluated and saved: the average, where one is kept."""
        learned = self.average or self.learned
        return Variables(
            frozen | learned.tuned_weights(), self.scalers, learned.parameters["heads"]
        )


def parameters_of(weights: Weights) -> Weights:
    return {name: stage.get("params", {}) for name, stage in weights.items()}


def statistics_of(weights: Weights) -> Weights:
    return {
        name: {key: value for key, value in stage.items() if key != "params"}
        for name, stage in weights.items()
    }
