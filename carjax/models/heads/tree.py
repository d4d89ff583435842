"""Make > model > year as one probability tree: a softmax over its leaves, summed upward."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.data.table import LEVELS
from carjax.data.taxonomy import Taxonomy, class_name
from carjax.metrics import Metric
from carjax.models.heads.head import (
    Arrays,
    Head,
    describe_ranking,
    name_caption,
    partial_label_cross_entropy,
    ranking,
    ranking_metrics,
)

TRUSTED = 0.8  # A level is trusted from this probability on.


def max_logit(leaf_logits: jax.Array) -> jax.Array:
    """Returns the best logit above the mean one, which is low for a car of no known class."""
    return leaf_logits.max(-1) - leaf_logits.mean(-1)


@dataclass(frozen=True)
class Tree(Head):
    """A leaf's logit is the sum of those of its make, model and year, so relatives share weights.

    Two ablations: `flat` gives each leaf only a logit of its own, and `independent` gives each
    level a softmax of its own, so that the levels may disagree.
    """

    leaves: Sequence[Sequence[str | None]]
    structure: str = "tree"

    @classmethod
    def from_table(cls, name: str, table: pl.DataFrame, settings: ConfigDict) -> Self | None:
        leaves = Taxonomy.from_table(table).leaves
        return cls(name, leaves, settings.structure) if leaves else None

    @cached_property
    def taxonomy(self) -> Taxonomy:
        return Taxonomy(tuple(map(tuple, self.leaves)))

    @property
    def width(self) -> int:
        if self.structure == "flat":
            return len(self.leaves)
        return sum(map(len, self.taxonomy.classes.values()))

    @property
    def columns(self) -> tuple[str, ...]:
        return LEVELS

    @property
    def answer_names(self) -> tuple[str, ...]:
        return tuple(self.taxonomy.classes)

    def prompts(self) -> list[str | None]:
        """Returns a caption for each leaf, with the year first as on the web, and else None."""
        outputs = [path for paths in self.taxonomy.classes.values() for path in paths]
        padded = [(*path, *[None] * (len(LEVELS) - len(path))) for path in outputs]
        leaves = set(self.taxonomy.leaves)
        return [
            name_caption(path[2], *path[:2]) if path in leaves else None
            for path in (self.taxonomy.leaves if self.structure == "flat" else padded)
        ]

    def encode(self, table: pl.DataFrame) -> Arrays:
        return self.taxonomy.encode(table)

    def loss(self, outputs: jax.Array, labels: Arrays, smoothing: float) -> jax.Array:
        if self.structure == "independent":
            losses = [
                partial_label_cross_entropy(
                    logits, np.arange(logits.shape[-1]) == labels[level][:, None], smoothing
                )
                for level, logits in self._by_level(outputs).items()
            ]
            return reduce(jnp.add, losses)
        # A photo labelled only down to its model is any one of that model's leaves.
        known = jnp.stack([label >= 0 for label in labels.values()]).any(0)
        allowed = known[:, None]
        for level, ancestors in self.taxonomy.ancestors.items():
            allowed &= (labels[level][:, None] == ancestors) | (labels[level][:, None] < 0)
        return partial_label_cross_entropy(self.leaf_logits(outputs), allowed, smoothing)

    def leaf_logits(self, outputs: jax.Array) -> jax.Array:
        if self.structure == "flat":
            return outputs
        ancestors = self.taxonomy.ancestors
        logits = [
            jnp.where(ancestors[level] >= 0, logits[:, ancestors[level]], 0)
            for level, logits in self._by_level(outputs).items()
        ]
        return reduce(jnp.add, logits)

    def distribution(self, outputs: jax.Array) -> Arrays:
        if self.structure == "independent":
            return {level: jax.nn.softmax(x) for level, x in self._by_level(outputs).items()}
        return self.level_probabilities(jax.nn.softmax(self.leaf_logits(outputs)))

    def level_probabilities(self, leaves: jax.Array) -> Arrays:
        """Sums the leaves' probabilities, [photo, leaf], into those of each level's classes."""
        return {
            level: jax.ops.segment_sum(leaves.T, ancestors, ancestors.max() + 1).T
            for level, ancestors in self.taxonomy.ancestors.items()
        }

    def predict(self, outputs: jax.Array) -> Arrays:
        leaf_logits = self.leaf_logits(outputs)
        ranked = self.rank(self.distribution(outputs), leaf_logits.argmax(-1))
        return ranked | {"max_logit": max_logit(leaf_logits)}

    def rank(self, by_level: Arrays, leaf: jax.Array) -> Arrays:
        """Ranks each level's classes, with `leaf`'s ancestor first so that the levels agree."""
        ranked = {}
        for level, probabilities in by_level.items():
            answer = jnp.asarray(self.taxonomy.ancestors[level])[leaf]
            if self.structure == "independent":
                answer = probabilities.argmax(-1)
            found = ranking(probabilities, answer)
            # The leaf may stop short of this level, as a model with no known year does.
            ranked[level] = {
                "classes": found["classes"].at[:, 0].set(answer),
                "probabilities": found["probabilities"].at[:, 0].multiply(answer >= 0),
            }
        return ranked

    def confidence(self, predictions: Arrays) -> np.ndarray:
        """Returns the probability at the finest level that each photo's answer has."""
        levels = (predictions[level] for level in self.taxonomy.classes)
        own = [np.where(at["classes"] >= 0, at["probabilities"], 1)[:, 0] for at in levels]
        return np.min(own, axis=0)

    def metrics(self, predictions: Arrays, labels: Arrays) -> dict[str, Metric]:
        return {
            name: metric
            for level in self.taxonomy.classes
            for name, metric in ranking_metrics(level, predictions[level], labels[level]).items()
        }

    def describe(self, prediction: Arrays) -> dict[str, dict[str, Any]]:
        answers = {
            level: describe_ranking(prediction[level], label=self._own_names[level], name=names)
            for level, names in self.class_names.items()
        }
        return {level: answer for level, answer in answers.items() if answer["label"]}

    @cached_property
    def class_names(self) -> dict[str, list[str]]:
        classes = self.taxonomy.classes
        return {level: list(map(class_name, paths)) for level, paths in classes.items()}

    @cached_property
    def _own_names(self) -> dict[str, list[str]]:
        classes = self.taxonomy.classes
        return {level: [path[-1] or "" for path in paths] for level, paths in classes.items()}

    def _by_level(self, outputs: jax.Array) -> dict[str, jax.Array]:
        classes = self.taxonomy.classes
        ends = np.cumsum([len(paths) for paths in classes.values()])
        return dict(zip(classes, jnp.split(outputs, ends[:-1], axis=-1), strict=True))
