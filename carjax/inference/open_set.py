"""Open-set recognition: a model's own classes compete with every car in the catalog.

A logistic gate gives the probability that a car is of one of the classes. They share that as the
tree head says, and the catalog's cars, with the things that are not cars, share the rest as the
zero-shot classifier says. The constants were fitted on Stanford Cars' training photos.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from carjax.models.heads import Tree
from carjax.models.heads.head import Arrays
from carjax.models.heads.tree import max_logit
from carjax.models.saved import SavedModel

YEARS = range(1920, 2028)
NAME_SCALE, YEAR_SCALE = 1.08, 2.0  # Inverse temperatures, beside the backbone's own.
YEAR_RANGE_MASS = 0.9
PER_YEAR = 0.1  # The slope of the years' log prior. Without it, estimates are a year early.
# The catalog's answer replaces a class only if its model, or else its make, is this much likelier.
MODEL_ODDS, MAKE_ODDS = 40, 8


class Gate(NamedTuple):
    """The weights of the log odds that a car is of one of the model's classes."""

    name: float  # On the log of the zero-shot probability of the likely class's name.
    body_type: float  # On the log of how well the zero-shot body type agrees with that class's.
    familiarity: float  # On the max-logit score, standardized over held-out photos.
    bias: float


TRAINED_GATE, LABELS_GATE = Gate(0.65, 0.95, 0.75, 3.7), Gate(1.0, 0.0, 0.0, 3.5)
MOST_DEVIATIONS = 4  # A car that is further from its class's mean is doubted no more.


