"""Distillation: a MobileNetV3 learns from a finished run, and is small enough for a phone.

    python launch.py --config configs/distill.py --config.data.root=DIR --config.train.teacher=RUN

It reads your own photos. For others, set `data.source`. docs/distillation.md has the details.
"""

from ml_collections import ConfigDict

from carjax.config import make_config


def get_config(arg: str | None = None) -> ConfigDict:
    changes = {"name": "distill", "recipe": "finetune", "model.backbone": "mobilenetv3_large_100"}
    return make_config(arg, changes)
