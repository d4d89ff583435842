"""Occlusion saliency (Zeiler and Fergus 2014): which regions of a photo an answer depends on.

Gradient saliency would be cheaper, but in a transformer it highlights background tokens.
"""

from typing import Any

import numpy as np

from carjax.data.photo import Photo
from carjax.inference.embedder import Embedder
from carjax.models.heads.tree import Tree
from carjax.models.saved import SavedModel

CELLS = 6  # The map is this many cells wide. Each occlusion covers two by two of them.


class Saliency:
    def __init__(self, model: SavedModel) -> None:
        self._head = next(head for head in model.network.heads.values() if not head.attribute)
        self._embed, self._outputs = (
            Embedder.of(model),
            model.network.heads_pass(None, model.variables),
        )

    def _logits(self, views: np.ndarray) -> np.ndarray:
        outputs = self._outputs(self._embed(views))[self._head.name]
        return (
            np.asarray(self._head.leaf_logits(outputs)) if isinstance(self._head, Tree) else outputs
        )

    def __call__(self, photo: Photo, box: Any) -> np.ndarray:
        """Returns [cell, cell]: how far occlusion lowers the answer's logit, minus the minimum."""
        pixels = photo.crop(self._embed.cropper, box)
        spans = np.eye(CELLS - 1, CELLS, dtype=bool) | np.eye(CELLS - 1, CELLS, 1, dtype=bool)
        covers = (spans[:, None, :, None] & spans[:, None]).reshape(-1, CELLS, CELLS)
        cells = np.arange(len(pixels)) * CELLS // len(pixels)
        plain = pixels.mean((0, 1)).astype(np.uint8)
        logits = self._logits(
            np.stack([pixels, *np.where(covers[:, cells][..., cells, None], plain, pixels)])
        )
        scores = logits[:, logits[0].argmax()] - logits.mean(1)
        drops = np.tensordot(scores[0] - scores[1:], covers, 1) / covers.sum(0)
        return (drops - drops.min()).astype(np.float32)
