"""Where in a photo the evidence for an answer lies, by covering parts of it (Zeiler 2014).

Gradients would be cheaper, but a transformer's point at the background, where it keeps its notes.
"""

from typing import Any

import jax
import numpy as np

from carjax.inference.embedder import Embedder
from carjax.inference.saved import SavedModel
from carjax.models.heads.tree import Tree
from carjax.models.network import unit_length

CELLS = 6  # Across the map. A cover is two cells wide.


class Saliency:
    def __init__(self, model: SavedModel) -> None:
        network, variables = model.network, model.variables._replace(backbone={})
        head = next(head for head in network.heads.values() if not head.attribute)

        @jax.jit
        def logits(variables: Any, features: jax.Array) -> jax.Array:
            outputs = network.outputs(head.name, variables, unit_length(features))
            return head.leaf_logits(outputs) if isinstance(head, Tree) else outputs

        self._embed = Embedder(network.backbone, model.variables.backbone, model.margin)
        self._logits = lambda views: np.asarray(logits(variables, self._embed(views)))

    def __call__(self, photo: bytes, box: Any) -> np.ndarray:
        """For each cell, how far covering it lowers the answer's logit, beyond the least fall."""
        pixels = self._embed.cropper.from_bytes(photo, box)
        spans = np.eye(CELLS - 1, CELLS, dtype=bool) | np.eye(CELLS - 1, CELLS, 1, dtype=bool)
        covers = (spans[:, None, :, None] & spans[:, None]).reshape(-1, CELLS, CELLS)
        cells = np.arange(len(pixels)) * CELLS // len(pixels)
        plain = pixels.mean((0, 1)).astype(np.uint8)
        logits = self._logits(
            [pixels, *np.where(covers[:, cells][..., cells, None], plain, pixels)]
        )
        scores = logits[:, logits[0].argmax()] - logits.mean(1)
        falls = np.tensordot(scores[0] - scores[1:], covers, 1) / covers.sum(0)
        return (falls - falls.min()).astype(np.float32)
