"""Heads for one column of the table: a category, or a measure."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.data.taxonomy import natural_order, number_rows
from carjax.errors import CarjaxError
from carjax.metrics import Metric
from carjax.models.heads.head import (
    CAPTION,
    Arrays,
    Head,
    describe_ranking,
    partial_label_cross_entropy,
    ranking,
    ranking_metrics,
)


def _column(table: pl.DataFrame, name: str) -> pl.Series:
    return table[name] if name in table.columns else pl.repeat(None, len(table), eager=True)


@dataclass(frozen=True)
class Categorical(Head):
    classes: Sequence[str]

    @classmethod
    def from_table(cls, name: str, table: pl.DataFrame, settings: ConfigDict) -> Self | None:
        seen = _column(table, name).cast(pl.String).drop_nulls().unique().sort()
        classes = tuple(sorted(seen, key=natural_order))
        return cls(name, classes, attribute=settings.attribute) if classes else None

    @property
    def width(self) -> int:
        return len(self.classes)

    @cached_property
    def class_names(self) -> dict[str, list[str]]:
        return {self.name: list(self.classes)}

    def prompts(self) -> list[str | None]:
        return [CAPTION.format(f"{label} car") for label in self.classes]

    def encode(self, table: pl.DataFrame) -> Arrays:
        labels = _column(table, self.name).cast(pl.String)
        return {"class": number_rows(labels.to_frame(), [(name,) for name in self.classes])}

    def loss(self, outputs: jax.Array, labels: Arrays, smoothing: float) -> jax.Array:
        return partial_label_cross_entropy(
            outputs, labels["class"][:, None] == np.arange(self.width), smoothing
        )

    def predict(self, outputs: jax.Array) -> Arrays:
        return ranking(jax.nn.softmax(outputs), outputs.argmax(-1))

    def distribution(self, outputs: jax.Array) -> Arrays:
        return {self.name: jax.nn.softmax(outputs)}

    def confidence(self, predictions: Arrays) -> np.ndarray:
        return predictions["probabilities"][:, 0]

    def metrics(self, predictions: Arrays, labels: Arrays) -> dict[str, Metric]:
        metrics = ranking_metrics(self.name, predictions, labels["class"])
        return (
            {f"{self.name}/accuracy": metrics[f"{self.name}/top1"]} if self.attribute else metrics
        )

    def describe(self, prediction: Arrays) -> dict[str, dict[str, Any]]:
        return {self.name: describe_ranking(prediction, label=self.class_names[self.name])}


@dataclass(frozen=True)
class Continuous(Head):
    """A squared loss on standardized values, so that km/h and litres weigh alike."""

    mean: float
    deviation: float
    # If set, the head learns log(value / geometric_mean). `mean` is then only the baseline.
    geometric_mean: float | None = None
    opposites: str = ""

    has_logits: ClassVar[bool] = False

    @classmethod
    def from_table(cls, name: str, table: pl.DataFrame, settings: ConfigDict) -> Self | None:
        values = _numbers(table, name)
        if not len(values := values[~np.isnan(values)]):
            return None
        logarithmic = settings.logarithmic and values.min() > 0
        scaled = np.log(values) if logarithmic else values
        return cls(
            name,
            float(values.mean()),
            float(scaled.std()) or 1.0,
            float(np.exp(scaled.mean())) if logarithmic else None,
            settings.opposites,
            attribute=settings.attribute,
        )

    def prompts(self) -> list[str | None]:
        """Returns captions for a high value and for a low one, alternately."""
        pairs = [pair.split("/") for pair in self.opposites.split(";") if pair.strip()]
        if any(len(pair) != 2 for pair in pairs):
            raise CarjaxError(f"Write {self.name}'s opposites as: fast car / slow car; racer / van")
        return [CAPTION.format(side.strip()) for pair in pairs for side in pair]

    def standardized(self, values: Any) -> jax.Array:
        if self.geometric_mean is None:
            return (values - self.mean) / self.deviation
        return jnp.log(values / self.geometric_mean) / self.deviation

    @property
    def width(self) -> int:
        return 1

    def encode(self, table: pl.DataFrame) -> Arrays:
        return {"value": _numbers(table, self.name).astype(np.float32)}

    def loss(self, outputs: jax.Array, labels: Arrays, smoothing: float) -> jax.Array:
        target = self.standardized(labels["value"])
        return jnp.where(jnp.isfinite(target), outputs[:, 0] - target, 0) ** 2 / 2

    def predict(self, outputs: jax.Array) -> Arrays:
        shift = self.deviation * outputs[:, 0]
        if self.geometric_mean is None:
            return {"value": self.mean + shift}
        return {"value": self.geometric_mean * jnp.exp(shift)}

    def metrics(self, predictions: Arrays, labels: Arrays) -> dict[str, Metric]:
        truth, guesses = labels["value"], {"mae": predictions["value"], "mean_guess_mae": self.mean}
        return {
            f"{self.name}/{name}": Metric(
                abs(guess - truth), ~np.isnan(truth), higher_is_better=False
            )
            for name, guess in guesses.items()
        }

    def describe(self, prediction: Arrays) -> dict[str, dict[str, Any]]:
        return {self.name: {"value": float(f"{prediction['value']:.5g}")}}


def _numbers(table: pl.DataFrame, name: str) -> np.ndarray:
    try:
        return _column(table, name).cast(pl.Float64).to_numpy()
    except pl.exceptions.InvalidOperationError as error:
        raise CarjaxError(f"The {name} head is continuous, but its labels are text.") from error
