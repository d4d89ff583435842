"""What the trainer needs to know of a task: its phases, inputs, labels, losses and validation."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.data.augmentation import Augmentation
from carjax.data.crops import Crops, Inputs
from carjax.data.masks import SplitMask
from carjax.data.table import TEST
from carjax.evaluators.evaluator import Evaluation
from carjax.experiment import Experiment
from carjax.metrics import metric_name
from carjax.models.backbone import Backbone, Weights
from carjax.models.features import cached_features
from carjax.models.network import Variables
from carjax.models.saved import SavedModel
from carjax.training.checkpoints import History
from carjax.training.head_init import HeadInit
from carjax.training.losses import Batch, Loss


@dataclass(frozen=True)
class BackboneInputs:
    """What a step is fed, and the stages of the backbone that it has yet to pass through."""

    source: Inputs
    frozen: Weights = field(default_factory=dict)
    tuned: Weights = field(default_factory=dict)
    augmentation: Augmentation = field(default_factory=Augmentation)
    flips: bool = False

    @classmethod
    def of(
        cls,
        backbone: Backbone,
        frozen: Weights,
        tuned: Weights,
        table: pl.DataFrame,
        margin: float,
        config: ConfigDict,
        training_rows: np.ndarray,
    ) -> Self:
        """Caches the frozen stages' output, unless augmentation changes it at every step."""
        settings = config.augment.to_dict()
        flips, augmentation = settings.pop("flip"), Augmentation(**settings)
        if augmentation or not frozen:
            return cls(Crops(table, backbone.cropper(margin)), frozen, tuned, augmentation, flips)
        mirrored = training_rows if flips else None
        features = cached_features(backbone, frozen, margin, table, config, mirrored)
        return cls(features, tuned=tuned, flips=flips)


@dataclass(frozen=True)
class Phase:
    """A stretch of training with its own optimizer and learning-rate schedule."""

    title: str
    mask: SplitMask
    epochs: int
    probes: bool = False  # Trains the heads alone, for the next phase to start from.
    validates: bool = False


@dataclass(frozen=True)
class Outcome:
    """All that a job has found, before any of it is written."""

    model: SavedModel
    test: Evaluation
    histories: tuple[History, ...] = ()
    test_embeddings: np.ndarray | None = None
    train_embeddings: np.ndarray | None = None  # Of some training photos, if they are at hand.

    @property
    def figures(self) -> dict[str, float]:
        """The test figures, and those of each task's last validation."""
        last = [history.validations[-1] for history in self.histories if history.validations]
        return {n: v for entry in last for n, v in entry.items() if "/" in n} | self.test.figures

    @property
    def lower_is_better(self) -> list[str]:
        names = {
            *self.test.lower_is_better,
            *(n for h in self.histories for n in h.lower_is_better),
        }
        return [n for n in self.figures if {n, metric_name(n, TEST)} & names]


class Task(ABC):
    experiment: Experiment

    @property
    def batch_size(self) -> int:
        return self.experiment.config.train.batch_size

    @cached_property
    @abstractmethod
    def losses(self) -> dict[str, Loss]: ...

    @abstractmethod
    def phases(self) -> list[Phase]: ...

    @abstractmethod
    def inputs(self, phase: Phase) -> BackboneInputs: ...

    @abstractmethod
    def init_heads(self, phase: Phase) -> HeadInit: ...

    @abstractmethod
    def labels(self, phase: Phase) -> dict[str, Any]:
        """Returns `Batch.labels` for every row of the table."""

    def move_labels(self, batch: Batch, affine_maps: jax.Array | None) -> Batch:
        """Makes the labels follow the batch's flips and its augmentation."""
        return batch

    @abstractmethod
    def validate(self, variables: Variables) -> tuple[Evaluation, dict[str, Any]]:
        """Returns the validation metrics, and any calibration that it fitted, as JSON values."""
