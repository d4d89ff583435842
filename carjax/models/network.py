"""A backbone with its heads."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl

from carjax.models.backbone import Backbone, Weights
from carjax.models.heads import Head
from carjax.models.heads.head import Arrays, Parameters
from carjax.models.scaler import Scaler


def unit_length(features: jax.Array | np.ndarray) -> jax.Array:
    """The embedding of a photo: its pooled features, at length one."""
    return jax.lax.rsqrt(jnp.sum(features**2, -1, keepdims=True) + 1e-12) * features


class Variables(NamedTuple):
    """`backbone` holds the stages still to run: none of them when the inputs are features."""

    backbone: Weights
    scalers: dict[str, Scaler]
    heads: dict[str, Parameters]


@dataclass(frozen=True, eq=False)
class Network:
    backbone: Backbone
    heads: dict[str, Head]

    def encode(self, table: pl.DataFrame) -> dict[str, Arrays]:
        return {name: head.encode(table) for name, head in self.heads.items()}

    def outputs(self, name: str, variables: Variables, embeddings: jax.Array) -> jax.Array:
        return self.heads[name].outputs(variables.heads[name], variables.scalers[name](embeddings))

    def predict(
        self, variables: Variables, inputs: jax.Array
    ) -> tuple[dict[str, Arrays], jax.Array]:
        """Each head's predictions, and the embeddings."""
        embeddings = unit_length(self.backbone.apply(variables.backbone, inputs))
        predictions = {
            name: head.predict(self.outputs(name, variables, embeddings))
            for name, head in self.heads.items()
        }
        return predictions, embeddings
