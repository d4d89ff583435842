"""The main job: from a config to a trained, tested and saved model."""

import logging
import os
from collections.abc import Collection
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax import migrations
from carjax.cluster import supervised
from carjax.config import override
from carjax.config.effects import refuse_unused, unused_settings
from carjax.data import unlabelled
from carjax.data.loading import load_dataset
from carjax.data.splits import with_splits
from carjax.data.table import (
    TEST,
    TRAIN,
    VAL,
    VERIFICATION_TEST,
    VERIFICATION_TRAIN,
    Dataset,
    in_split,
)
from carjax.devices import on_process_zero
from carjax.errors import CarjaxError
from carjax.experiment import Experiment
from carjax.feature_store import checksum
from carjax.inference.zero_shot import with_appearance_heads, with_catalog
from carjax.jobs import setup
from carjax.jobs.boxes import has_whole_photos, small_car_size, with_detected_boxes
from carjax.jobs.evaluate import evaluate
from carjax.jobs.results import describe_data, write_report, write_results
from carjax.jobs.run_folder import (
    METRICS,
    TRAINED_PHOTOS,
    TUNED_PHOTOS,
    Run,
    check_identity,
    default_workdir,
    former_settings,
    locked,
    read_identity,
)
from carjax.jobs.teacher import load_teacher, teachers_classifiers, with_unlabelled
from carjax.jobs.unused import data_rules, loss_rules
from carjax.models.cascade import require_coarse_pass
from carjax.models.heads import Head, build_heads
from carjax.models.network import Network
from carjax.models.text import TextTower
from carjax.parts.model import PartWeights
from carjax.parts.task import PartsTask
from carjax.storage import atomic_write, remove
from carjax.training.classification import ClassificationTask
from carjax.training.task import Outcome
from carjax.training.trainer import Trainer
from carjax.training.writers import Callback, MetricWriter

log = logging.getLogger(__name__)


@supervised()
def train(
    config: ConfigDict | str,
    workdir: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
) -> Run:
    """Trains, or resumes, or returns the results of a run that is already finished.

    Args:
      config: a config, or the name of one as for `--config`.
      workdir: the run's folder. By default one under `runs/`, named by the config.
      callback: called with a step and a dict of metrics, for all that TensorBoard is sent.
    """
    config = setup.training_config(config)
    if config.eval.only:
        return evaluate(config.init_from, config, workdir)
    folder = Path(workdir or default_workdir(config)).expanduser().absolute()
    if read_identity(folder) is None:
        refuse_unused(unused_settings(config))
    return TrainingJob(config, folder).run(callback)


