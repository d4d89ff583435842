"""The heads' own metrics, and their answers for each test photo."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from carjax.data.masks import SplitMask
from carjax.data.table import LEVELS
from carjax.data.taxonomy import class_name, full_name
from carjax.evaluators.evaluator import Evaluation, Evaluator, Predict, Predictions
from carjax.metrics import Metric
from carjax.models.heads import Head

# An answer's `score` is its value of the first of these metrics that its head has.
SCORES = ("top1", "accuracy", "mae")
ANSWER_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("label", "predicted"), pl.String),
    **dict.fromkeys(("probability", "value"), pl.Float64),
    "runners_up": pl.List(pl.Struct({"label": pl.String, "probability": pl.Float64})),
}


class Classification(Evaluator):
    """Accuracy and calibration error, for every head that is not an attribute."""

    of_attributes, prefix = False, ""

    def __call__(self, predict: Predict, examples: pl.DataFrame) -> Evaluation:
        experiment = self.experiment
        heads = [h for h in experiment.network.heads.values() if h.attribute == self.of_attributes]
        mask = experiment.masks[predict.split]
        rows = (mask if self.of_attributes else SplitMask(mask.classes, mask.classes)).rows
        if not heads or not len(rows):
            return Evaluation()
        predictions, labels = predict(experiment.dataset.table[rows]), experiment.labels(mask)
        metrics: dict[str, Metric] = {}
        tables = []
        for head in heads:
            own_labels = {key: array[rows] for key, array in labels[head.name].items()}
            own = head.metrics(predictions.heads[head.name], own_labels)
            metrics |= {self.prefix + name: metric for name, metric in own.items()}
            tables.append(partial(_answers, head, predictions, own))
        return Evaluation(metrics, tuple(tables))


class Attributes(Classification):
    """Each attribute's error or accuracy, on models never trained on where the data has any."""

    of_attributes, prefix = True, "attributes/"


def _answers(
    head: Head, predictions: Predictions, metrics: Mapping[str, Metric]
) -> dict[str, pl.DataFrame]:
    """Returns a row for each answer about each example, with the truth and a score beside it."""
    examples, answers, frames = predictions.examples, predictions.answers(head.name), []
    for name in head.answer_names:
        path = LEVELS[: LEVELS.index(name) + 1] if name in LEVELS else (name,)
        rows: list[dict[str, Any]] = [
            answer[name] | {"predicted": class_name([answer.get(n, {}).get("label") for n in path])}
            if name in answer
            else {}
            for answer in answers
        ]
        for other in (other for row in rows for other in row.get("runners_up", ())):
            other["label"] = other.pop("name", other["label"])
        frame = pl.DataFrame(rows, ANSWER_FIELDS).with_columns(
            examples["id"], name=pl.lit(name), attribute=head.attribute
        )
        if name in examples.columns:
            truth = examples.select(full_name(name) if name in LEVELS else name).to_series()
            frame = frame.with_columns(
                truth.alias("true_value" if frame["value"].count() else "truth")
            )
        if metric := next(filter(None, (metrics.get(f"{name}/{s}") for s in SCORES)), None):
            known = True if metric.known is None else metric.known
            frame = frame.with_columns(score=np.where(known, metric.values, np.nan))
        frames.append(frame)
    return {"answers": pl.concat(frames, how="diagonal_relaxed")}
