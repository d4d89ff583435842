"""Heads for one column of the table: a category, or a measure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.data.taxonomy import natural_order, number_rows
from carjax.errors import CarjaxError
from carjax.models.heads.head import (
    CAPTION,
    Arrays,
    Head,
    Score,
    describe_ranking,
    ranking,
    ranking_scores,
    set_loss,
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

    def prompts(self) -> list[str | None]:
        return [CAPTION.format(f"{label} car") for label in self.classes]

    def encode(self, table: pl.DataFrame) -> Arrays:
        labels = _column(table, self.name).cast(pl.String)
        return {"class": number_rows(labels.to_frame(), [(name,) for name in self.classes])}

    def loss(self, outputs: jax.Array, labels: Arrays, smoothing: float) -> jax.Array:
        return set_loss(outputs, labels["class"][:, None] == np.arange(self.width), smoothing)

    def predict(self, outputs: jax.Array) -> Arrays:
        return ranking(jax.nn.softmax(outputs), outputs.argmax(-1))

    def scores(self, predictions: Arrays, labels: Arrays) -> dict[str, Score]:
        scores = ranking_scores(self.name, predictions, labels["class"])
        return {f"{self.name}/accuracy": scores[f"{self.name}/top1"]} if self.attribute else scores

    def describe(self, prediction: Arrays) -> dict[str, dict[str, Any]]:
        return {self.name: describe_ranking(prediction, list(self.classes), list(self.classes))}


@dataclass(frozen=True)
class Continuous(Head):
    """A squared loss on standardized values, so that km/h and litres weigh alike."""

    mean: float
    deviation: float

    has_logits: ClassVar[bool] = False

    @classmethod
    def from_table(cls, name: str, table: pl.DataFrame, settings: ConfigDict) -> Self | None:
        values = _numbers(table, name)
        if np.isnan(values).all():
            return None
        mean, deviation = float(np.nanmean(values)), float(np.nanstd(values))
        return cls(name, mean, deviation or 1.0, attribute=settings.attribute)

    @property
    def width(self) -> int:
        return 1

    def encode(self, table: pl.DataFrame) -> Arrays:
        return {"value": _numbers(table, self.name).astype(np.float32)}

    def loss(self, outputs: jax.Array, labels: Arrays, smoothing: float) -> jax.Array:
        target = jnp.nan_to_num((labels["value"] - self.mean) / self.deviation)
        return (outputs[:, 0] - target) ** 2 / 2 * ~jnp.isnan(labels["value"])

    def predict(self, outputs: jax.Array) -> Arrays:
        return {"value": self.mean + self.deviation * outputs[:, 0]}

    def scores(self, predictions: Arrays, labels: Arrays) -> dict[str, Score]:
        truth, known = labels["value"], ~jnp.isnan(labels["value"])
        return {
            f"{self.name}/mae": Score(abs(predictions["value"] - truth), known),
            f"{self.name}/mean_guess_mae": Score(abs(self.mean - truth), known),
        }

    def describe(self, prediction: Arrays) -> dict[str, dict[str, Any]]:
        return {self.name: {"value": float(f"{prediction['value']:.5g}")}}


def _numbers(table: pl.DataFrame, name: str) -> np.ndarray:
    try:
        return _column(table, name).cast(pl.Float64).to_numpy()
    except pl.exceptions.InvalidOperationError as error:
        raise CarjaxError(f"The {name} head is continuous, but its labels are text.") from error
