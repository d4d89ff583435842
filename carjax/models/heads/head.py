"""What a head is: a task's labels, outputs, loss, metrics and answers, in one place."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
from ml_collections import ConfigDict

# Arrays with a row a photo, by name.
Arrays = dict[str, Any]
Parameters = dict[str, Any]
RUNNERS = 5
CAPTION = "a photo of a {}."
CONFIDENCE_BINS = 15


@dataclass(frozen=True)
class Score:
    """One metric's value for each photo of a batch, counted where `known`.

    `mean` averages over photos, `group_mean` over groups, and `group_gap` adds up the size of
    each group's sum, over the number of photos.
    """

    values: jax.Array
    known: jax.Array
    groups: jax.Array | int = 0
    reduction: Literal["mean", "group_mean", "group_gap"] = "mean"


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
        """Takes classes or scale from the training rows. None if they hold no such label."""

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
        """For each output, a caption of the photos that it stands for, if words can tell."""
        return [None] * self.width

    def initial_parameters(self, features: int) -> Parameters:
        return {"kernel": jnp.zeros((features, self.width)), "bias": jnp.zeros(self.width)}

    def outputs(self, parameters: Parameters, features: jax.Array) -> jax.Array:
        return jnp.matmul(features, parameters["kernel"], precision="highest") + parameters["bias"]

    @abstractmethod
    def encode(self, table: pl.DataFrame) -> Arrays:
        """Labels as arrays, with a value that the loss and the scores mask where one is missing."""

    @abstractmethod
    def loss(self, outputs: jax.Array, labels: Arrays, smoothing: float) -> jax.Array:
        """One value a photo, and zero where the label is missing."""

    @abstractmethod
    def predict(self, outputs: jax.Array) -> Arrays:
        """The answers, on the device."""

    @abstractmethod
    def scores(self, predictions: Arrays, labels: Arrays) -> dict[str, Score]:
        """The metrics, by name."""

    @abstractmethod
    def describe(self, prediction: Arrays) -> dict[str, dict[str, Any]]:
        """One photo's answers, in names and plain numbers."""


def set_loss(logits: jax.Array, allowed: jax.Array, smoothing: float) -> jax.Array:
    """Cross-entropy for a label that allows a set of classes. An empty set costs nothing."""
    known = allowed.any(-1)
    log_probabilities = jax.nn.log_softmax(logits)
    in_set = jax.nn.logsumexp(log_probabilities, -1, where=allowed | ~known[:, None])
    return -((1 - smoothing) * in_set + smoothing * log_probabilities.mean(-1)) * known


def ranking(probabilities: jax.Array, answer: jax.Array) -> Arrays:
    """The answer, and after it the likeliest other classes."""
    boosted = probabilities + 2 * jax.nn.one_hot(answer, probabilities.shape[-1])
    classes = jax.lax.top_k(boosted, min(RUNNERS, probabilities.shape[-1]))[1]
    return {"classes": classes, "probabilities": jnp.take_along_axis(probabilities, classes, -1)}


def ranking_scores(name: str, ranked: Arrays, label: jax.Array) -> dict[str, Score]:
    hits, known = ranked["classes"] == label[:, None], label >= 0
    confidence = ranked["probabilities"][:, 0]
    bins = jnp.minimum(confidence * CONFIDENCE_BINS, CONFIDENCE_BINS - 1).astype(int)
    return {
        f"{name}/top1": Score(hits[:, 0], known),
        f"{name}/top5": Score(hits.any(-1), known),
        f"{name}/top1_per_class": Score(hits[:, 0], known, label, "group_mean"),
        f"{name}/ece": Score(hits[:, 0] - confidence, known, bins, "group_gap"),
    }


def describe_ranking(ranked: Arrays, names: list[str], full_names: list[str]) -> dict[str, Any]:
    """The answer goes by its own name, and the runners-up by their full ones."""
    classes, probabilities = (
        ranked["classes"].tolist(),
        np.round(ranked["probabilities"].tolist(), 6),
    )
    runners_up = [
        {"label": full_names[number], "probability": float(probability)}
        for number, probability in zip(classes[1:], probabilities[1:], strict=True)
    ]
    label = names[classes[0]] if classes[0] >= 0 else None
    return {
        "label": label,
        "probability": min(float(probabilities[0]), 1),
        "runners_up": runners_up,
    }
