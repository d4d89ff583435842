"""What every job starts from: a config, a backbone, the photos already seen, and its code."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from carjax.config.building import apply_recipe, is_assigned
from carjax.config.checks import checked
from carjax.config.recipes import RECIPES
from carjax.data.sources import SOURCES
from carjax.errors import CarjaxError
from carjax.evaluators import EVALUATORS
from carjax.experiment import component_settings
from carjax.jobs.run_folder import CONFIG, TRAINED_PHOTOS, TUNED_PHOTOS
from carjax.models.backbone import PROJECTION, Backbone, Weights
from carjax.models.network import Network
from carjax.models.pretrained import has_weights, load_backbone
from carjax.models.registry import TOYS
from carjax.models.saved import SavedModel
from carjax.plugins import code_version
from carjax.storage import read_json
from carjax.training.losses import LOSSES

log = logging.getLogger(__name__)


def training_config(config: ConfigDict | str) -> ConfigDict:
    """Returns a checked copy. A backbone with no weights takes the `finetune` recipe's values."""
    config = checked(config)
    if config.train.teacher and "distillation" not in config.losses:
        config.losses = (*config.losses, "distillation")
    for section, names, registry in (
        ("loss", config.losses, LOSSES),
        ("evaluator", config.evaluators, EVALUATORS),
    ):
        for name in names:
            component_settings(registry[name], f"{section}.{name}", config)
    model = config.model
    if model.projection:  # As in any tuned run, the verifier needs photos that are not trained on.
        apply_recipe(config, beneath={"train.refit": False})
    if config.init_from or is_published(config) or model.backbone in TOYS or model.frozen == "none":
        return config
    if model.frozen == "all" and is_assigned(config, "model.frozen"):
        log.warning("%s has no weights, so its frozen features are random.", model.backbone)
        return config
    log.info("%s has no weights to freeze, so it trains as under recipe=finetune.", model.backbone)
    return apply_recipe(config, beneath=RECIPES["finetune"])


def is_published(config: ConfigDict) -> bool:
    """Whether the starting weights can be loaded again by the backbone's name."""
    return config.model.pretrained and has_weights(config.model.backbone) and not config.init_from


def stays_published(config: ConfigDict) -> bool:
    """Whether the heads take the published backbone's own pooled features."""
    changes = config.model.frozen != "all" or config.model.projection or config.parts.enabled
    return is_published(config) and not changes


def earlier_model(config: ConfigDict) -> SavedModel | None:
    return SavedModel.load(Path(config.init_from).expanduser()) if config.init_from else None


def starting_backbone(config: ConfigDict, earlier: SavedModel | None) -> tuple[Backbone, Weights]:
    """Returns the backbone that the config names, or `earlier`'s, as the config sets it up."""
    settings = config.model
    if earlier:
        backbone, weights = earlier.network.backbone, earlier.variables.backbone
        if earlier.parts and config.parts.enabled:  # Detectors fit only the maps that they know.
            log.info("Taking the backbone and the part detectors of %s.", config.init_from)
            return backbone, weights
        log.info("Starting from the backbone of %s, with new heads.", config.init_from)
    else:
        backbone, weights = load_backbone(settings.backbone, config.seed, settings.pretrained)
    backbone = backbone.configured(settings.precision, settings.image_size, stays_published(config))
    if settings.frozen == PROJECTION and backbone.projection != settings.projection:
        raise CarjaxError(
            "model.frozen=projection keeps the trained projection of init_from, so model.projection"
            " should be its width. To train a projection alone, set model.frozen=all."
        )
    backbone = replace(backbone, ellipse=settings.ellipse)
    return backbone.with_projection(settings.projection, weights, config.seed)


def seen_photos(run: str | os.PathLike[str] | None) -> tuple[list[str], list[str]]:
    """Returns the digests of a run's training photos, and of those that tuned its backbone."""
    if run is None:
        return [], []
    given = Path(run).expanduser()
    folder = next((f for f in (given, given.parent) if (f / TRAINED_PHOTOS).exists()), None)
    if folder is None:
        log.warning(
            "%s has no %s, so the photos that it trained on are unknown.", run, TRAINED_PHOTOS
        )
        return [], []
    trained = np.load(folder / TRAINED_PHOTOS).astype(str).tolist()
    if (folder / TUNED_PHOTOS).exists():
        return trained, np.load(folder / TUNED_PHOTOS).astype(str).tolist()
    config = read_json(folder / CONFIG)  # Format 1 has no such file.
    was_tuned = config["model"]["frozen"] != "all" or config["parts"]["enabled"]
    return trained, trained if was_tuned else []


def code_of(config: ConfigDict, network: Network) -> dict[str, Any]:
    """Returns the version of carjax, and of the plugins that this run uses."""
    return code_version(
        [
            SOURCES[config.data.source],
            type(network.backbone.architecture),
            *map(type, network.heads.values()),
            *(LOSSES[name] for name in config.losses),
            *(EVALUATORS[name] for name in config.evaluators),
        ]
    )