class TrainingJob:
    """Everything that a run needs, loaded and checked before its folder is touched.

    A sweep's point names the `swept` fields. It keeps only its config, metrics and trained weights.
    """

    def __init__(
        self, config: ConfigDict, workdir: Path, swept: Collection[str] | None = None
    ) -> None:
        self.config, self.workdir, self._is_point = config, workdir, swept is not None
        self._began = read_identity(workdir) or {}
        self._is_format_1 = self._began.get("format_version") == 1
        if self._began:
            override(config, former_settings(self._began, config))
        self._earlier = earlier = setup.earlier_model(config)
        teacher = load_teacher(config)
        # A teacher passes on what it learned from any photo, even through a frozen backbone.
        taught = setup.seen_photos(config.train.teacher)[0]
        self._inherited = [*setup.seen_photos(config.init_from)[1], *taught]
        dataset, own_splits = self._load_data()
        if teacher and config.data.source == unlabelled.SOURCE:
            heads = teachers_classifiers(teacher, config.heads)
        else:
            heads = _build_heads(config, dataset)
        dataset = _without_unneeded_photos(config, dataset, heads)
        backbone, self._weights = setup.starting_backbone(config, earlier)
        # A resumed run keeps its precision, on any hardware.
        backbone = replace(backbone, precision=self._began.get("precision", backbone.precision))
        if config.model.cascade:
            require_coarse_pass(backbone, setup.stays_published(config))
        tunes = bool(backbone.split(self._weights, config.model.frozen)[1])
        learns = tunes or (config.parts.enabled and not (earlier and earlier.parts))
        trained = in_split(TRAIN, VAL) if config.train.refit and tunes else in_split(TRAIN)
        tuned_on = dataset.table.select(
            pl.col("digest").is_in(self._inherited) | (trained & learns)
        )
        self.experiment = experiment = Experiment(
            config,
            dataset,
            Network(backbone, heads),
            backbone.feature_count(self._weights),
            tuned_on.to_series().to_numpy(),
            features_are_fixed=not tunes,
            teacher=teacher,
        )
        # The text tower matches only the image tower that it was published with.
        self._tower = tower = TextTower.of(backbone) if setup.is_published(config) else None
        if not self._began:
            rules = [
                *data_rules(experiment, own_splits, bool(tower), earlier),
                *loss_rules(experiment),
            ]
            unused = unused_settings(config, rules)
            refuse_unused({p: why for p, why in unused.items() if swept is None or p in swept})
        self._task: ClassificationTask | PartsTask = (
            PartsTask(experiment, self._weights, tower, earlier)
            if config.parts.enabled
            else ClassificationTask(experiment, self._weights, tower)
        )

    def run(self, callback: Callback | None = None) -> Run:
        workdir, backbone = self.workdir, self.experiment.network.backbone
        code = setup.code_of(self.config, self.experiment.network)
        notes, contents = {"precision": backbone.precision, "code": code}, self._contents()
        with locked(workdir):
            on_process_zero(lambda: check_identity(workdir, self.config, contents, notes))
            if (workdir / METRICS).exists():
                log.info("The run in %s is already finished.", workdir)
                model = None
            else:
                log.info("Training in %s, on %s at %s.", workdir, backbone.name, backbone.precision)
                with closing(MetricWriter(None if self._is_point else workdir, callback)) as writer:
                    outcome = self._task.run(Trainer(workdir, writer))
                model = outcome.model
                on_process_zero(lambda: self._save(outcome, code))
            write_report(workdir, self.config, model)
        return Run.read(workdir, code)

    def _load_data(self) -> tuple[Dataset, set[str]]:
        """Returns the data with all its splits, and the names of those that it came with."""
        config, dataset = self.config, load_dataset(self.config.data)
        own_splits, seed = set(dataset.split_sizes()), config.seed
        if self._is_format_1:  # Its splits grouped only identical files, and ignored `seed`.
            dataset, seed = dataset.with_table(dataset.table.with_columns(group="digest")), 0
        dataset = with_detected_boxes(dataset, config.data)
        if config.data.source != unlabelled.SOURCE:  # Without labels there is nothing to test.
            dataset = with_splits(dataset, config.data, seed)
        seen = in_split(TEST) & pl.col("digest").is_in(self._inherited).any().over("group")
        if (count := len(dataset.table.filter(seen))) and TEST in own_splits:
            log.warning("Test photos that init_from or the teacher has learned from: %d.", count)
        elif count and not self._is_format_1:
            log.info("Photos kept for training, since an earlier run learned from them: %d.", count)
            split = pl.when(seen).then(pl.lit(TRAIN)).otherwise("split")
            dataset = dataset.with_table(dataset.table.with_columns(split=split))
        if dataset.rows(TRAIN).is_empty():
            raise CarjaxError(f"There are no training photos in {dataset.root}.")
        dataset = with_unlabelled(dataset, config.data)
        describe_data(dataset)
        return dataset, own_splits

    def _contents(self) -> dict[str, str]:
        """Returns the hashes that a later launch in this folder must match."""
        digest = migrations.format_1_digest if self._is_format_1 else checksum
        contents = {"data": self.experiment.dataset.content_hash()}
        contents["backbone weights"] = digest(self._weights)
        if teacher := self.experiment.teacher:
            contents["teacher"] = checksum(teacher.variables)
        if self.config.parts.enabled:
            parts = self._earlier and self._earlier.parts
            contents["part detectors"] = digest(parts and PartWeights.from_dict(parts.arrays))
        return contents

    def _save(self, outcome: Outcome, code: dict[str, Any]) -> None:
        config, dataset, model = self.config, self.experiment.dataset, outcome.model
        published = setup.stays_published(config)
        trained_on = {
            "dataset": dataset.name,
            "synthetic": dataset.synthetic,
            "heads": list(model.network.heads),
            "crop": config.data.crop,
            "whole_photos": has_whole_photos(dataset),
            "small_car_size": small_car_size(dataset),
            "published": published,
            "auto_precision": model.network.backbone.configured("auto", None, published).precision,
        }
        frozen, _ = model.network.backbone.split(model.variables.backbone, config.model.frozen)
        borrowed = frozen if self._is_point and setup.is_published(config) else None
        model = replace(model, trained_on=trained_on)
        # Drawn cars are in no catalog, and a sweep's points are only compared.
        is_for_use = config.model.catalog and not dataset.synthetic and not self._is_point
        if self._tower and published and is_for_use:
            model = with_appearance_heads(model, self._tower)
            model = with_catalog(model, self._tower, outcome.train_embeddings)
        model.save(self.workdir / "model", borrowed)
        for name, rows in (
            (TRAINED_PHOTOS, dataset.rows(TRAIN, VAL)),
            (TUNED_PHOTOS, dataset.table.filter(self.experiment.tuned_on)),
        ):
            with atomic_write(self.workdir / name) as draft, draft.open("wb") as file:
                np.save(file, np.array(sorted({*rows["digest"], *self._inherited}), "S"))
        versions = {"code": code, "began_with": self._began.get("code") if self._began else code}
        write_results(self.workdir, self.experiment, outcome, versions, not self._is_point)
        if self._is_point:
            remove(self.workdir / "checkpoints")


def _build_heads(config: ConfigDict, dataset: Dataset) -> dict[str, Head]:
    heads = build_heads(config.heads, dataset.rows(TRAIN, VAL), needed=not config.parts.enabled)
    if "viewpoint" in heads and heads["viewpoint"].width == 1:  # It would give that to any photo.
        del heads["viewpoint"]
    if "color" in heads and (config.augment.grayscale or config.augment.mixup):
        raise CarjaxError("augment.grayscale and augment.mixup change color. Turn them off.")
    classes = [max(head.class_names.values(), key=len, default=None) for head in heads.values()]
    if classes and all(names and len(names) == 1 for names in classes) and not config.parts.enabled:
        raise CarjaxError(
            f"The training photos in {dataset.root} have only one class, {classes[0][0]!r}, so"  # type: ignore[index]
            " there is nothing to tell apart. Training needs at least two."
        )
    return heads


def _without_unneeded_photos(
    config: ConfigDict, dataset: Dataset, heads: dict[str, Head]
) -> Dataset:
    """Drops the verification photos if nothing will look at them, so that none is embedded."""
    if config.verifier.enabled or set(config.evaluators) - {
        "classification",
        "attributes",
        "verification",
    }:
        return dataset
    tests_attributes = any(head.attribute for head in heads.values())
    unneeded = [VERIFICATION_TEST] if tests_attributes else [VERIFICATION_TEST, VERIFICATION_TRAIN]
    return dataset.with_table(dataset.table.remove(in_split(*unneeded)))
