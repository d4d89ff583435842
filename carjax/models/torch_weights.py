"""Reads a PyTorch checkpoint in the safetensors format into Flax variables, strictly."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import empty_node, flatten_dict, unflatten_dict
from safetensors import SafetensorError, safe_open

from carjax.errors import CarjaxError
from carjax.threads import map_ahead

LEAF_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
KERNEL_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}
COLLECTIONS = ("params", "batch_stats")
# Counters and indices that PyTorch saves with the weights.
BUFFERS = r".*\.(num_batches_tracked|position_ids)"


def read_torch_weights(
    files: Path | Sequence[Path],
    shapes: dict[str, Any],
    renames: Sequence[tuple[str, str]],
    unused: str,
    optional_prefix: str = "",
) -> dict[str, Any]:
    """Reads an array for each leaf of `shapes`. Refuses a missing, extra or misshapen tensor.

    `files` is one file or its shards. The other arguments are as in `Architecture`.
    """
    files = [files] if isinstance(files, Path) else files
    weights = flatten_dict(shapes, keep_empty_nodes=True)
    sources = {
        key: _split_part(checkpoint_name(key, renames))
        for key, shape in weights.items()
        if shape is not empty_node
    }
    part_counts = Counter(name for name, _ in sources.values())
    with open_tensors(files) as opened:
        stored = {name.removeprefix(optional_prefix): name for name in opened}
        used = {name for name in stored if not re.fullmatch(f"{unused}|{BUFFERS}", name)}
        _require_same_tensors(files[0], used, set(part_counts))

        def read(key: tuple[str, ...]) -> np.ndarray:
            name, part = sources[key]
            tensor = opened[stored[name]].get_tensor(stored[name])
            if part is not None:
                tensor = np.array_split(tensor, part_counts[name])[part]
            if key[-1] == "kernel":
                tensor = tensor.transpose(KERNEL_AXES.get(tensor.ndim))
            if tensor.shape != weights[key].shape:
                raise CarjaxError(f"{name} in {files[0]} has another shape than the network's.")
            # XLA transposes faster than NumPy, into aligned memory that a CPU need not copy again.
            return np.asarray(jax.device_put(tensor.astype(np.float32, copy=False)))

        weights |= dict(zip(sources, map_ahead(read, sources), strict=True))
    return unflatten_dict(weights)


@contextmanager
def open_tensors(files: Sequence[Path]) -> Iterator[dict[str, Any]]:
    """Yields the open file that holds each tensor, by the tensor's name."""
    with ExitStack() as stack:
        opened: dict[str, Any] = {}
        for path in files:
            try:
                file = stack.enter_context(safe_open(path, "numpy"))
            except SafetensorError as error:
                raise CarjaxError(f"{path} is damaged ({error}). Download it again.") from error
            opened |= dict.fromkeys(file.keys(), file)
        yield opened


def checkpoint_name(key: tuple[str, ...], renames: Sequence[tuple[str, str]]) -> str:
    """The name that PyTorch gives the Flax variable at `key`."""
    *modules, leaf = (part for part in key if part not in COLLECTIONS)
    name = ".".join([*modules, LEAF_NAMES.get(leaf, leaf)])
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def _split_part(name: str) -> tuple[str, int | None]:
    """Reads `qkv.weight[1]` as part 1 of the tensor `qkv.weight`."""
    match = re.fullmatch(r"(.*)\[(\d+)\]", name)
    return (match[1], int(match[2])) if match else (name, None)


def _require_same_tensors(path: Path, stored: set[str], wanted: set[str]) -> None:
    problems = [
        f"{len(names)} {problem} (such as {min(names)})"
        for problem, names in (("missing", wanted - stored), ("unexpected", stored - wanted))
        if names
    ]
    if problems:
        raise CarjaxError(f"The tensors of {path} do not fit the network: {', '.join(problems)}.")
