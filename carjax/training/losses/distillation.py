"""Distillation: a loss that teaches a network the probabilities and the features of another run."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from carjax.data.masks import REFIT
from carjax.data.splits import class_numbers
from carjax.data.table import TRAIN
from carjax.errors import CarjaxError
from carjax.models.features import cached_features
from carjax.models.heads.head import Parameters
from carjax.models.network import unit_length
from carjax.models.scaler import SCALER_PHOTOS, Scaler
from carjax.training.losses.loss import Batch, Loss, Outputs

log = logging.getLogger(__name__)

SMALLEST_PROBABILITY = 1e-30


@dataclass(eq=False)
class Distillation(Loss):
    """Matches the teacher's softened probabilities (Hinton et al. 2015), and its embeddings.

    The teacher sees each photo once, with no augmentation, so its features come from the cache.
    """

    temperature: float = 4.0
    probabilities: float = 1.0  # The weights of the two terms.
    features: float = 16.0

    def __post_init__(self) -> None:
        if self.experiment.teacher is None:
            raise CarjaxError("The distillation loss needs a run to learn from: set train.teacher.")
        if self.temperature <= 0:
            raise CarjaxError("loss.distillation.temperature should be above 0.")
        self._teacher = self.experiment.teacher

    def init(self, key: jax.Array) -> Parameters:
        """Returns a linear map from the student's embeddings to the teacher's."""
        shape = self.experiment.feature_count, self._embeddings.shape[1]
        return {"kernel": 0.01 * jax.random.normal(key, shape), "bias": jnp.zeros(shape[1])}

    def targets(self) -> np.ndarray:
        return self._embeddings

    def __call__(self, params: Parameters, outputs: Outputs, batch: Batch, key: jax.Array) -> Any:
        targets, terms = batch.targets["distillation"], {}
        for name, answers in self._shared_classes.items() if self.probabilities else ():
            logits = self._teacher.network.outputs(name, self._teacher.variables, targets)
            wanted = self._teacher.network.heads[name].distribution(logits / self.temperature)
            head = self.experiment.network.heads[name]
            given = head.distribution(outputs.heads[name] / self.temperature)
            divergences = [
                _kl_divergence(wanted[answer][:, theirs], given[answer][:, ours])
                for answer, (theirs, ours) in answers.items()
            ]
            # The gradient falls with the square of the temperature, which this makes up for.
            weight = self.probabilities * self.temperature**2 / len(divergences)
            terms[f"distillation/{name}"] = weight * sum(divergences)
        mapped = unit_length(outputs.embeddings @ params["kernel"] + params["bias"])
        cosines = (mapped * unit_length(self._scaler(targets))).sum(1)
        return terms | {"distillation/features": self.features * (1 - cosines)}

    @cached_property
    def _embeddings(self) -> np.ndarray:
        """The teacher's embedding of each row of the table, or zeros if it is never trained on."""
        experiment, teacher = self.experiment, self._teacher
        table, rows = experiment.dataset.table, experiment.masks[REFIT].rows
        backbone, weights = teacher.network.backbone, teacher.variables.backbone
        cached = cached_features(backbone, weights, teacher.margin, table[rows], experiment.config)
        embeddings = np.zeros((len(table), cached.features.shape[1]), np.float32)
        embeddings[rows] = unit_length(np.asarray(cached.features))
        return embeddings

    @cached_property
    def _scaler(self) -> Scaler:
        """Centers and whitens the targets, so that the student learns what tells classes apart."""
        rows = self.experiment.masks[TRAIN].rows
        rows = rows[:: len(rows) // SCALER_PHOTOS + 1]
        classes = class_numbers(self.experiment.dataset.table[rows])
        return Scaler.fitted(self._embeddings[rows], classes)

    @cached_property
    def _shared_classes(self) -> dict[str, dict[str, tuple[np.ndarray, np.ndarray]]]:
        """By classifier and answer, the teacher's and the student's columns of the same names."""
        shared: dict[str, dict[str, tuple[np.ndarray, np.ndarray]]] = {}
        for name, head in self.experiment.network.heads.items():
            other = self._teacher.network.heads.get(name)
            for answer, names in {} if head.attribute else head.class_names.items():
                known = other.class_names.get(answer, []) if other else []
                common, theirs, ours = np.intersect1d(known, names, return_indices=True)
                if len(common) > 1:
                    shared.setdefault(name, {})[answer] = theirs, ours
                log.log(
                    logging.INFO if len(common) == len(names) else logging.WARNING,
                    "The teacher has %d of the %d classes of %s.",
                    *(len(common), len(names), answer),
                )
        return shared


def _kl_divergence(wanted: jax.Array, given: jax.Array) -> jax.Array:
    """Returns KL(wanted || given) for each row, after scaling each row of both to a sum of one."""
    log_wanted, log_given = (
        jax.nn.log_softmax(jnp.log(each + SMALLEST_PROBABILITY)) for each in (wanted, given)
    )
    return (jnp.exp(log_wanted) * (log_wanted - log_given)).sum(1)
