"""What a run says about its data, and the files of results that it leaves."""

import logging
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.data.part_boxes import photo_extents
from carjax.data.sources import SYNTHETIC_NOTICE, stanford
from carjax.data.table import BOX, LEVELS, TEST, TRAIN, VAL, Dataset
from carjax.evaluators.verification_plan import NoVerifier, Verification
from carjax.jobs.evidence import gather_evidence
from carjax.jobs.outcome import Outcome
from carjax.jobs.run_folder import METRICS
from carjax.models.network import Network
from carjax.models.sizes import parameter_count
from carjax.report.evidence import Evidence
from carjax.report.tables import write_csv
from carjax.storage import atomic_write, write_json

log = logging.getLogger(__name__)


def describe_data(dataset: Dataset) -> None:
    sizes = ", ".join(f"{count:,} {split}" for split, count in dataset.split_sizes().items())
    log.info("Data: %s, %s split: %s.", dataset.name, dataset.split_name, sizes)
    trained = dataset.rows(TRAIN, VAL)["digest"].implode()
    if copies := dataset.rows(TEST)["digest"].is_in(trained).sum():
        log.warning(
            "Test photos that are copies of training photos: %d. See `carjax audit`.", copies
        )


def plan_verification(
    dataset: Dataset, config: ConfigDict, tuned_on: np.ndarray, dimensions: int
) -> tuple[Verification | None, str | None]:
    """The plan, or the reason why there is none."""
    try:
        verification = Verification.plan(dataset, config, tuned_on, dimensions)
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
    submits = results and dataset.name == stanford.NAME and len(test) and not test["model"].count()
    if submits or not lean:
        evidence = gather_evidence(dataset, outcome, config)
        predictions = _predictions(dataset, network, evidence)
    if submits:
        _write_submission(workdir / "submission.txt", dataset, predictions)
    if not lean:
        write_csv(workdir / "predictions.csv", predictions.drop("id"))
        evidence.save(workdir)
        if config.eval.report:
            from carjax.jobs.report import Report  # Sweeps do without Matplotlib's start.

            log.info("Writing the report.")
            Report(workdir, summary=summary, model=model).write()
    write_json(workdir / METRICS, summary)


def _predictions(dataset: Dataset, network: Network, evidence: Evidence) -> pl.DataFrame:
    """A row for each test photo: each label beside what was predicted for it, and any parts."""
    table, tested = dataset.rows(TEST), pl.col("row") < len(dataset.rows(TEST))
    columns = [table["id"], evidence.photos["image"].head(len(table))]
    for head in network.heads.values():
        for name in head.answer_names:
            answers = evidence.answers.filter(tested, name=name)
            columns += [table[name]] if name in table.columns else []
            predicted = answers["value" if answers["value"].count() else "label"]
            columns.append(predicted.alias(f"predicted_{name}"))
            if head.has_logits:
                columns.append(answers["probability"].alias(f"{name}_probability"))
    extents = photo_extents(dataset.with_table(table)) if len(evidence.parts) else None
    for (name,), found in evidence.parts.group_by("name", maintain_order=True):
        boxes = (found.select(BOX).to_numpy() * extents).round(1)
        columns += [
            pl.Series(f"{name}_{e}", v, nan_to_null=True) for e, v in zip(BOX, boxes.T, strict=True)
        ]
        columns.append(found["score"].round(4).alias(f"{name}_score"))
    return pl.DataFrame(columns)


def _write_submission(path: Path, dataset: Dataset, predictions: pl.DataFrame) -> None:
    """The devkit's format: line M holds the class number of test annotation M."""
    ranks = dataset.rows(TRAIN, VAL).select(*LEVELS, "class_rank").unique(LEVELS)
    answers = predictions.select("id", **{level: f"predicted_{level}" for level in LEVELS})
    answers = answers.join(ranks, LEVELS, "left")
    # A photo that was left out keeps its line, or every later answer would be another photo's.
    listed = pl.DataFrame({"id": dataset.listed_test_ids})
    lines = listed.join(answers, "id", "left", maintain_order="left")["class_rank"].fill_null(1)
    with atomic_write(path) as draft:
        np.savetxt(draft, lines, "%d")
    log.info("The test photos have no labels, so there is no accuracy. Wrote %s.", path)
