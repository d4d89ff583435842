"""Reads a PyTorch checkpoint in the safetensors format into Flax variables, strictly."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import empty_node, flatten_dict, unflatten_dict
from safetensors import SafetensorError, safe_open

from carjax.errors import CarjaxError

LEAF_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
KERNEL_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}
COLLECTIONS = ("params", "batch_stats")


def read_torch_weights(
    path: Path, shapes: dict[str, Any], renames: Sequence[tuple[str, str]], unused: str
) -> dict[str, Any]:
    """Reads an array for each leaf of `shapes`. Refuses a missing, extra or misshapen tensor.

    `renames` and `unused` are an `Architecture`'s `checkpoint_names` and `unused_tensors`.
    """
    weights = flatten_dict(shapes, keep_empty_nodes=True)
    names = {
        key: checkpoint_name(key, renames)
        for key, shape in weights.items()
        if shape is not empty_node
    }
    ignored = re.compile(rf"{unused}|.*\.num_batches_tracked")
    try:
        with safe_open(path, "numpy") as file:
            stored = {name for name in file.keys() if not ignored.fullmatch(name)}  # noqa: SIM118
            _require_same_tensors(path, stored, set(names.values()))
            for key, name in names.items():
                tensor = file.get_tensor(name)
                if key[-1] == "kernel":
                    tensor = tensor.transpose(KERNEL_AXES.get(tensor.ndim))
                if tensor.shape != weights[key].shape:
                    raise CarjaxError(f"{name} in {path} has another shape than the network's.")
                weights[key] = np.ascontiguousarray(tensor, np.float32)
    except SafetensorError as error:
        raise CarjaxError(f"{path} is damaged ({error}). Download it again.") from error
    return unflatten_dict(weights)


def checkpoint_name(key: tuple[str, ...], renames: Sequence[tuple[str, str]]) -> str:
    """The name that PyTorch gives the Flax variable at `key`."""
    *modules, leaf = (part for part in key if part not in COLLECTIONS)
    name = ".".join([*modules, LEAF_NAMES.get(leaf, leaf)])
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def _require_same_tensors(path: Path, stored: set[str], wanted: set[str]) -> None:
    problems = [
        f"{len(names)} {problem} (such as {min(names)})"
        for problem, names in (("missing", wanted - stored), ("unexpected", stored - wanted))
        if names
    ]
    if problems:
        raise CarjaxError(f"The tensors of {path} do not fit the network: {', '.join(problems)}.")
