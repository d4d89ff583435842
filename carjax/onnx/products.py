"""Rules for matrix products, convolutions and pooling."""

import math
from typing import Any

import numpy as np

from carjax.onnx import int8
from carjax.onnx.graph import Graph, Value
from carjax.onnx.rules import Unsupported, rule
from carjax.onnx.tracing import Op

CHANNELS_FIRST, CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


@rule("dot_general")
def dot_general(graph: Graph, op: Op, left: Value, right: Value) -> Value:
    """Arranges the operands as [*batch, rows, inner] and [*batch, inner, columns] for MatMul."""
    (left_inner, right_inner), (left_batch, right_batch) = op.params["dimension_numbers"]
    first, second = op.inputs
    left_free = [axis for axis in range(first.ndim) if axis not in (*left_inner, *left_batch)]
    right_free = [axis for axis in range(second.ndim) if axis not in (*right_inner, *right_batch)]
    batch, rows = _sizes(first, left_batch), _sizes(first, left_free)
    if batch or not rows:  # Otherwise MatMul broadcasts over any number of leading axes.
        rows = [math.prod(rows)]
    inner, columns = math.prod(_sizes(first, left_inner)), math.prod(_sizes(second, right_free))

    def arrange(x: Value, source: Op, axes: list[int], shape: list[int]) -> Value:
        x = x if source.dtype == op.dtype else graph.cast(x, op.dtype)
        return graph.reshape(graph.transpose(x, axes), _sizes(source, axes), shape)

    left_shape = [*batch, *rows, inner]
    left = arrange(left, first, [*left_batch, *left_free, *left_inner], left_shape)
    right = arrange(
        right, second, [*right_batch, *right_inner, *right_free], [*batch, inner, columns]
    )
    if int8.applies(op, right) and not batch:
        product = int8.matmul(graph, left, left_shape, right)
    else:
        product = graph.node("MatMul", left, right)
    return graph.reshape(product, [*batch, *rows, columns], op.shape)


def _sizes(op: Op, axes: Any) -> list[int]:
    return [op.shape[axis] for axis in axes]


@rule("conv_general_dilated")
def convolution(graph: Graph, op: Op, x: Value, kernel: Value) -> Value:
    """ONNX has channels first. Engines cancel the transposes between one layer and the next."""
    params = op.params
    if set(params["lhs_dilation"]) != {1} or params["batch_group_count"] != 1:
        raise Unsupported(op, " as a transposed convolution")
    input_axes, kernel_axes, output_axes = params["dimension_numbers"]
    kernel = graph.transpose(kernel, kernel_axes)
    result = graph.node(
        "Conv",
        graph.transpose(x, input_axes),
        int8.stored(graph, kernel) if int8.applies(op, kernel) else kernel,
        strides=params["window_strides"],
        pads=_pads(params["padding"]),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return graph.transpose(result, np.argsort(output_axes).tolist())


@rule("reduce_window_max", "reduce_window_sum")
def pool(graph: Graph, op: Op, x: Value) -> Value:
    params = op.params
    window, strides = params["window_dimensions"], params["window_strides"]
    ones = (*window[::3], *strides[::3], *params["base_dilation"], *params["window_dilation"])
    if op.ndim != 4 or set(ones) != {1}:
        raise Unsupported(op, " over anything but an image's height and width")
    x = graph.transpose(x, CHANNELS_FIRST)
    settings = {
        "kernel_shape": window[1:3],
        "strides": strides[1:3],
        "pads": _pads(params["padding"][1:3]),
    }
    if op.name == "reduce_window_max":
        return graph.transpose(graph.node("MaxPool", x, **settings), CHANNELS_LAST)
    mean = graph.node("AveragePool", x, count_include_pad=1, **settings)
    return graph.node("Mul", graph.transpose(mean, CHANNELS_LAST), np.float32(math.prod(window)))


def _pads(padding: Any) -> list[int]:
    before, after = zip(*padding, strict=True)
    return list(map(int, (*before, *after)))
