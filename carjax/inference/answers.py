"""Post-processing: from features to each car's answers, in names."""

from typing import Any

import jax
import numpy as np

from carjax.data.table import LEVELS
from carjax.data.taxonomy import class_name
from carjax.inference.open_set import YEARS, OpenSet, describe_year
from carjax.models.cascade import is_doubtful
from carjax.models.forward import Batched, on_cpu
from carjax.models.heads.head import Arrays
from carjax.models.heads.tree import TRUSTED, max_logit
from carjax.models.network import HEADS_BATCH_SIZE, unit_length
from carjax.models.saved import SavedModel

# Below this many pixels on a car's longer side, too many confident names are wrong.
LEAST_SIZE = 56
CPU_BATCH_SIZE = 8  # As many photos as a thread has at a time. Ranking a catalog is slow to pad.


class Classifier:
    """A saved model's heads, and any catalog, as a function from features to answers.

    `predictions` and `distributions` are pure JAX functions of `params` and [photo, feature].
    With `closed_set`, every car is taken to be of one of the model's own classes.
    """

    def __init__(self, model: SavedModel, closed_set: bool = False) -> None:
        self._model, self._tree, self._closed_set = model, model.network.tree, closed_set
        uses_catalog = model.catalog and not (closed_set and self._tree)
        self._open_set = OpenSet(model) if uses_catalog else None
        self._tree_name = self._tree.name if self._tree else "tree"
        self.heads = dict(model.network.heads)
        if self._open_set:
            self.heads.pop(self._tree_name, None)
            self.heads = {self._tree_name: self._open_set.tree} | self.heads
        catalog = model.catalog.arrays if model.catalog and uses_catalog else {}
        self.params = jax.device_get((model.variables._replace(backbone={}), catalog))
        batch_size = CPU_BATCH_SIZE if on_cpu() else HEADS_BATCH_SIZE
        self._predictions, self._distributions = (
            Batched(function, batch_size, exact_size=True).bind(self.params)
            for function in (self.predictions, self.distributions)
        )

    @property
    def estimates_years(self) -> bool:
        """Whether answers may have a zero-shot year, with its range."""
        return self._open_set is not None

    def is_too_small(self, box: np.ndarray) -> bool:
        """Whether a car is too small to name, for a model that was not trained on such cars."""
        least = min(LEAST_SIZE, self._model.trained_on.get("small_car_size", LEAST_SIZE))
        names_cars = self._tree_name in self.heads and not self._closed_set
        return names_cars and max(box[2:] - box[:2]) < least

    def no_answers(self) -> dict[str, Any]:
        """Returns the keys of a car that was not embedded, with no label and no level."""
        heads = [head for head in self.heads.values() if not head.attribute]
        names = [name for head in heads for name in head.class_names]
        answers: dict[str, Any] = {
            name: {"label": None, "probability": 0.0, "runners_up": []}
            for name in names + ["year"] * self.estimates_years
        }
        nulls = dict.fromkeys(("name", "level", "source", "familiarity", "unfamiliar"))
        return answers | {"attributes": {}} | nulls

    @property
    def class_names(self) -> dict[str, list[str]]:
        """For each of the `distributions`, the names of its columns."""
        names = {a: own for head in self.heads.values() for a, own in head.class_names.items()}
        if self.estimates_years:
            names.setdefault("year", list(map(str, YEARS)))
        return names

    def predictions(self, params: Any, features: jax.Array) -> Arrays:
        """Returns what each head predicts, by its name."""
        outputs, joint = self._outputs(params, features)
        predictions = {
            name: head.predict(outputs[name])
            for name, head in self._model.network.heads.items()
            if not (joint and head is self._tree)
        }
        if self._open_set:
            ranked = self._open_set.tree.rank(joint.pop("probabilities"), joint["leaf"])
            predictions[self._tree_name] = ranked | joint
        return predictions

    def distributions(self, params: Any, features: jax.Array) -> Arrays:
        """Returns the probability of every class, [photo, class], for each of `class_names`."""
        outputs, joint = self._outputs(params, features)
        found: Arrays = {"year": joint["years"]} if joint else {}
        for name, head in self._model.network.heads.items():
            found |= head.distribution(outputs[name])
        return found | joint.get("probabilities", {})

    def _outputs(self, params: Any, features: jax.Array) -> tuple[Arrays, Arrays]:
        """Returns the heads' outputs, and the open-set results if there is a catalog."""
        (variables, catalog), network = params, self._model.network
        embeddings = unit_length(features)
        outputs = {name: network.outputs(name, variables, embeddings) for name in network.heads}
        if not self._open_set:
            return outputs, {}
        if not self._tree:
            return outputs, self._open_set(catalog, embeddings, None)
        logits = self._tree.leaf_logits(outputs[self._tree_name])
        joint = self._open_set(catalog, embeddings, logits)
        return outputs, joint | {"max_logit": max_logit(logits)}

    def __call__(self, features: np.ndarray, probabilities: bool = False) -> list[dict[str, Any]]:
        """Returns a car for each row. With `probabilities`, each also has those of every class."""
        if not len(features) or not self.heads:
            return [{} for _ in features]
        arrays, structure = jax.tree.flatten(self._predictions(features))
        cars = [
            self._describe(jax.tree.unflatten(structure, row)) for row in zip(*arrays, strict=True)
        ]
        for name, rows in self._distributions(features).items() if probabilities else ():
            for car, row in zip(cars, rows, strict=True):
                car.setdefault("probabilities", {})[name] = row
        return cars

    def max_logits(self, features: np.ndarray) -> np.ndarray:
        """Returns a score for each row that is higher the more it looks like a trained class."""
        predictions = self._predictions(features)
        for name, head in self._model.network.heads.items():
            if head is self._tree:
                return predictions[name]["max_logit"]
            if "probabilities" in predictions[name] and not head.attribute:
                return predictions[name]["probabilities"][:, 0]
        return np.zeros(len(features))

    def is_doubtful(self, features: np.ndarray, threshold: float) -> np.ndarray:
        """Returns whether each row's name, or a trained head's answer, is less likely than this."""
        names = {*self._model.own_heads, self._tree_name} & self.heads.keys()
        heads = [self.heads[name] for name in names]
        return is_doubtful(heads, self._predictions(features), threshold)

    def _describe(self, predictions: dict[str, Any]) -> dict[str, Any]:
        car: dict[str, Any] = {}
        for name, head in self.heads.items():
            answers = head.describe(predictions[name])
            if head.attribute:
                car.setdefault("attributes", {}).update(answers)
            elif name == self._tree_name and (self._tree or self._open_set):
                car |= self._identify(answers, predictions[name])
            else:
                car |= answers
        return car

    def _identify(self, answers: dict[str, Any], prediction: Arrays) -> dict[str, Any]:
        """Adds the car's name, its source and how far it is trusted to each level's answers."""
        familiarity, lowest = prediction.get("max_logit"), self._model.unfamiliar_below
        unfamiliar = None if lowest is None else bool(prediction["max_logit"] < lowest)
        levels, trusted = [level for level in LEVELS if level in answers], None
        for level in levels:
            # The catalog's probabilities allow for unfamiliar cars. A closed set has their makes.
            is_doubted = unfamiliar and not self._open_set
            is_doubted = is_doubted and not (self._closed_set and level == "make")
            # Text cannot tell the year, so a label's would only share its model's probability.
            is_guess = level == "year" and self._open_set and not self._model.trained_on
            if is_doubted or is_guess or answers[level]["probability"] < TRUSTED:
                break
            trusted = level
        name = class_name([answers[level]["label"] for level in levels])
        source = "trained" if self._model.trained_on else "labels"
        if self._open_set:
            source = "catalog" if self._open_set.is_from_catalog(prediction["leaf"]) else source
            if "year" not in answers:
                answers["year"] = describe_year(prediction["years"])
        return answers | {
            "name": name,
            "level": trusted,
            "source": source,
            "familiarity": None if familiarity is None else round(float(familiarity), 4),
            "unfamiliar": unfamiliar,
        }
