"""A saved model that names its frozen backbone on the Hub, and does not copy it."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from carjax.feature_store import checksum
from carjax.models.backbone import Weights
from carjax.models.hub import HUB_ID, public_name
from carjax.models.pretrained import load_backbone
from carjax.models.saved import SavedModel

log = logging.getLogger(__name__)


def write_small_form(model: SavedModel, folder: Path) -> dict[str, Any]:
    """Writes the model's two files into `folder`, and returns what the manifest records."""
    backbone, borrowed = model.network.backbone, _published_stages(model)
    if not borrowed:
        log.info("The backbone is copied too, since the Hub does not have these weights.")
    backbone = replace(backbone, name=public_name(backbone.name))
    saved = folder / "model"
    replace(model, network=replace(model.network, backbone=backbone)).save(saved, borrowed)
    for file in list(saved.iterdir()):
        file.replace(folder / file.name)
    saved.rmdir()
    return {"stages_from_the_hub": list(borrowed)}


def _published_stages(model: SavedModel) -> Weights:
    """Returns the stages whose weights are still the ones that anyone can download."""
    name = model.network.backbone.name
    if not HUB_ID.fullmatch(name):
        return {}
    published = load_backbone(name)[1]
    return {
        stage: weights
        for stage, weights in model.variables.backbone.items()
        if weights and checksum(weights) == checksum(published.get(stage, {}))
    }