@dataclass(frozen=True, eq=False)
class OpenSet:
    """Its methods take `arrays`, the saved catalog's, so that a jitted caller holds no constant."""

    model: SavedModel

    @cached_property
    def tree(self) -> Tree:
        """One tree of the model's own leaves, and then the catalog's entries."""
        assert self.model.catalog
        entries = [(make, name, None) for make, name in self.model.catalog.settings["entries"]]
        return Tree("tree", (*self._own_leaves, *entries), "flat")

    @cached_property
    def _own_leaves(self) -> tuple[Any, ...]:
        return self.model.network.tree.taxonomy.leaves if self.model.network.tree else ()

    def __call__(self, arrays: Arrays, embeddings: jax.Array, logits: jax.Array | None) -> Arrays:
        """Returns each level's `probabilities`, the answer's `leaf`, and those of the `years`.

        `logits` are the tree head's for its leaves, [photo, leaf], if the model has one.
        """
        entries, names = self.zero_shot_probabilities(arrays, embeddings)
        if logits is None:
            probabilities, leaf = self.tree.level_probabilities(entries), entries.argmax(-1)
        else:
            own, log_odds = logits.argmax(-1), self._gate(arrays, embeddings, logits, names)
            named = self._probabilities(log_odds, logits, entries)
            leaf = self._choose(arrays, named, own, entries.argmax(-1))
            # Distance changes only the trust in a name, since unusual photos lie far off too.
            log_odds += _closeness(arrays, embeddings, own)
            probabilities = self._probabilities(log_odds, logits, entries)
        first, last = jnp.asarray(arrays["made_in"])[leaf].T[..., None]
        was_made = (first <= np.array(YEARS)) & (np.array(YEARS) <= last)
        year_logits = zero_shot(arrays, "years", embeddings, YEAR_SCALE)
        year_logits += PER_YEAR * np.arange(len(YEARS))
        years = jax.nn.softmax(jnp.where(was_made, year_logits, -jnp.inf))
        return {"probabilities": probabilities, "leaf": leaf, "years": years}

    def zero_shot_probabilities(
        self, arrays: Arrays, embeddings: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the probabilities of the catalog's entries, and the logs of the classes' names'.

        A class has its own caption and its entry, or all of a make's if a make is all that it is.
        """
        catalog = zero_shot(arrays, "catalog", embeddings, NAME_SCALE) + arrays["log_prior"]
        total = jax.nn.logsumexp(catalog, -1, keepdims=True)
        names = jnp.exp(catalog - total)[:, : len(arrays["entry_of_name"])]
        count, matches = len(self.tree.leaves) - len(self._own_leaves), arrays["entry_of_class"]
        entries = jax.ops.segment_sum(names.T, arrays["entry_of_name"], count).T
        classes = jnp.exp(zero_shot(arrays, "classes", embeddings, NAME_SCALE) - total)
        classes += jnp.where(matches >= 0, entries[:, matches], 0)
        if (is_make := np.array([not leaf[1] for leaf in self._own_leaves])).any():
            makes = self.tree.taxonomy.ancestors["make"]
            own, theirs = np.split(makes, [len(is_make)])
            classes += is_make * jax.ops.segment_sum(entries.T, theirs, makes.max() + 1).T[:, own]
        return entries, jnp.log(classes + 1e-30)

    def _gate(
        self, arrays: Arrays, embeddings: jax.Array, logits: jax.Array, names: jax.Array
    ) -> jax.Array:
        """Returns the log odds that each car is of one of the classes."""
        gate, familiarity = LABELS_GATE, jnp.zeros(len(logits))
        if self.model.familiarity:
            mean, deviation = self.model.familiarity
            gate, familiarity = TRAINED_GATE, (max_logit(logits) - mean) / deviation
        # As far as a name says little of its class's photos, familiarity stands in for it.
        weights = arrays["name_weights"]
        names = weights * (names - arrays["usual_names"])
        names += (1 - weights) * familiarity.clip(max=0)[:, None]
        body_types = jax.nn.softmax(zero_shot(arrays, "body_types", embeddings))
        usual = jnp.asarray(arrays["usual_body_types"])[logits.argmax(-1)]
        return (
            gate.name * jax.nn.logsumexp(jax.nn.log_softmax(logits) + names, -1)
            + gate.body_type * jnp.log((body_types * usual).sum(-1))
            + gate.familiarity * familiarity
            + gate.bias
        )

    def _probabilities(self, log_odds: jax.Array, logits: jax.Array, entries: jax.Array) -> Arrays:
        """Returns each level's probabilities, with the gate's share going to the classes."""
        known = jax.nn.sigmoid(log_odds)[:, None]
        leaves = jnp.concatenate([known * jax.nn.softmax(logits), (1 - known) * entries], -1)
        return self.tree.level_probabilities(leaves)

    def _choose(
        self, arrays: Arrays, probabilities: Arrays, own: jax.Array, entry: jax.Array
    ) -> jax.Array:
        """Returns the leaf of the best class, `own`, unless the best `entry` is far likelier."""
        other = len(self._own_leaves) + entry

        def probability(leaf: jax.Array, level: str) -> jax.Array:
            index = jnp.asarray(self.tree.taxonomy.ancestors[level])[leaf, None]
            found = jnp.take_along_axis(probabilities[level], index, -1)
            return jnp.where(index >= 0, found, 0)[:, 0]

        # A class may lack either level, and then the other counts for both.
        make, model = probability(own, "make"), probability(own, "model")
        is_outvoted = probability(other, "make") > MAKE_ODDS * jnp.maximum(make, model)
        is_outvoted |= probability(other, "model") > MODEL_ODDS * jnp.where(model > 0, model, make)
        agrees = jnp.asarray(arrays["entry_of_class"])[own] == entry
        return jnp.where(is_outvoted & ~agrees, other, own)

    def is_from_catalog(self, leaf: int) -> bool:
        return leaf >= len(self._own_leaves)


def _closeness(arrays: Arrays, embeddings: jax.Array, leaves: jax.Array) -> jax.Array | float:
    """Returns the log odds that each car gains from lying near its class's training photos.

    A head tells only its own classes apart. If it knows one Ford, every Ford scores high.
    """
    if "class_means" not in arrays:
        return 0.0
    means = jnp.asarray(arrays["class_means"]).astype(jnp.float32)[leaves]
    usual, deviation = arrays["usual_distance"], arrays["distance_deviation"]
    excess = ((log_distance(embeddings, means) - usual) / deviation).clip(0, MOST_DEVIATIONS)
    gain = (1 - excess**2) / 2  # A normal log density, which is zero at one deviation.
    return jnp.where(abs(means).sum(-1) > 0, gain, 0)


def log_distance(first: Any, second: Any) -> jax.Array:
    """Returns the log of the cosine distance between rows of unit length."""
    return jnp.log(jnp.maximum(1 - (first * second).sum(-1), 1e-4))


def zero_shot(arrays: Arrays, captions: str, embeddings: Any, scale: float = 1) -> jax.Array:
    """Returns the logits, [photo, caption], for one of the catalog's sets of text features."""
    cosines = jnp.matmul(embeddings, arrays[captions].astype(jnp.float32).T, precision="highest")
    return scale * arrays["logit_scale"] * cosines


def describe_year(probabilities: np.ndarray) -> dict[str, Any]:
    """Returns the median year, and the shortest range of years that holds most of the mass."""
    below = np.concatenate([[0], np.cumsum(probabilities, dtype=float)])
    median = int(np.searchsorted(below, 0.5)) - 1
    starts = np.arange(median + 1)
    ends = np.searchsorted(below, below[starts] + YEAR_RANGE_MASS)
    starts, ends = starts[ends < len(below)], ends[ends < len(below)]
    best = np.argmin(ends - starts - (below[ends] - below[starts]))  # Mass breaks a tie.
    return {
        "label": str(YEARS[median]),
        "probability": round(float(probabilities[median]), 6),
        "range": [YEARS[starts[best]], YEARS[ends[best] - 1]],
    }
