"""What a run says about its data, and the files of results that it leaves."""

import logging
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.data.part_boxes import photo_extents
from carjax.data.sources import SYNTHETIC_NOTICE, stanford
from carjax.data.splits import twins_across_splits
from carjax.data.table import BOX, LEVELS, TEST, TRAIN, VAL, Dataset
from carjax.devices import on_process_zero
from carjax.errors import CarjaxError
from carjax.experiment import Experiment
from carjax.models.network import Network
from carjax.models.saved import SavedModel
from carjax.models.sizes import parameter_count
from carjax.parts.metrics import MODES
from carjax.report.predictions import FOLDER, SavedPredictions
from carjax.report.summary import METRICS, REPORT
from carjax.report.tables import distinct_names, write_csv
from carjax.storage import atomic_write, write_json
from carjax.training.task import Outcome

log = logging.getLogger(__name__)


def describe_data(dataset: Dataset) -> None:
    sizes = ", ".join(f"{count:,} {split}" for split, count in dataset.split_sizes().items())
    log.info("Data: %s, %s split: %s.", dataset.name, dataset.split_name, sizes)
    if twins := twins_across_splits(dataset.table):
        log.warning(
            "Held-out photos with a copy, or the same vehicle, among the training photos: %d."
            " The data's own split is kept. `carjax audit` lists them.",
            twins,
        )


def write_results(
    workdir: Path,
    experiment: Experiment,
    outcome: Outcome,
    versions: Mapping[str, Any],
    per_example: bool = True,
) -> None:
    """Writes the predictions, and then metrics.json, which marks the run as finished."""
    dataset, model, histories = experiment.dataset, outcome.model, outcome.histories
    test = dataset.rows(TEST)
    submits = dataset.name == stanford.NAME and len(test) and not test["model"].count()
    if per_example or submits:
        tested = _gather_predictions(experiment, outcome)
        table = _predictions(dataset, model.network, tested)
        if submits and "predicted_year" in table.columns:
            _write_submission(workdir / "submission.txt", dataset, table)
        if per_example:
            write_csv(workdir / "predictions.csv", table.drop("id"))
            tested.save(workdir)
    about_data = dataset.summary() | {"twins_across_splits": twins_across_splits(dataset.table)}
    summary = {
        "dataset": about_data | ({"notice": SYNTHETIC_NOTICE} if dataset.synthetic else {}),
        "metrics": outcome.figures,
        "lower_is_better": outcome.lower_is_better,
        "history": [entry for history in histories for entry in history.validations],
        "losses": {
            phase: means for history in histories for phase, means in history.losses.items()
        },
        "backbone": model.network.backbone.name,
        "parameters": parameter_count(model.variables.backbone),
        "precision": model.network.backbone.precision,
        "hardware": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "versions": {package: version(package) for package in ("carjax", "jax", "flax")},
        **versions,
    }
    write_json(workdir / METRICS, summary)


def write_report(workdir: Path, config: ConfigDict, model: SavedModel | None) -> None:
    """Writes report.html if it is wanted and missing. A bug in a plot leaves the run finished."""

    def write() -> None:
        if not config.eval.report or (workdir / REPORT).exists() or not (workdir / FOLDER).is_dir():
            return
        from carjax.report.report import Report  # Sweeps do without Matplotlib's start.

        log.info("Writing the report.")
        try:
            Report(workdir, model=model).write()
        except CarjaxError:
            raise
        except Exception:
            log.exception("The run is finished and saved, but its report could not be drawn.")

    on_process_zero(write)


def _gather_predictions(experiment: Experiment, outcome: Outcome) -> SavedPredictions:
    dataset, parts = experiment.dataset, outcome.model.parts
    about: dict[str, Any] = {"root": str(dataset.root), "margin": outcome.model.margin}
    if parts:
        mode = MODES[experiment.config.parts.given_box]
        about["part_metric"] = f"{mode}{parts.settings['constraint']}/pcp"
        dataset = dataset.with_table(dataset.table.with_columns(**dict.fromkeys(BOX, None)))
    tables = [table for make in outcome.test.tables for table in make().items()]
    return SavedPredictions.gather(dataset, tables, outcome.test_embeddings, about)


def _predictions(dataset: Dataset, network: Network, tested: SavedPredictions) -> pl.DataFrame:
    """Returns a row for each test photo: each label beside its prediction, and any parts' boxes."""
    table = dataset.rows(TEST)
    columns = [table["id"], tested.photos["image"].head(len(table))]
    for head in network.heads.values():
        for name in head.answer_names:
            answers = tested.answers.filter(pl.col("row") < len(table), name=name).sort("row")
            if len(answers) < len(table):  # Its evaluator was left out of the config.
                continue
            columns += [table[name]] if name in table.columns else []
            predicted = answers["value" if answers["value"].count() else "label"]
            columns.append(predicted.alias(f"predicted_{name}"))
            if head.has_logits:
                columns.append(answers["probability"].alias(f"{name}_probability"))
    extents = photo_extents(dataset.with_table(table)) if len(tested.parts) else None
    for (name,), found in tested.parts.group_by("name", maintain_order=True):
        boxes = (found.select(BOX).to_numpy() * extents).round(1)
        for edge, values in zip(BOX, boxes.T, strict=True):
            columns.append(pl.Series(f"{name}_{edge}", values, nan_to_null=True))
        columns.append(found["score"].round(4).alias(f"{name}_score"))
    names = distinct_names(column.name for column in columns)
    return pl.DataFrame(dict(zip(names, columns, strict=True)))


def _write_submission(path: Path, dataset: Dataset, predictions: pl.DataFrame) -> None:
    """Writes the devkit's format: line M holds the class number of test annotation M."""
    ranks = dataset.rows(TRAIN, VAL).select(*LEVELS, "class_rank").unique(LEVELS)
    answers = predictions.select("id", **{level: f"predicted_{level}" for level in LEVELS})
    answers = answers.join(ranks, LEVELS, "left")
    # A photo that was left out keeps its line, or every later answer would be another photo's.
    listed = pl.DataFrame({"id": dataset.listed_test_ids})
    lines = listed.join(answers, "id", "left", maintain_order="left")["class_rank"].fill_null(1)
    with atomic_write(path) as draft:
        np.savetxt(draft, lines, "%d")
    log.info("The test photos have no labels, so there is no accuracy. Wrote %s.", path)
