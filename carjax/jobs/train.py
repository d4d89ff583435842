"""The main job: from a config to a trained, tested and saved model."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from carjax.config import override
from carjax.config.checks import checked
from carjax.config.defaults import default_config
from carjax.config.overrides import flattened
from carjax.config.recipes import RECIPES
from carjax.data.loading import with_splits
from carjax.data.table import TRAIN, VAL, VERIFICATION_TEST, VERIFICATION_TRAIN, Dataset, in_split
from carjax.devices import on_process_zero
from carjax.errors import CarjaxError
from carjax.inference.saved import SavedModel
from carjax.jobs.boxes import load_photos
from carjax.jobs.evaluate import evaluate
from carjax.jobs.outcome import Outcome
from carjax.jobs.parts import PartJob, plan_parts
from carjax.jobs.results import describe_data, write_results
from carjax.jobs.run_folder import (
    METRICS,
    TRAINED_PHOTOS,
    Run,
    claim,
    default_workdir,
    locked,
)
from carjax.jobs.trainer import train_and_test
from carjax.models.backbone import Backbone, Weights, weights_digest
from carjax.models.heads import build_heads
from carjax.models.network import Network
from carjax.models.pretrained import has_weights, load_backbone
from carjax.models.registry import TOYS
from carjax.progress import show_progress
from carjax.storage import remove

log = logging.getLogger(__name__)


def train(
    config: ConfigDict | str, workdir: str | os.PathLike[str] | None = None, lean: bool = False
) -> Run:
    """Trains, or resumes, or returns the results of a run that is already finished.

    Args:
      config: a config, or the name of one as for `--config`.
      workdir: the run's folder. By default one under `runs/`, named by the config.
      lean: keep only the config, the metrics and the trained weights, as a sweep's points do.
    """
    config = checked(config)
    show_progress()
    if config.eval.only:
        return evaluate(config.init_from, config, workdir)
    config = _unfrozen_if_untrained(config)
    workdir = Path(workdir or default_workdir(config)).expanduser().absolute()
    dataset = with_splits(load_photos(config.data), config.data)
    if dataset.rows(TRAIN).is_empty():
        raise CarjaxError(f"There are no training photos in {dataset.root}.")
    describe_data(dataset)
    heads = build_heads(config.heads, dataset.rows(TRAIN, VAL), needed=not config.parts.enabled)
    if "color" in heads and (config.augment.grayscale or config.augment.mixup):
        raise CarjaxError("augment.grayscale and augment.mixup change color. Turn them off.")
    if not config.verifier.enabled:  # Photos that no task needs are not embedded.
        tests_attributes = any(head.attribute for head in heads.values())
        unneeded = [VERIFICATION_TEST] + [VERIFICATION_TRAIN] * (not tests_attributes)
        dataset = dataset.with_table(dataset.table.remove(in_split(*unneeded)))
    earlier = earlier_model(config)
    backbone, weights = starting_backbone(config, earlier)
    backbone.split(weights, config.model.frozen)  # Refuses a wrong name before the folder is made.
    identity = {"data": dataset.content_hash(), "backbone weights": weights_digest(weights)}
    if config.parts.enabled:
        backbone.feature_count(weights)  # Likewise for too small a size.
        finder, detectors = plan_parts(config, dataset, Network(backbone, heads), earlier)
        identity["part detectors"] = weights_digest({"parts": detectors})
    with locked(workdir):
        precision = claim(workdir, config, identity, backbone.precision)
        if (workdir / METRICS).exists():
            log.info("The run in %s is already finished.", workdir)
        else:
            log.info("Training in %s, on %s at %s.", workdir, backbone.name, precision)
            network = Network(replace(backbone, precision=precision), heads)
            if config.parts.enabled:
                finder = replace(finder, backbone=network.backbone)
                job = PartJob(config, workdir, dataset, network, finder, lean)
                outcome = job.run(weights, detectors)
            else:
                outcome = train_and_test(config, workdir, dataset, network, weights, lean)
            on_process_zero(lambda: _save(config, workdir, dataset, outcome, lean))
    return Run.read(workdir)


def _unfrozen_if_untrained(config: ConfigDict) -> ConfigDict:
    """A frozen network with random weights would give random features."""
    model = config.model
    if (
        config.init_from
        or _is_published(config)
        or model.frozen == "none"
        or model.backbone in TOYS
    ):
        return config
    log.info("%s has no weights to freeze, so it trains as under recipe=finetune.", model.backbone)
    fields, defaults = flattened(config), flattened(default_config())
    unset = {p: v for p, v in RECIPES["finetune"].items() if fields.get(p) == defaults[p]}
    return checked(override(config, unset | {"model.frozen": "none"}))


def _is_published(config: ConfigDict) -> bool:
    """Whether the starting weights can be had again by the backbone's name."""
    return config.model.pretrained and has_weights(config.model.backbone) and not config.init_from


def earlier_model(config: ConfigDict) -> SavedModel | None:
    return SavedModel.load(Path(config.init_from).expanduser()) if config.init_from else None


def starting_backbone(config: ConfigDict, earlier: SavedModel | None) -> tuple[Backbone, Weights]:
    settings = config.model
    if earlier:
        backbone, weights = earlier.network.backbone, earlier.variables.backbone
        if earlier.finder and config.parts.enabled:  # Detectors fit only the maps that they know.
            log.info("Taking the backbone and the part detectors of %s.", config.init_from)
            return backbone, weights
        log.info("Starting from the backbone of %s, with new heads.", config.init_from)
    else:
        backbone, weights = load_backbone(settings.backbone, config.seed, settings.pretrained)
    # What int8 costs is known only for pooled features.
    as_published = _is_published(config) and settings.frozen == "all" and not config.parts.enabled
    backbone = backbone.configured(settings.precision, settings.image_size, as_published)
    return replace(backbone, ellipse=settings.ellipse), weights


def _save(
    config: ConfigDict, workdir: Path, dataset: Dataset, outcome: Outcome, lean: bool
) -> None:
    source = {"dataset": dataset.name, "synthetic": dataset.synthetic, "crop": config.data.crop}
    model = replace(outcome.model, trained_on=source)
    frozen, _ = model.network.backbone.split(model.variables.backbone, config.model.frozen)
    model.save(workdir / "model", frozen if lean and _is_published(config) else None)
    np.save(workdir / TRAINED_PHOTOS, dataset.rows(TRAIN, VAL)["digest"].to_numpy().astype("S"))
    write_results(workdir, dataset, outcome, config, lean)
    if lean:
        remove(workdir / "checkpoints")
