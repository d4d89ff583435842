"""Post-processing: from the heads' predictions to each car's answers, in names."""

from typing import Any

import jax
import numpy as np

from carjax.data.table import LEVELS
from carjax.data.taxonomy import class_name
from carjax.models.saved import SavedModel

# A level is trusted from this probability on.
TRUSTED = 0.8


class Classifier:
    """A saved model's heads, as a function from features to answers."""

    def __init__(self, model: SavedModel) -> None:
        self._model, self._heads = model, model.network.heads
        self._predict = model.network.heads_pass("predict", model.variables)
        self._distribution = model.network.heads_pass("distribution", model.variables)

    def __call__(self, features: np.ndarray, probabilities: bool = False) -> list[dict[str, Any]]:
        """Returns a car for each row. With `probabilities`, each also has those of every class."""
        if not len(features) or not self._heads:
            return [{} for _ in features]
        arrays, structure = jax.tree.flatten(self._predict(features))
        cars = [
            self._describe(jax.tree.unflatten(structure, row)) for row in zip(*arrays, strict=True)
        ]
        for by_answer in self._distribution(features).values() if probabilities else ():
            for name, rows in by_answer.items():
                for car, row in zip(cars, rows, strict=True):
                    car.setdefault("probabilities", {})[name] = row
        return cars

    def max_logits(self, features: np.ndarray) -> np.ndarray:
        """Returns a score for each row that is higher the more it looks like a trained class."""
        for name, outputs in self._predict(features).items():
            if "max_logit" in outputs:
                return outputs["max_logit"]
            if "probabilities" in outputs and not self._heads[name].attribute:
                return outputs["probabilities"][:, 0]
        return np.zeros(len(features))

    def _describe(self, predictions: dict[str, Any]) -> dict[str, Any]:
        car: dict[str, Any] = {}
        for name, head in self._heads.items():
            answers = head.describe(predictions[name])
            if head.attribute:
                car.setdefault("attributes", {}).update(answers)
            else:
                car |= answers
            if "max_logit" in predictions[name]:
                car |= self._trust(answers, float(predictions[name]["max_logit"]))
        return car

    def _trust(self, answers: dict[str, Any], max_logit: float) -> dict[str, Any]:
        lowest = self._model.unfamiliar_below
        unfamiliar = None if lowest is None else max_logit < lowest
        levels = [level for level in LEVELS if level in answers]
        trusted = None
        # A car like none that was trained on may still be of a known make, but of no known model.
        for level in levels:
            if answers[level]["probability"] < TRUSTED or (unfamiliar and level != "make"):
                break
            trusted = level
        return {
            "name": class_name([answers[level]["label"] for level in levels]),
            "level": trusted,
            "familiarity": round(max_logit, 4),
            "unfamiliar": unfamiliar,
        }
