"""A saved model's backbone, as a function from crops to features."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from carjax.data.images import Cropper
from carjax.models.backbone import Backbone, Weights
from carjax.models.forward import Batched
from carjax.models.saved import SavedModel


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
        forward = Batched(self.backbone.apply, network=self.backbone)
        return forward.bind(self.backbone.for_inference(self.weights))

    def __call__(self, crops: np.ndarray) -> np.ndarray:
        """Returns [crop, feature], given uint8 [crop, size, size, 3]."""
        return self.forward(crops)
