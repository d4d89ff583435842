"""Recipes: named sets of changes to the defaults."""

from collections.abc import Mapping
from typing import Any

Changes = Mapping[str, Any]
# A path that starts with this reaches every head that is not an attribute.
EVERY_CLASSIFIER = "heads.*."

TUNED: Changes = {
    "model.frozen": "none",
    "heads.*.whiten": False,
    "heads.*.prior": 0.0,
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
# What `finetune` changes for the default backbone, whose frozen features are hard to beat: it
# starts from the `fast` recipe's heads, and tunes the top gently.
FROM_THE_PROBE: Changes = {
    "model.frozen": "block_9",
    "heads.*.whiten": True,
    "heads.*.prior": 200.0,
    "heads.*.label_smoothing": 0.0,
    "augment.flip": False,
    "augment.crop": 0.0,
    "train.probe_epochs": 10,
    "train.epochs": 2,
    "train.learning_rate": 1e-3,
    "train.interpolation": 0.5,
}
RECIPES: dict[str, Changes] = {
    "fast": {},
    "light": {"model.cascade": 0.85},
    "best": {"model.backbone": "google/siglip2-large-patch16-256"},
    "finetune": {
        **TUNED,
        "heads.*.label_smoothing": 0.1,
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
