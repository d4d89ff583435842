"""A recognizer that needs no training: its heads' weights are the features of names."""

import os
from collections.abc import Sequence

import numpy as np

from carjax.config.defaults import DEFAULT_MARGIN
from carjax.data.sources.car_names import parse_labels
from carjax.data.taxonomy import ClassPath
from carjax.errors import CarjaxError
from carjax.inference.catalog import load_catalog
from carjax.models.heads import Categorical, Head, Tree
from carjax.models.network import Network, Variables
from carjax.models.pretrained import load_backbone
from carjax.models.saved import SavedModel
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


def zero_shot_classes(labels: str | os.PathLike[str] | Sequence[str] | None) -> list[ClassPath]:
    """Returns the classes that a user's labels name, or else the catalog's."""
    if labels is None:
        return [(entry.make, entry.model, None) for entry in load_catalog()]
    return parse_labels(labels, {entry.make for entry in load_catalog()})


def zero_shot_model(
    backbone_name: str,
    precision: str,
    leaves: Sequence[ClassPath],
    colors: Sequence[str] = COLORS,
    types: Sequence[str] = TYPES,
) -> SavedModel:
    backbone, weights = load_backbone(backbone_name)
    backbone = backbone.configured(precision)
    if (tower := TextTower.of(backbone)) is None:
        raise CarjaxError(f"{backbone_name} has no text tower. Use SigLIP or CLIP, or --run.")
    heads: dict[str, Head] = {
        "tree": Tree("tree", tuple(leaves), "flat"),
        "color": Categorical("color", tuple(colors)),
        "type": Categorical("type", tuple(types), attribute=True),
    }
    heads = {name: head for name, head in heads.items() if head.width}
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
