"""What a head is: a task's labels, outputs, loss, metrics and answers, in one place."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.metrics import Metric

# Arrays with a row a photo, by name.
Arrays = dict[str, Any]
Parameters = dict[str, Any]
TOP_K = 5
CAPTION = "a photo of a {}."
CONFIDENCE_BINS = 15


@dataclass(frozen=True)
class Head(ABC):
    """A frozen dataclass of plain JSON values, which is saved with the model."""

    name: str
    # An attribute belongs to a model of car, and is tested on unseen models where there are any.
    attribute: bool = field(default=False, kw_only=True)

    # Whether the outputs are logits, which a temperature calibrates.
    has_logits: ClassVar[bool] = True

    @classmethod
    @abstractmethod
    def from_table(cls, name: str, table: pl.DataFrame, settings: ConfigDict) -> Self | None:
        """Builds the head from the training rows, or returns None if they lack its labels."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of outputs."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns of the table that hold this head's labels."""
        return (self.name,)

    @property
    def answer_names(self) -> tuple[str, ...]:
        """The keys that `describe` gives."""
        return (self.name,)

    def prompts(self) -> list[str | None]:
        """Returns a caption for each output, or None where it has none, for the text prior."""
        return [None] * self.width

    @property
    def class_names(self) -> dict[str, list[str]]:
        """For each answer that is a class, the names of the columns of its `distribution`."""
        return {}

    def init(self, key: jax.Array, features: int) -> Parameters:
        """Returns the initial parameters. A text prior goes into any `kernel` and `bias`."""
        return {"kernel": jnp.zeros((features, self.width)), "bias": jnp.zeros(self.width)}

    def outputs(self, params: Parameters, features: jax.Array) -> jax.Array:
        """Returns [photo, width], given standardized features [photo, feature]."""
        return jnp.matmul(features, params["kernel"], precision="highest") + params["bias"]

    def distribution(self, outputs: jax.Array) -> Arrays:
        """Returns the probability of every class, [photo, class], for each of `class_names`."""
        return {}

    def confidence(self, predictions: Arrays) -> np.ndarray:
        """Returns the probability of each photo's answer, or zero if the head gives none."""
        return np.zeros(len(jax.tree.leaves(predictions)[0]))

    @abstractmethod
    def encode(self, table: pl.DataFrame) -> Arrays:
        """Returns the labels as arrays. A missing one is -1 or NaN, and counts for nothing."""

    @abstractmethod
    def loss(self, outputs: jax.Array, labels: Arrays, smoothing: float) -> jax.Array:
        """Returns a value for each photo, which is zero where the label is missing."""

    @abstractmethod
    def predict(self, outputs: jax.Array) -> Arrays:
        """Returns the predictions as arrays. This runs on the device."""

    @abstractmethod
    def metrics(self, predictions: Arrays, labels: Arrays) -> dict[str, Metric]:
        """Returns the metrics by name, given NumPy arrays for a whole split."""

    @abstractmethod
    def describe(self, prediction: Arrays) -> dict[str, dict[str, Any]]:
        """Returns one photo's answers, in names and plain numbers."""


def name_caption(*names: str | None) -> str:
    """Returns the caption of a car's name. The bare words do better than a sentence around them."""
    return " ".join(re.findall(r"[^\W_]+", " ".join(filter(None, names))))


def partial_label_cross_entropy(
    logits: jax.Array, allowed: jax.Array, smoothing: float
) -> jax.Array:
    """Returns minus the log of the summed probability of each photo's `allowed` classes.

    Both are [photo, class]. A photo with no allowed class has a loss of zero.
    """
    known = allowed.any(-1)
    log_probabilities = jax.nn.log_softmax(logits)
    in_set = jax.nn.logsumexp(log_probabilities, -1, where=allowed | ~known[:, None])
    return -((1 - smoothing) * in_set + smoothing * log_probabilities.mean(-1)) * known


def ranking(probabilities: jax.Array, answer: jax.Array) -> Arrays:
    """Returns `classes` and `probabilities`, [photo, 5]: the answer, then the likeliest others."""
    boosted = probabilities + 2 * jax.nn.one_hot(answer, probabilities.shape[-1])
    classes = jax.lax.top_k(boosted, min(TOP_K, probabilities.shape[-1]))[1]
    return {"classes": classes, "probabilities": jnp.take_along_axis(probabilities, classes, -1)}


def ranking_metrics(name: str, ranked: Arrays, labels: np.ndarray) -> dict[str, Metric]:
    """Returns accuracy and calibration error. This is the one place that computes them."""
    hits, known = ranked["classes"] == labels[:, None], labels >= 0
    right, confidence = hits[:, 0], ranked["probabilities"][:, 0]
    bins = np.minimum(confidence * CONFIDENCE_BINS, CONFIDENCE_BINS - 1).astype(int)
    return {
        f"{name}/top1": Metric(right, known, higher_is_better=True),
        f"{name}/top5": Metric(hits.any(-1), known, higher_is_better=True),
        f"{name}/top1_per_class": Metric(right, known, labels, "group_mean", higher_is_better=True),
        f"{name}/ece": Metric(right - confidence, known, bins, "group_gap", higher_is_better=False),
    }


def describe_ranking(ranked: Arrays, **names: list[str]) -> dict[str, Any]:
    """Returns one photo's answer and runners-up. `names` has each class's `label`, and any more."""
    pairs = zip(ranked["classes"].tolist(), ranked["probabilities"].tolist(), strict=True)
    answer, *others = (
        {key: own[number] if number >= 0 else None for key, own in names.items()}
        | {"probability": min(round(probability, 6), 1.0)}
        for number, probability in pairs
    )
    return answer | {"runners_up": others}
