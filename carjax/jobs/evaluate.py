"""Tests a saved model, or the zero-shot recognizer, on any data set."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.cluster import supervised
from carjax.config.building import is_assigned
from carjax.config.checks import checked
from carjax.data.loading import load_dataset
from carjax.data.splits import with_unseen_models
from carjax.data.table import TEST, TRAIN, VAL, Dataset, in_split
from carjax.data.taxonomy import Taxonomy
from carjax.devices import on_process_zero
from carjax.errors import CarjaxError
from carjax.evaluators import Evaluators
from carjax.evaluators.evaluator import Predict
from carjax.experiment import Experiment
from carjax.feature_store import checksum
from carjax.inference.zero_shot import zero_shot_model
from carjax.jobs import setup
from carjax.jobs.boxes import with_detected_boxes
from carjax.jobs.results import describe_data, write_report, write_results
from carjax.jobs.run_folder import METRICS, Run, check_identity, default_workdir, locked
from carjax.models.features import cached_features
from carjax.models.heads import Tree
from carjax.models.network import Network
from carjax.models.saved import SavedModel
from carjax.parts.task import evaluate_part_model
from carjax.training.classification import evaluate_model
from carjax.training.task import Outcome

log = logging.getLogger(__name__)


@supervised()
def evaluate(
    run: str | os.PathLike[str] | None,
    config: ConfigDict | str,
    workdir: str | os.PathLike[str] | None = None,
) -> Run:
    """Tests a run on the config's data, with the run's own network and preprocessing.

    With None for the run, it tests the config's backbone zero-shot, given the data's class names.
    """
    config = checked(config)
    model = None if run is None else _saved_model(Path(run).expanduser(), config)
    trained, tuned = setup.seen_photos(run)
    dataset = with_detected_boxes(load_dataset(config.data), config.data)
    model = model or _zero_shot(dataset, config)
    if config.model.cascade or is_assigned(config, "model.cascade"):
        model = model.with_cascade(config.model.cascade)
    dataset = _test_data(dataset, config, model.network, trained)
    describe_data(dataset)
    backbone, digest = model.network.backbone, checksum(model.arrays())
    workdir = Path(workdir or default_workdir(config, "eval", digest[:8])).expanduser().absolute()
    if (workdir / "checkpoints").exists() or (workdir / "model").exists():
        raise CarjaxError(f"{workdir} holds a training run. Give the evaluation its own --workdir.")
    width, tuned_on = (
        backbone.feature_count(model.variables.backbone),
        dataset.table["digest"].is_in(tuned),
    )
    experiment = Experiment(config, dataset, model.network, width, tuned_on.to_numpy())
    code = setup.code_of(config, model.network)
    contents = {"data": dataset.content_hash(), "model weights": digest}
    notes = {"precision": backbone.precision, "code": code}
    with locked(workdir):
        on_process_zero(lambda: check_identity(workdir, config, contents, notes))
        if not (workdir / METRICS).exists():
            outcome = (evaluate_part_model if model.parts else _test)(model, experiment)
            on_process_zero(lambda: write_results(workdir, experiment, outcome, {"code": code}))
        write_report(workdir, config, model)
    return Run.read(workdir, code)


def _saved_model(run: Path, config: ConfigDict) -> SavedModel:
    model = SavedModel.load(run)
    if config.data.crop == "box" and not is_assigned(config, "data.crop"):
        config.data.crop = model.trained_on["crop"]
    precision = config.model.precision
    return model.with_precision(None if precision == "auto" else precision)


def _zero_shot(dataset: Dataset, config: ConfigDict) -> SavedModel:
    table, settings = dataset.rows(TRAIN, VAL, TEST), config.model
    leaves, colors = Taxonomy.from_table(table).leaves, table["color"].drop_nulls().unique().sort()
    if len(leaves) < 2 and len(colors) < 2:
        raise CarjaxError(f"{dataset.root} has no classes or colors to test zero-shot.")
    model, _ = zero_shot_model(settings.backbone, settings.precision, leaves, colors.to_list())
    return replace(model, margin=config.data.margin)


def _test_data(
    dataset: Dataset, config: ConfigDict, network: Network, trained: list[str]
) -> Dataset:
    """Keeps the test and verification photos, without those that the run was trained on."""
    dataset = with_unseen_models(dataset, config.data)
    table, seen = dataset.table, pl.col("digest").is_in(trained)
    if TEST not in table["split"]:
        log.info("The data has no test split, so every photo not trained on is tested.")
        new = in_split(TRAIN, VAL) & ~seen.any().over("group")
        table = table.with_columns(split=pl.when(new).then(pl.lit(TEST)).otherwise("split"))
    table = table.remove(in_split(TRAIN, VAL))
    if count := len(table.filter(seen)):
        log.warning("Photos left out, since the run was trained on them: %d.", count)
        table, dataset = table.remove(seen), replace(dataset, split_name="unofficial")
    unknown = _is_of_unknown_model(table, network)
    if unknown.any() and config.eval.known_models_only:
        log.info("Test photos left out, as their models are unknown: %d.", unknown.sum())
        table, dataset = table.filter(~unknown), replace(dataset, split_name="unofficial")
    elif unknown.any():
        log.warning(
            "%d test photos are of models that the run does not know, and count as wrong."
            " --config.eval.known_models_only=true leaves them out.",
            unknown.sum(),
        )
    if table.is_empty():
        raise CarjaxError(f"{dataset.root} has no photo to test that the run was not trained on.")
    return dataset.with_table(table)


def _is_of_unknown_model(table: pl.DataFrame, network: Network) -> np.ndarray:
    for head in network.heads.values():
        if isinstance(head, Tree) and (models := head.class_names.get("model")):
            return (head.encode(table)["model"] >= len(models)) & (
                table["split"] == TEST
            ).to_numpy()
    return np.zeros(len(table), bool)


def _test(model: SavedModel, experiment: Experiment) -> Outcome:
    backbone, weights, table = (
        model.network.backbone,
        model.variables.backbone,
        experiment.dataset.table,
    )
    features = cached_features(backbone, weights, model.margin, table, experiment.config)
    predict = Predict(
        experiment, model.variables, features.load, TEST, {"verifier": model.verifier}
    )
    return evaluate_model(model, Evaluators(experiment), predict)
