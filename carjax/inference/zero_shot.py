"""A recognizer that needs no training: its heads' weights are the features of names."""

import os
from collections.abc import Sequence

import numpy as np

from carjax.config.defaults import DEFAULT_MARGIN
from carjax.data.sources.car_names import parse_labels
from carjax.data.taxonomy import ClassPath
from carjax.errors import CarjaxError
from carjax.inference.catalog import load_catalog
from carjax.inference.saved import SavedModel
from carjax.models.heads import Categorical, Head, Tree
from carjax.models.network import Network, Variables
from carjax.models.pretrained import load_backbone
from carjax.models.scaler import Scaler
from carjax.models.text import TextTower

COLORS = "black white silver gray red orange yellow green blue purple pink brown beige".split()  # noqa: SIM905
TYPES = (
    "sedan",
    "hatchback",
    "SUV",
    "coupe",
    "convertible",
    "station wagon",
    "pickup truck",
    "minivan",
    "van",
)


def zero_shot_model(
    backbone_name: str, labels: str | os.PathLike[str] | Sequence[str] | None, precision: str
) -> SavedModel:
    leaves: list[ClassPath]
    if labels is None:
        leaves = [(entry.make, entry.model, None) for entry in load_catalog()]
    else:
        leaves = parse_labels(labels, {entry.make for entry in load_catalog()})
    backbone, weights = load_backbone(backbone_name)
    backbone = backbone.configured(precision)
    if (tower := TextTower.of(backbone)) is None:
        raise CarjaxError(f"{backbone_name} has no text tower. Use a SigLIP checkpoint, or --run.")
    heads: dict[str, Head] = {
        "tree": Tree("tree", tuple(leaves), "flat"),
        "color": Categorical("color", COLORS),
        "type": Categorical("type", TYPES, attribute=True),
    }
    tower.embed([text for head in heads.values() for text in head.prompts() if text])  # In one go.
    layers = {
        name: {"kernel": tower.classifier(head.prompts()), "bias": np.float32(0)}
        for name, head in heads.items()
    }
    variables = Variables(
        weights, dict.fromkeys(heads, Scaler(np.float32(0), np.float32(1))), layers
    )
    reason = "it is zero-shot, and a verifier is trained. Give a run"
    return SavedModel(Network(backbone, heads), variables, DEFAULT_MARGIN, why_no_verifier=reason)
