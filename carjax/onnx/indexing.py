"""Rules for sorting, and for reading and writing at computed indices."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode

from carjax.onnx.graph import Graph, Value, integers
from carjax.onnx.rules import Unsupported, rule, translate
from carjax.onnx.tracing import Op, trace

SCATTERS = {
    "scatter": "none",
    "scatter-add": "add",
    "scatter-max": "max",
    "scatter-min": "min",
    "scatter-mul": "mul",
}


@rule("top_k")
def top_k(graph: Graph, op: Op, x: Value) -> Value:
    axis = op.params.get("axis", -1)
    values, indices = graph.outputs_of("TopK", 2, x, integers(op.params["k"]), axis=axis)
    return graph.cast(indices, op.dtype) if op.output else values


@rule("sort")
def sort(graph: Graph, op: Op, *operands: Value) -> Value:
    """A TopK of everything is a stable sort."""
    if op.params["num_keys"] > 1:
        raise Unsupported(op, " by several keys")
    axis = op.params["dimension"]
    count = graph.sizes([op.shape[axis]])
    keys, order = graph.outputs_of("TopK", 2, operands[0], count, axis=axis, largest=0)
    if op.output == 0:
        return keys
    return graph.node("GatherElements", operands[op.output], order, axis=axis)


@rule("gather")
def gather(graph: Graph, op: Op, x: Value, indices: Value) -> Value:
    """Takes single elements along the indexed axes, and whole slices along the others."""
    numbers, window = op.params["dimension_numbers"], op.params["slice_sizes"]
    shape, index_shape = op.inputs[0].shape, op.inputs[1].shape
    batched, indexed = numbers.operand_batching_dims, numbers.start_index_map
    whole = _other_axes(len(shape), (*batched, *indexed))
    if any(window[axis] != 1 for axis in indexed) or any(window[a] != shape[a] for a in whole):
        raise Unsupported(op, " of partial slices")
    indices = graph.cast(indices, np.int64)
    last = graph.node("Sub", graph.sizes([shape[axis] for axis in indexed]), integers(1))
    clipped = graph.node("Min", graph.node("Max", indices, integers(0)), last)

    # GatherND wants the axes that the two arrays share first, and then the indexed ones.
    shared = numbers.start_indices_batching_dims
    index_order = [*shared, *_other_axes(len(index_shape), shared)]
    x = graph.transpose(x, [*batched, *indexed, *whole])
    taken = graph.node("GatherND", x, graph.transpose(clipped, index_order), batch_dims=len(shared))

    # The axis of the result that each axis of the indices, and each kept axis of `x`, becomes.
    from_indices = _other_axes(op.ndim, numbers.offset_dims)
    kept = _other_axes(len(shape), (*batched, *numbers.collapsed_slice_dims))
    from_x = dict(zip(kept, numbers.offset_dims, strict=True))
    axes = [from_indices[axis] for axis in index_order[:-1]]
    axes += [from_x[axis] for axis in whole if axis in from_x]
    taken_shape = [index_shape[axis] for axis in index_order[:-1]] + [shape[a] for a in whole]
    ordered = graph.reshape(taken, taken_shape, [op.shape[axis] for axis in axes])
    ordered = graph.transpose(ordered, np.argsort(axes).tolist())
    result = graph.reshape(ordered, [op.shape[axis] for axis in sorted(axes)], op.shape)
    if op.params["mode"] != GatherScatterMode.FILL_OR_DROP:
        return result
    unchanged = graph.cast(graph.node("Equal", indices, clipped), np.int32)
    inside = graph.cast(graph.node("ReduceMin", unchanged, integers(-1)), bool)
    aligned = [size if axis in from_indices else 1 for axis, size in enumerate(op.shape)]
    inside = graph.reshape(inside, (*index_shape[:-1], 1), aligned)
    return graph.node("Where", inside, result, np.array(op.params["fill_value"], op.dtype))


@rule(*SCATTERS)
def scatter(graph: Graph, op: Op, x: Value, indices: Value, updates: Value) -> Value:
    """Writes into the flattened array, at the positions that the matching gather would read.

    Updates that are out of bounds go to one extra element at the end, which is then cut off.
    """
    inputs = [Op.input(op.inputs[1].shape, op.inputs[1].dtype)]
    positions = translate(
        graph, trace(lambda i: _flat_positions(op, i), inputs), {inputs[0]: indices}
    )
    flat, updates = (graph.node("Reshape", each, integers(-1)) for each in (x, updates))
    flat = graph.node("Concat", flat, np.zeros(1, op.dtype), axis=0)
    flat = graph.node("ScatterElements", flat, positions, updates, reduction=SCATTERS[op.name])
    return graph.reshape(graph.node("Slice", flat, integers(0), integers(-1)), (-1,), op.shape)


def _flat_positions(scatter: Op, indices: jax.Array) -> jax.Array:
    numbers = scatter.params["dimension_numbers"]
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = iter(scatter.inputs[2].shape[axis] for axis in numbers.update_window_dims)
    window = tuple(1 if axis in single else next(sizes) for axis in range(scatter.ndim))
    reading = jax.lax.GatherDimensionNumbers(*numbers)
    positions = jnp.arange(math.prod(scatter.shape)).reshape(scatter.shape)
    mode = scatter.params["mode"]
    return jax.lax.gather(positions, indices, reading, window, mode=mode, fill_value=-1).ravel()


def _other_axes(ndim: int, axes: Any) -> list[int]:
    return [axis for axis in range(ndim) if axis not in axes]
