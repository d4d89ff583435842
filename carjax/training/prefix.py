"""A backbone's frozen stages: run once into the cache, or at every step."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.data.augmentation import Augmentation
from carjax.data.pipeline import Inputs, Photos
from carjax.evaluators.loop import Passes
from carjax.models.backbone import Backbone, Weights
from carjax.training.feature_cache import cached_features


@dataclass(frozen=True)
class Prefix:
    """A backbone split at the end of its frozen stages, and what a step is fed."""

    inputs: Inputs
    frozen: Weights  # On the devices. Empty if `inputs` are already its output.
    tuned: Weights
    augmentation: Augmentation

    @classmethod
    def of(
        cls,
        backbone: Backbone,
        frozen: Weights,
        tuned: Weights,
        table: pl.DataFrame,
        margin: float,
        augmentation: Augmentation,
        flipped: np.ndarray | None,
        passes: Passes,
    ) -> Self:
        """The frozen stages' output is cached, unless augmentation changes it at every step."""
        if augmentation or not frozen:
            frozen = passes.devices.replicate(frozen)
            return cls(Photos(table, backbone.cropper(margin)), frozen, tuned, augmentation)
        features = cached_features(backbone, frozen, margin, table, passes, flipped)
        return cls(features, {}, tuned, augmentation)


def augmentation_of(config: ConfigDict) -> Augmentation:
    return Augmentation(**{name: value for name, value in config.augment.items() if name != "flip"})
