"""Stanford Cars-196, in any of its layouts, or from the Hub when there is no `data.root`.

    python launch.py --config configs/stanford_cars.py --config.data.root=DIR

Its 196 classes are the year level, so the usual figure is `test/year/top1`.
`--config.data.set_aside=0.5` keeps half of the models for verification.
"""

from collections.abc import Iterator

from ml_collections import ConfigDict

from carjax.config import make_config
from carjax.config.recipes import TUNED_BY_SGD

RECIPES = {
    # The study of architectures. It gives its rates, but neither its epochs nor its batch size.
    "paper": {
        **TUNED_BY_SGD,
        "model.backbone": "densenet161",
        "data.margin": 0.0,
        "augment.motion_blur": 0.03,
        "train.learning_rate": 0.01,
        "train.epochs": 60,
    },
    # The MobileNet write-up: a softmax on cached features, ten photos a step for 50,000 steps.
    "bottlenecks": {
        "model.backbone": "mobilenetv1_050",
        "data.margin": 0.0,
        "heads.tree.structure": "flat",
        "heads.tree.whiten": False,
        "heads.tree.text_prior": 0.0,
        "heads.tree.prior": 0.0,
        "train.optimizer": "sgd",
        "train.schedule": "constant",
        "train.learning_rate": 0.001,
        "train.batch_size": 10,
        "train.epochs": 68,
        "train.refit": False,
    },
}


def get_config(arg: str | None = None) -> ConfigDict:
    data = {"data.source": "stanford_cars", "data.root": "hf://tanganke/stanford_cars"}
    return make_config(arg, {"name": "stanford_cars", **data}, RECIPES)


def sweep_scratch(config: ConfigDict) -> Iterator[dict]:
    """Fine-tuning against training from scratch, at ten times the rate and three times as long."""
    longer = {
        "train.learning_rate": 10 * config.train.learning_rate,
        "train.epochs": 3 * config.train.epochs,
    }
    for backbone in ("resnet50", "resnet152"):
        yield {"model.backbone": backbone}
        yield {"model.backbone": backbone, "model.pretrained": False, **longer}


def sweep_augmentation() -> Iterator[dict]:
    none = {"flip": False, "crop": 0.0, "rotation": 0.0, "noise": 0.0, "motion_blur": 0.0}
    flip, rotation, noise = {"flip": True}, {"rotation": 10.0}, {"noise": 0.03}
    blur = {"motion_blur": 0.03}
    for changes in ({}, flip, flip | rotation, flip | noise, flip | noise | rotation, flip | blur):
        yield {"model.backbone": "vgg16"} | {f"augment.{k}": v for k, v in (none | changes).items()}


def sweep_architectures() -> Iterator[dict]:
    """Eight architectures, plotted as accuracy against size."""
    for backbone in (
        *("vgg16", "resnet50", "resnet152", "densenet121", "densenet161"),
        *("inception_v4", "inception_resnet_v2", "mobilenetv1_100"),
    ):
        yield {"model.backbone": backbone}


def sweep_photos_per_class() -> Iterator[dict]:
    for count in (2, 4, 8, 16, 32):
        yield {"data.photos_per_class": count, "verifier.enabled": False}
