"""Tests a saved model on a data set, which need not be the one that it was trained on."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.config.checks import checked
from carjax.data.splits import set_models_aside
from carjax.data.table import TEST, TRAIN, VAL, VERIFICATION_TRAIN, Dataset, in_split
from carjax.devices import Devices, on_process_zero
from carjax.errors import CarjaxError
from carjax.evaluators.examiner import Examiner
from carjax.evaluators.loop import Passes
from carjax.evaluators.roles import Roles
from carjax.evaluators.verification_plan import Verification
from carjax.inference.saved import SavedModel
from carjax.jobs.boxes import load_photos
from carjax.jobs.outcome import Outcome
from carjax.jobs.part_examiner import PartExaminer
from carjax.jobs.results import describe_data, plan_verification, write_results
from carjax.jobs.run_folder import (
    METRICS,
    TRAINED_PHOTOS,
    Run,
    claim,
    default_workdir,
    locked,
)
from carjax.models.backbone import weights_digest
from carjax.models.heads.tree import Tree
from carjax.models.network import Network
from carjax.progress import show_progress
from carjax.training.feature_cache import Features, cached_features

log = logging.getLogger(__name__)


def evaluate(
    run: str | os.PathLike[str],
    config: ConfigDict | str,
    workdir: str | os.PathLike[str] | None = None,
) -> Run:
    """The config says what to test on. The network and its preprocessing are the run's own."""
    config = checked(config)
    show_progress()
    run = Path(run).expanduser()
    model = SavedModel.load(run)
    if config.data.crop == "box":  # The default gives way to how the run itself was cropped.
        config.data.crop = model.trained_on["crop"]
    digest = weights_digest(model.variables._asdict() | {"parts": model.parts})
    workdir = Path(workdir or default_workdir(config, "eval", digest[:8])).expanduser().absolute()
    dataset = _test_data(config, model.network, _trained_digests(run))
    describe_data(dataset)
    if (workdir / "checkpoints").exists():
        raise CarjaxError(f"{workdir} holds a training run. Give the evaluation its own --workdir.")
    with locked(workdir):
        identity = {"data": dataset.content_hash(), "model weights": digest}
        claim(workdir, config, identity, model.network.backbone.precision)
        if not (workdir / METRICS).exists():
            outcome = (_test_parts if model.finder else _test)(model, dataset, config)
            on_process_zero(lambda: write_results(workdir, dataset, outcome, config, lean=False))
    return Run.read(workdir)


def _trained_digests(run: Path) -> list[str]:
    for file in (run / TRAINED_PHOTOS, run.parent / TRAINED_PHOTOS):
        if file.exists():
            return np.load(file).astype(str).tolist()
    log.warning("%s has no %s, so photos that it trained on cannot be told.", run, TRAINED_PHOTOS)
    return []


def _test_data(config: ConfigDict, network: Network, trained: list[str]) -> Dataset:
    dataset = load_photos(config.data)
    if config.data.set_aside:
        dataset = set_models_aside(dataset, config.data.set_aside, config.data.split_seed)
    table, seen = dataset.table, pl.col("digest").is_in(trained)
    if TEST not in table["split"]:
        log.info("The data has no test split, so every photo not trained on is tested.")
        new = in_split(TRAIN, VAL) & ~seen
        table = table.with_columns(split=pl.when(new).then(pl.lit(TEST)).otherwise("split"))
    elif copies := len(table.filter(in_split(TEST), seen)):
        log.warning("Test photos that the run was trained on: %d.", copies)
    table = table.remove(in_split(TRAIN, VAL))
    strangers = _of_unknown_models(table, network)
    if strangers.any() and config.eval.known_models_only:
        log.info("Test photos left out, as their models are unknown: %d.", strangers.sum())
        table, dataset = table.filter(~strangers), replace(dataset, split_name="unofficial")
    elif strangers.any():
        log.warning(
            "%d test photos are of models that the run does not know, and count as wrong."
            " --config.eval.known_models_only=true leaves them out.",
            strangers.sum(),
        )
    if table.is_empty():
        raise CarjaxError(f"{dataset.root} has no photo to test: none is both new and of use.")
    return dataset.with_table(table)


def _of_unknown_models(table: pl.DataFrame, network: Network) -> np.ndarray:
    for head in network.heads.values():
        if isinstance(head, Tree) and (models := head.taxonomy.classes.get("model")):
            return (head.encode(table)["model"] >= len(models)) & (
                table["split"] == TEST
            ).to_numpy()
    return np.zeros(len(table), bool)


def _test(model: SavedModel, dataset: Dataset, config: ConfigDict) -> Outcome:
    backbone, weights = model.network.backbone, model.variables.backbone
    passes = Passes.for_config(config, Devices.dividing())
    verification = None
    if VERIFICATION_TRAIN in dataset.table["split"]:
        verification, _ = plan_verification(
            dataset, config, np.zeros(len(dataset.table), bool), backbone.feature_count(weights)
        )
    features = cached_features(backbone, weights, model.margin, dataset.table, passes)
    return _test_heads(model, dataset, config, features, verification)


def _test_parts(model: SavedModel, dataset: Dataset, config: ConfigDict) -> Outcome:
    assert model.finder is not None
    if not model.network.heads and dataset.parts.is_empty():
        log.warning("The run knows only parts, and this data has none to score them against.")
    examiner = PartExaminer(model.finder, dataset, Passes.for_config(config, Devices.dividing()))
    rows = np.arange(len(dataset.table))
    outcome, features = examiner.examine(model, examiner.pixels(), rows, config.parts.given_box)
    if not model.network.heads:
        return outcome
    features = replace(features, distinct=model.finder.weighted(features.distinct))
    tested = _test_heads(model, dataset, config, features, None)
    return replace(outcome, scores=outcome.scores | tested.scores, results=tested.results)


def _test_heads(
    model: SavedModel,
    dataset: Dataset,
    config: ConfigDict,
    features: Features,
    verification: Verification | None,
) -> Outcome:
    passes = Passes.for_config(config, Devices.dividing())
    roles = Roles.of(dataset.table, config.data.split_seed)
    examiner = Examiner(model.network, dataset, roles, verification, features, passes)
    results = examiner.test(passes.devices.replicate(model.variables._replace(backbone={})))
    return Outcome(model, results.metrics, results)
