"""Rules for the operations that only move elements."""

import numpy as np

from carjax.onnx.graph import END, Graph, Value, integers
from carjax.onnx.rules import Unsupported, rule
from carjax.onnx.tracing import Op, is_batched


@rule("reshape", "squeeze")
def reshape(graph: Graph, op: Op, x: Value) -> Value:
    if op.name == "reshape" and op.params["dimensions"] is not None:
        x = graph.transpose(x, op.params["dimensions"])
        return graph.reshape(x, (-1,), op.shape)
    return graph.reshape(x, op.inputs[0].shape, op.shape)


@rule("transpose")
def transpose(graph: Graph, op: Op, x: Value) -> Value:
    return graph.transpose(x, op.params["permutation"])


@rule("broadcast_in_dim")
def broadcast(graph: Graph, op: Op, x: Value) -> Value:
    sizes = dict(zip(op.params["broadcast_dimensions"], op.inputs[0].shape, strict=True))
    return _expand(graph, x, op.inputs[0].shape, sizes, op.shape)


@rule("iota")
def iota(graph: Graph, op: Op) -> Value:
    axis = op.params["dimension"]
    size = op.shape[axis]
    count = graph.node("Squeeze", graph.sizes([size]))
    numbers = graph.cast(graph.node("Range", np.int64(0), count, np.int64(1)), op.dtype)
    return _expand(graph, numbers, (size,), {axis: size}, op.shape)


def _expand(
    graph: Graph, x: Value, old: tuple[int, ...], sizes: dict[int, int], new: tuple[int, ...]
) -> Value:
    """Broadcasts `x`, given the `sizes` that it has along some axes of the new shape."""
    aligned = tuple(sizes.get(axis, 1) for axis in range(len(new)))
    x = graph.reshape(x, old, aligned)
    return x if aligned == new else graph.node("Expand", x, graph.sizes(new))


@rule("concatenate")
def concatenate(graph: Graph, op: Op, *parts: Value) -> Value:
    return graph.node("Concat", *parts, axis=op.params["dimension"])


@rule("stack")
def stack(graph: Graph, op: Op, *parts: Value) -> Value:
    axis = op.params["axis"]
    parts = tuple(graph.node("Unsqueeze", part, integers(axis)) for part in parts)
    return graph.node("Concat", *parts, axis=axis)


@rule("unstack")
def unstack(graph: Graph, op: Op, x: Value) -> Value:
    return graph.node("Gather", x, np.int64(op.output), axis=op.params["axis"])


@rule("tile")
def tile(graph: Graph, op: Op, x: Value) -> Value:
    return graph.node("Tile", x, graph.sizes(op.params["reps"]))


@rule("slice")
def slice_(graph: Graph, op: Op, x: Value) -> Value:
    starts, ends = graph.sizes(op.params["start_indices"]), graph.sizes(op.params["limit_indices"])
    if op.shape[:1] == op.inputs[0].shape[:1] and not any(map(is_batched, op.shape[1:])):
        ends = graph.sizes([END, *op.params["limit_indices"][1:]])  # Engines prefer a constant.
    steps = integers(*(op.params["strides"] or [1] * op.ndim))
    return graph.node("Slice", x, starts, ends, integers(*range(op.ndim)), steps)


@rule("split")
def split(graph: Graph, op: Op, x: Value) -> Value:
    sizes, axis = op.params["sizes"], op.params["axis"]
    return graph.outputs_of("Split", len(sizes), x, graph.sizes(sizes), axis=int(axis))[op.output]


@rule("rev")
def reverse(graph: Graph, op: Op, x: Value) -> Value:
    axes = integers(*op.params["dimensions"])
    backward = np.full_like(axes, -1)
    return graph.node("Slice", x, backward, np.full_like(axes, -END), axes, backward)


@rule("pad")
def pad(graph: Graph, op: Op, x: Value, filler: Value) -> Value:
    before, after, between = zip(*op.params["padding_config"], strict=True)
    if any(between):
        raise Unsupported(op, " between elements")
    return graph.node("Pad", x, integers(*before, *after), filler)
