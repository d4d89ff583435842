"""What a run says about its data, and the files of results that it leaves."""

import logging
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.data.sources import SYNTHETIC_NOTICE, stanford
from carjax.data.table import LEVELS, TEST, TRAIN, VAL, Dataset, in_split
from carjax.evaluation.examiner import TestResults
from carjax.evaluation.verification import NoVerifier, Verification
from carjax.experiment.run_folder import METRICS
from carjax.inference.saved import SavedModel
from carjax.models.network import Network
from carjax.models.sizes import parameter_count
from carjax.report.page import write_report
from carjax.report.tables import write_csv
from carjax.storage import write_json, written_whole

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Located:
    """The object and parts of the table's `rows`: [row, kind, ...] in shares, NaN if absent."""

    rows: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    truth: np.ndarray | None


@dataclass(frozen=True)
class Outcome:
    """All that a job has found. `notes` has those of each of its training loops."""

    model: SavedModel
    scores: dict[str, float]
    results: TestResults | None = None
    notes: list[dict[str, Any]] = field(default_factory=list)
    located: Located | None = None

    @property
    def metrics(self) -> dict[str, float]:
        """The test figures, and those of each loop's last validation."""
        last = [notes["history"][-1] for notes in self.notes if notes["history"]]
        return {k: v for entry in last for k, v in entry.items() if "/" in k} | self.scores


def describe_data(dataset: Dataset) -> None:
    sizes = ", ".join(f"{count:,} {split}" for split, count in dataset.split_sizes().items())
    log.info("Data: %s, %s split: %s.", dataset.name, dataset.split_name, sizes)
    trained = dataset.rows(TRAIN, VAL)["digest"].implode()
    if copies := dataset.rows(TEST)["digest"].is_in(trained).sum():
        log.warning(
            "Test photos that are copies of training photos: %d. See `carjax audit`.", copies
        )


def plan_verification(
    dataset: Dataset, config: ConfigDict, tuned: bool, dimensions: int
) -> tuple[Verification | None, str | None]:
    """The plan, or the reason why there is none."""
    try:
        verification = Verification.plan(dataset, config, tuned, dimensions)
    except NoVerifier as reason:
        log.info("Skipped verification: %s.", reason)
        return None, str(reason)
    tested = verification.problem.test.pairs
    if not tested:
        log.info("Skipped the verification test: the data has no pairs. data.set_aside makes some.")
    elif "easy" not in tested:
        log.info("Skipped the easy pairs: there are none, as they need viewpoints.")
    return verification, None


def write_results(
    workdir: Path, dataset: Dataset, outcome: Outcome, config: ConfigDict, lean: bool
) -> None:
    """metrics.json comes last, since it marks the run as finished."""
    model, results = outcome.model, outcome.results
    network = model.network
    notice = {"notice": SYNTHETIC_NOTICE} if dataset.synthetic else {}
    summary: dict[str, Any] = {
        "dataset": dataset.summary() | notice,
        "metrics": outcome.metrics,
        "history": [entry for notes in outcome.notes for entry in notes["history"]],
        "losses": {k: v for notes in outcome.notes for k, v in notes["losses"].items()},
        "backbone": network.backbone.name,
        "parameters": parameter_count(model.variables.backbone),
        "precision": network.backbone.precision,
        "hardware": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "versions": {package: version(package) for package in ("jax", "flax")},
    }
    if results and results.verification:
        summary["verifier"] = {"pca_size": int(results.verification.pca_size)}
    test = dataset.rows(TEST)
    if results and dataset.name == stanford.NAME and len(test) and not test["model"].count():
        _write_submission(
            workdir / "submission.txt", dataset, _predictions(dataset, network, results)
        )
    if not lean and results:
        write_csv(workdir / "predictions.csv", _predictions(dataset, network, results).drop("id"))
        write_report(workdir / "report.html", summary)
    write_json(workdir / METRICS, summary)


def _predictions(dataset: Dataset, network: Network, results: TestResults) -> pl.DataFrame:
    """A row for each test photo, with each label beside what was predicted for it."""
    table = dataset.table[results.rows].with_row_index("place").filter(in_split(TEST))
    columns = [table["id"], table["image"].str.strip_prefix(f"{dataset.root}/")]
    for name, head in network.heads.items():
        answers = [
            head.describe(jax.tree.map(lambda array, n=place: array[n], results.predictions[name]))
            for place in table["place"]
        ]
        for label in head.answer_names:
            columns += [table[label]] if label in table.columns else []
            given = [answer.get(label, {}) for answer in answers]
            predicted = [answer.get("label", answer.get("value")) for answer in given]
            columns.append(pl.Series(f"predicted_{label}", predicted))
            if head.has_logits:
                probabilities = [answer.get("probability") for answer in given]
                columns.append(pl.Series(f"{label}_probability", probabilities))
    return pl.DataFrame(columns)


def _write_submission(path: Path, dataset: Dataset, predictions: pl.DataFrame) -> None:
    """The devkit's format: line M holds the class number of test annotation M."""
    ranks = dataset.rows(TRAIN, VAL).select(*LEVELS, "class_rank").unique(LEVELS)
    answers = predictions.select("id", **{level: f"predicted_{level}" for level in LEVELS})
    answers = answers.join(ranks, LEVELS, "left")
    # A photo that was left out keeps its line, or every later answer would be another photo's.
    listed = pl.DataFrame({"id": dataset.listed_test_ids})
    lines = listed.join(answers, "id", "left", maintain_order="left")["class_rank"].fill_null(1)
    with written_whole(path) as draft:
        np.savetxt(draft, lines, "%d")
    log.info("The test photos have no labels, so there is no accuracy. Wrote %s.", path)
