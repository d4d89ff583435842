"""The version of what a run saves, and all that is needed to open and resume format 1."""

import hashlib
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from carjax.errors import CarjaxError

FORMAT_VERSION = 2
# From the names of a format 1 checkpoint's arrays to today's, applied in order.
CHECKPOINT_NAMES = (
    (r"^learned:", "variables:"),
    (r"^average:", "ema:"),
    (r"^(\w+):parameters:", r"\1:params:"),
    (r"^(\w+):statistics:", r"\1:batch_stats:"),
    (r"^moments:", "opt_state:"),
    (r"^anchors:(.*)", r"reference:\1:kernel"),
    (r":(params|mu|nu|trace):centers$", r":\1:losses:arcface:centers"),
)
# Values that format 1's recipes gave to fields which today's set otherwise, by pattern.
FORMER_VALUES = {"heads.*.whiten": True, "heads.*.prior": 200.0, "heads.*.label_smoothing": 0.0}
# Default heads that format 1 lacks. Its unfinished runs go on without them.
ADDED_HEADS = ("heads.viewpoint.",)
# Format 1 did not record which metrics are better when lower. These endings were.
LOWER_IS_BETTER = ("/eer", "mae", "/ece", "/false_detections")


def require_readable(format_version: int, path: Path) -> None:
    if format_version > FORMAT_VERSION:
        raise CarjaxError(
            f"{path} is in format {format_version}, which is newer than this carjax's"
            f" {FORMAT_VERSION}. Upgrade carjax."
        )


def format_1_digest(weights: Any) -> str:
    """Returns the hash by which format 1 knew a tree of arrays."""
    digest = hashlib.sha256()
    for array in jax.tree.leaves(weights):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]


def upgrade_array_name(name: str) -> str:
    for pattern, replacement in CHECKPOINT_NAMES:
        name = re.sub(pattern, replacement, name)
    return name


def upgrade_history(notes: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of today's `History`, given the notes of a format 1 checkpoint."""
    calibration = notes.get("calibration", {})
    temperatures = {head: 1 / factor for head, factor in calibration.get("sharpness", {}).items()}
    fitted = {"temperatures": temperatures, "unfamiliar_below": calibration.get("familiar_from")}
    return {"validations": notes["history"], "losses": notes["losses"], "calibration": fitted}


def lower_is_better(summary: dict[str, Any]) -> list[str]:
    """Returns the names of such metrics in a metrics.json of any format."""
    guessed = [name for name in summary["metrics"] if name.endswith(LOWER_IS_BETTER)]
    return summary.get("lower_is_better", guessed)
