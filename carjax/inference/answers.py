"""From a car's features to its answers, in names."""

from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from carjax.data.table import LEVELS
from carjax.data.taxonomy import class_name
from carjax.inference.saved import SavedModel

# A level is trusted from this probability on.
TRUSTED = 0.8


class Answerer:
    def __init__(self, model: SavedModel) -> None:
        self._model = model

    def __call__(self, features: np.ndarray) -> dict[str, Any]:
        predictions, _ = jax.tree.map(
            lambda array: np.asarray(array)[0], self._predict(features[None])
        )
        car: dict[str, Any] = {}
        for name, head in self._model.network.heads.items():
            answers = head.describe(predictions[name])
            if head.attribute:
                car.setdefault("attributes", {}).update(answers)
            else:
                car |= answers
            if "familiarity" in predictions[name]:
                car |= self._trust(answers, float(predictions[name]["familiarity"]))
        return car

    def names(self) -> list[str]:
        heads = self._model.network.heads.values()
        return [name for head in heads for name in head.answer_names]

    def _trust(self, answers: dict[str, Any], familiarity: float) -> dict[str, Any]:
        lowest = self._model.familiar_from
        unfamiliar = None if lowest is None else familiarity < lowest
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
            "familiarity": round(familiarity, 4),
            "unfamiliar": unfamiliar,
        }

    @cached_property
    def _predict(self) -> Any:
        variables = jax.device_put(self._model.variables._replace(backbone={}))
        return partial(jax.jit(self._model.network.predict), variables)
