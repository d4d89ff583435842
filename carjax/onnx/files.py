"""Writes ONNX models to files."""

from collections.abc import Iterable
from pathlib import Path

import onnx
from onnx.external_data_helper import set_external_data

# Smaller constants stay in the graph, where shape inference can read them.
SHARED_FROM_BYTES = 1024
ALIGNMENT = 64


def save(model: onnx.ModelProto, path: Path) -> None:
    path.write_bytes(model.SerializeToString())


def save_sharing_weights(models: Iterable[tuple[str, onnx.ModelProto]], weights: Path) -> None:
    """Saves each model under its file name, beside one file that holds all their weights once."""
    offsets: dict[str, int] = {}  # A constant's name is a hash of its content.
    with weights.open("wb") as file:
        for filename, model in models:
            for tensor in model.graph.initializer:
                if len(content := tensor.raw_data) < SHARED_FROM_BYTES:
                    continue
                if tensor.name not in offsets:
                    offsets[tensor.name] = file.tell()
                    file.write(content + bytes(-len(content) % ALIGNMENT))
                set_external_data(tensor, weights.name, offsets[tensor.name], len(content))
                tensor.ClearField("raw_data")
            save(model, weights.with_name(filename))
