"""A saved model's backbone, as a function from crops to features."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import jax
import numpy as np

from carjax.data.images import Cropper
from carjax.models.backbone import Backbone, Weights
from carjax.models.forward import Batched, on_cpu
from carjax.models.saved import SavedModel

# A coarse batch has as many tokens as a usual one. Doubts are rare, and padding would double them.
CPU_CASCADE_SIZES = 4, 1


@dataclass(frozen=True, eq=False)
class Embedder:
    backbone: Backbone
    weights: Weights
    margin: float

    @classmethod
    def of(cls, model: SavedModel) -> Self:
        return cls(model.network.backbone, model.variables.backbone, model.margin)

    @cached_property
    def cropper(self) -> Cropper:
        return self.backbone.cropper(self.margin)

    @cached_property
    def key(self) -> str:
        return self.backbone.cache_key(self.weights, self.margin)

    @cached_property
    def forward(self) -> Batched:
        return self._pass(self.backbone)

    @cached_property
    def cascade(self) -> tuple[Batched, Batched]:
        """The coarse pass, and a full one for the few crops that it leaves in doubt."""
        sizes = CPU_CASCADE_SIZES if on_cpu() else (None, None)
        coarse = replace(self.backbone, coarse=True)
        return self._pass(coarse, sizes[0]), self._pass(self.backbone, sizes[1])

    def _pass(self, backbone: Backbone, batch_size: int | None = None) -> Batched:
        return Batched(backbone.apply, batch_size, network=backbone).bind(self._prepared)

    @cached_property
    def _prepared(self) -> Weights:
        return jax.device_put(self.backbone.for_inference(self.weights))

    def __call__(self, crops: np.ndarray) -> np.ndarray:
        """Returns [crop, feature], given uint8 [crop, size, size, 3]."""
        return self.forward(crops)
