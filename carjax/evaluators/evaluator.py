"""What an evaluator is: a function from `(predict, examples)` to named metrics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
import polars as pl

from carjax.errors import CarjaxError
from carjax.experiment import Experiment
from carjax.metrics import Metric, metric_name
from carjax.models.heads.head import Arrays
from carjax.models.network import Network, Variables, unit_length


@dataclass(frozen=True)
class Predictions:
    """A network's results for some examples, as NumPy arrays with a row an example."""

    examples: pl.DataFrame
    features: np.ndarray
    network: Network
    variables: Variables
    heads_input: np.ndarray  # The `features`, but for a cascade's coarse ones.

    @cached_property
    def embeddings(self) -> np.ndarray:
        """The features, at length one."""
        return unit_length(self.features)

    @cached_property
    def heads(self) -> dict[str, Arrays]:
        """By head, what its `predict` gives: the top five classes, or a `value`."""
        return self.network.heads_pass("predict", self.variables)(self.heads_input)

    @cached_property
    def probabilities(self) -> Arrays:
        """By answer, such as `model` or `color`, the probability of every class."""
        by_head = self.network.heads_pass("distribution", self.variables)(self.heads_input)
        return {name: array for arrays in by_head.values() for name, array in arrays.items()}

    @cached_property
    def labels(self) -> Arrays:
        """By answer, the true class's column in `probabilities` (-1 if unknown), or the value."""
        labels: Arrays = {}
        for head in self.network.heads.values():
            labels |= zip(head.answer_names, head.encode(self.examples).values(), strict=False)
        return labels

    def answers(self, head: str) -> list[dict[str, dict[str, Any]]]:
        """Returns one head's answers for each example, in names and plain numbers."""
        arrays, structure = jax.tree.flatten(self.heads[head])
        describe = self.network.heads[head].describe
        return [describe(jax.tree.unflatten(structure, row)) for row in zip(*arrays, strict=True)]


@dataclass
class Predict:
    """Gives the `Predictions` for any rows of the data set's table. Each is embedded only once."""

    experiment: Experiment
    variables: Variables
    embed: Callable[[np.ndarray], np.ndarray]  # From positions in the table to features.
    split: str  # `val` or `test`.
    fitted: dict[str, Any] = field(default_factory=dict)  # By earlier evaluators, or in training.

    def __post_init__(self) -> None:
        count = len(self.experiment.dataset.table)
        self._features = np.empty((count, self.experiment.feature_count), np.float32)
        self._done = np.zeros(count, bool)
        self._coarse: dict[int, np.ndarray] = {}

    def answer_from(self, rows: np.ndarray, features: np.ndarray) -> None:
        """Gives the heads other features for some rows. Verification and retrieval keep theirs."""
        self._coarse = dict(zip(rows.tolist(), features, strict=True))

    def __call__(self, examples: pl.DataFrame) -> Predictions:
        rows = self.experiment.rows_of(examples["id"])
        if len(new := np.unique(rows[~self._done[rows]])):
            self._features[new], self._done[new] = self.embed(new), True
        features = heads_input = self._features[rows]
        if self._coarse and len(rows):
            heads_input = np.stack(list(map(self._coarse.get, rows.tolist(), features)))
        return Predictions(examples, features, self.experiment.network, self.variables, heads_input)


@dataclass(frozen=True)
class Evaluation:
    """What an evaluator returns if it has more than metrics to give.

    Attributes:
      tables: makes the per-example tables for the report, by name, if a report is wanted.
      fitted: new values for fields of the model that is saved, such as its verifier.
    """

    metrics: Mapping[str, Metric] = field(default_factory=dict)
    tables: tuple[Callable[[], dict[str, pl.DataFrame]], ...] = ()
    fitted: Mapping[str, Any] = field(default_factory=dict)

    def __or__(self, other: "Evaluation") -> "Evaluation":
        if repeated := self.metrics.keys() & other.metrics.keys():
            raise CarjaxError(f"Two evaluators give the metric {min(repeated)}. Rename yours.")
        metrics, fitted = {**self.metrics, **other.metrics}, {**self.fitted, **other.fitted}
        return Evaluation(metrics, self.tables + other.tables, fitted)

    def on(self, split: str) -> Self:
        """Returns it with the split in each metric's name, unless that starts with `val/`."""
        named = {
            name if name.startswith("val/") else metric_name(name, split): metric
            for name, metric in self.metrics.items()
        }
        return type(self)(named, self.tables, self.fitted)

    @cached_property
    def figures(self) -> dict[str, float]:
        """Each metric's value, where it has a finite one."""
        computed = {name: metric.compute() for name, metric in self.metrics.items()}
        return {
            n: value for n, value in computed.items() if value is not None and np.isfinite(value)
        }

    @property
    def lower_is_better(self) -> list[str]:
        return [name for name in self.figures if not self.metrics[name].higher_is_better]


@dataclass(eq=False)
class Evaluator(ABC):
    """An evaluator that needs the run's data or config, or keeps state. Its fields are settings.

    Unlike a plain function, it is called even where the split has no examples.
    """

    experiment: Experiment

    @abstractmethod
    def __call__(
        self, predict: Predict, examples: pl.DataFrame
    ) -> Mapping[str, Metric] | Evaluation:
        """Measures one whole split. `examples` are its rows of the table."""
