"""Turns a job's arrays into the tables of evidence that its files and its report are made of."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.data.table import BOX, LEVELS, TEST, Dataset
from carjax.data.taxonomy import class_name
from carjax.evaluators.examiner import TestResults
from carjax.evaluators.roles import Roles
from carjax.jobs.outcome import Outcome
from carjax.models.boxes import iou
from carjax.models.heads import Head
from carjax.models.network import Network
from carjax.parts.scoring import CORRECT_FROM, MODES
from carjax.report.evidence import SCHEMAS, TRUE_BOX, Evidence

MOST_EMBEDDINGS = 20_000
# A curve is kept at these false accept rates.
ROC_RATES = np.geomspace(1e-4, 1, 120)
SCORES = ("top1", "accuracy", "mae")


def gather_evidence(dataset: Dataset, outcome: Outcome, config: ConfigDict) -> Evidence:
    """The photos are the test photos in their order, and then those of attributes and pairs."""
    model, results = outcome.model, outcome.results
    found = {"answers": _answers(dataset, model.network, results), "parts": _parts(outcome)}
    found |= {"pairs": _pairs(dataset, results), "roc": _curves(results)}
    tables = {n: _stacked(list(frames), SCHEMAS[n]) for n, frames in found.items()}
    tested = np.flatnonzero(dataset.table["split"] == TEST)
    named = tables["answers"]["row"], tables["pairs"]["first"], tables["pairs"]["second"]
    rows = np.concatenate([tested, np.setdiff1d(pl.concat(named).to_numpy(), tested)])
    renumbered = pl.col(r"^(row|first|second)$").replace_strict(rows, np.arange(len(rows)))
    photos = dataset.table[rows].select(
        "id",
        pl.col("image").str.strip_prefix(f"{dataset.root}/"),
        *(pl.lit(None, pl.Float64).alias(edge) if model.finder else edge for edge in BOX),
        "split",
        "make",
        "viewpoint",
        row=pl.int_range(pl.len()),
        car=_full_name("model"),
    )
    embeddings = np.empty((0, 0))
    if results and len(results.rows):
        embeddings = results.embeddings[np.searchsorted(results.rows, tested[:MOST_EMBEDDINGS])]
    about = {"root": str(dataset.root), "margin": model.margin}
    if model.finder:
        about["part_metric"] = f"{MODES[config.parts.given_box]}{model.finder.constraint}/pcp"
    tables = {name: table.with_columns(renumbered) for name, table in tables.items()}
    return Evidence(about, photos, embeddings=embeddings, **tables)


def _stacked(frames: list[pl.DataFrame], schema: dict[str, Any]) -> pl.DataFrame:
    whole = pl.concat([pl.DataFrame(schema=schema), *frames], how="diagonal_relaxed")
    return whole.cast(pl.Schema(schema)).fill_nan(None)


def _full_name(level: str) -> pl.Expr:
    path = pl.concat_str(LEVELS[: LEVELS.index(level) + 1], separator=" ", ignore_nulls=True)
    return pl.when(pl.col(level).is_not_null()).then(path)


def _answers(
    dataset: Dataset, network: Network, results: TestResults | None
) -> Iterator[pl.DataFrame]:
    if results is None or not len(results.rows):
        return
    role = Roles.of(dataset.table, 0).test
    labels = role.labels(network, dataset.table, results.rows)

    def scores_of(predictions: Any, labels: Any) -> dict[str, Any]:
        return {
            name: jax.numpy.where(score.known, score.values, np.nan)
            for head in network.heads.values()
            for name, score in head.scores(predictions[head.name], labels[head.name]).items()
        }

    scores = jax.device_get(jax.jit(scores_of)(results.predictions, labels))
    for head in network.heads.values():
        places = np.flatnonzero((role.classes | (role.attributes & head.attribute))[results.rows])
        arrays, structure = jax.tree.flatten(results.predictions[head.name])
        answers = [
            head.describe(jax.tree.unflatten(structure, [a[n] for a in arrays])) for n in places
        ]
        rows = results.rows[places]
        for name in head.answer_names:
            known = [scores[key][places] for s in SCORES if (key := f"{name}/{s}") in scores]
            yield _answers_named(name, head, answers, dataset.table[rows]).with_columns(
                row=rows, score=known[0] if known else None
            )


def _answers_named(name: str, head: Head, answers: list[dict], table: pl.DataFrame) -> pl.DataFrame:
    path = LEVELS[: LEVELS.index(name) + 1] if name in LEVELS else (name,)
    given: list[dict[str, Any]] = [
        answer[name] | {"predicted": class_name([answer.get(n, {}).get("label") for n in path])}
        if name in answer
        else {}
        for answer in answers
    ]
    fields = "label", "predicted", "probability", "value", "runners_up"
    frame = pl.DataFrame(given, {field: SCHEMAS["answers"][field] for field in fields})
    if name in table.columns:
        truth = table.select(_full_name(name) if name in LEVELS else name).to_series()
        frame = frame.with_columns(truth.alias("true_value" if frame["value"].count() else "truth"))
    return frame.with_columns(name=pl.lit(name), attribute=head.attribute)


def _pairs(dataset: Dataset, results: TestResults | None) -> Iterator[pl.DataFrame]:
    ids = dataset.table["id"]
    rows = pl.col("first", "second").replace_strict(ids, np.arange(len(ids)))
    for difficulty, methods in _tested(results).items():
        scores, _, threshold, _ = methods["joint_bayesian"]
        pairs = dataset.pairs.filter(difficulty=difficulty)
        yield pairs.with_columns(rows, llr=scores, accepted=scores > threshold)


def _curves(results: TestResults | None) -> Iterator[pl.DataFrame]:
    for difficulty, methods in _tested(results).items():
        for method, (_, curve, _, _) in methods.items():
            reached = np.interp(ROC_RATES, curve.false_accepts, curve.true_accepts)
            names = {"difficulty": difficulty, "method": method}
            yield pl.DataFrame(names | {"false_accepts": ROC_RATES, "true_accepts": reached})


def _tested(results: TestResults | None) -> dict[str, Any]:
    return results.verification.test if results and results.verification else {}


def _parts(outcome: Outcome) -> Iterator[pl.DataFrame]:
    located, finder = outcome.located, outcome.model.finder
    if located and finder:
        yield pl.DataFrame(
            {
                "row": located.rows.repeat(len(finder.kinds)),
                "name": finder.kinds * len(located.rows),
                "main": np.tile(finder.main_parts, len(located.rows)),
                "correct": iou(located.boxes, located.truth).ravel() >= CORRECT_FROM,
                "score": located.scores.ravel(),
            }
            | dict(zip(BOX, located.boxes.reshape(-1, 4).T, strict=True))
            | dict(zip(TRUE_BOX, located.truth.reshape(-1, 4).T, strict=True))
        )
