"""Recipes: named sets of changes to the defaults."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from carjax.config.defaults import default_config
from carjax.config.overrides import override
from carjax.errors import CarjaxError

Changes = Mapping[str, Any]

TUNED: Changes = {
    "model.frozen": "none",
    "heads.tree.whiten": False,
    "heads.tree.prior": 0.0,
    "train.refit": False,
    "augment.flip": True,
}
TUNED_BY_SGD: Changes = {
    **TUNED,
    "heads.tree.structure": "flat",
    "train.optimizer": "sgd",
    "train.schedule": "step",
    "train.warmup": 0.0,
    "train.backbone_rate": 1.0,
    "train.weight_decay": 2e-4,
    "train.batch_size": 64,
}
# From the first author's Caffe settings: 10,000 steps on whole photos, cropped from 256 to 224.
COMPCARS_PAPER: Changes = {
    **TUNED_BY_SGD,
    "model.backbone": "googlenet",
    "data.crop": "none",
    "augment.crop": 0.25,
    "train.learning_rate": 1e-3,
    "train.epochs": 18,
    "train.balanced": True,
    "verifier.pca_sizes": (200,),
    "verifier.exact": False,
    "verifier.smoothing": 0.0,
    "verifier.normalize": False,
    "verifier.svm": True,
}
RECIPES: dict[str, Changes] = {
    "fast": {},
    "best": {"model.backbone": "google/siglip2-large-patch16-256"},
    "finetune": {
        **TUNED,
        "heads.tree.label_smoothing": 0.1,
        "augment.crop": 0.4,
        "train.epochs": 8,
        "train.batch_size": 32,
        "train.learning_rate": 2e-3,
        "train.layer_decay": 0.9,
        "train.warmup": 0.1,
        "train.weight_decay": 0.05,
        "train.clip_norm": 5.0,
        "eval.every": 4,
    },
}
SHORTHANDS = {"backbone": "model.backbone"}


def make_config(
    arg: str | None, changes: Changes, recipes: Mapping[str, Changes] | None = None
) -> ConfigDict:
    """Builds what a config file's `get_config(arg)` returns.

    Args:
      arg: the user's text after the file's name, such as `recipe=finetune,backbone=NAME`.
      changes: how this experiment differs from the defaults. A whole new head may be among them.
      recipes: further recipes, or further changes for the usual ones.
    """
    options = _parse(arg or "")
    recipe, recipes = options.get("recipe", "fast"), recipes or {}
    if recipe not in (known := {**RECIPES, **recipes}):
        raise CarjaxError(f"There is no recipe {recipe!r} here, only {', '.join(known)}.")
    config = default_config()
    for layer in (changes, RECIPES.get(recipe, {}), recipes.get(recipe, {}), options):
        override(config, {SHORTHANDS.get(path, path): value for path, value in layer.items()})
    return config.lock()


def _parse(arg: str) -> dict[str, str]:
    options = {}
    for option in filter(str.strip, arg.split(",")):
        key, equals, value = option.partition("=")
        if not equals:
            raise CarjaxError(f"Write a config's options as key=value, such as recipe={option}.")
        options[key.strip()] = value.strip()
    return options
