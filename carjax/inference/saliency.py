"""Where in a photo the evidence for a model's answer lies."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from carjax.inference.saved import SavedModel
from carjax.models.heads.tree import Tree
from carjax.models.network import Network, Variables, unit_length
from carjax.parts.regions import as_grid

# A transformer has gathered all into a few tokens by its end, so its map is read before that.
LATE_BLOCKS = 3


class Saliency:
    """Features times their gradient (Draelos and Carin 2020), for the first classifier."""

    def __init__(self, model: SavedModel) -> None:
        backbone = model.network.backbone
        if backbone.precision == "int8":  # It has no gradient.
            backbone = replace(backbone, precision="float32")
        self._cropper = backbone.cropper(model.margin)
        network = Network(backbone, model.network.heads)
        self._map = partial(jax.jit(partial(_saliency, network)), jax.device_put(model.variables))

    def __call__(self, photo: bytes, box: Any) -> np.ndarray:
        return np.asarray(self._map(self._cropper.from_bytes(photo, box)[None]))


def _saliency(network: Network, variables: Variables, pixels: jax.Array) -> jax.Array:
    backbone, maps = network.backbone, list(network.backbone.maps)
    head = next(head for head in network.heads.values() if not head.attribute)
    blocks = [name for name in maps if name.startswith("block_")]
    stage = maps[max(len(maps) - 1 - LATE_BLOCKS, 0)] if blocks else maps[-1]
    early, late = backbone.cut_after(stage, variables.backbone)

    def best_score(features: jax.Array) -> jax.Array:
        outputs = network.outputs(head.name, variables, unit_length(backbone.apply(late, features)))
        logits = head.leaf_logits(outputs) if isinstance(head, Tree) else outputs
        return logits.max() - logits.mean()

    features = backbone.apply(early, pixels)
    return jnp.maximum(as_grid(features * jax.grad(best_score)(features))[0].sum(-1), 0)
