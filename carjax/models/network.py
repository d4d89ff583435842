"""A backbone with its heads."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from carjax.models.backbone import Backbone, Weights
from carjax.models.forward import Batched
from carjax.models.heads import Head, Tree
from carjax.models.heads.head import Arrays, Parameters
from carjax.models.scaler import Scaler

HEADS_BATCH_SIZE = 32


def unit_length(features: Any) -> Any:
    """Scales each row to length one. An embedding is a photo's pooled features, so scaled."""
    if isinstance(features, np.ndarray):
        return features / np.sqrt((features**2).sum(-1, keepdims=True) + 1e-12)
    return jax.lax.rsqrt(jnp.sum(features**2, -1, keepdims=True) + 1e-12) * features


class Variables(NamedTuple):
    """All the arrays of a network. All but `backbone`, which is by stage, are by head."""

    backbone: Weights
    scalers: dict[str, Scaler]
    heads: dict[str, Parameters]
    temperatures: Mapping[str, Any] = {}  # A head that has none is not calibrated.


@dataclass(frozen=True, eq=False)
class Network:
    backbone: Backbone
    heads: dict[str, Head]

    @property
    def tree(self) -> Tree | None:
        """The head that names the car, if there is one."""
        trees = (head for head in self.heads.values() if isinstance(head, Tree))
        return next((tree for tree in trees if not tree.attribute), None)

    def outputs(self, name: str, variables: Variables, embeddings: jax.Array) -> jax.Array:
        """Returns one head's logits or standardized values, [photo, head.width]."""
        scaled = variables.scalers[name](embeddings)
        outputs = self.heads[name].outputs(variables.heads[name], scaled)
        return outputs / variables.temperatures[name] if name in variables.temperatures else outputs

    def heads_pass(self, method: str | None, variables: Variables) -> Batched:
        """Returns a function from features to each head's outputs, or to a method's results.

        `method` is `predict` or `distribution`.
        """
        if method not in self._passes:

            def run(variables: Variables, features: jax.Array) -> Arrays:
                embeddings, results = unit_length(features), {}
                for name, head in self.heads.items():
                    outputs = self.outputs(name, variables, embeddings)
                    results[name] = getattr(head, method)(outputs) if method else outputs
                return results

            self._passes[method] = Batched(run, HEADS_BATCH_SIZE, exact_size=True)
        return self._passes[method].bind(jax.device_get(variables._replace(backbone={})))

    @cached_property
    def _passes(self) -> dict[str | None, Batched]:
        return {}
