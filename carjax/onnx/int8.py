"""Quantizes the layers that were traced under `jax.named_scope(SCOPE)`. No photos are needed.

The scheme is that of `carjax.models.precision`: a Hadamard rotation, then a scale for each token
and for each output. It is written with QuantizeLinear and DequantizeLinear around a plain MatMul,
which engines turn into their integer kernels.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx
from scipy.linalg import hadamard

from carjax.models.precision import INT8_MAX, ROTATED_CHANNELS
from carjax.onnx.graph import Graph, Value, integers
from carjax.onnx.tracing import Op

SCOPE = "int8"
# Smaller layers save little, and depthwise ones and the first suffer most from rounding.
FEWEST_WEIGHTS = 32_768
# Without VNNI, an x86 processor adds two products of a byte and a weight in 16 bits. With weights
# of 7 bits, that sum cannot saturate.
KERNEL_MAX = 63


def applies(op: Op, kernel: Value) -> bool:
    return SCOPE in op.scope and isinstance(kernel, np.ndarray) and kernel.size >= FEWEST_WEIGHTS


def matmul(graph: Graph, x: Value, shape: Sequence[int], kernel: np.ndarray) -> Value:
    """Multiplies `x`, which is `shape`, by an [inputs, outputs] kernel in integers."""
    size = math.gcd(len(kernel), ROTATED_CHANNELS)
    rotation = hadamard(size, np.float32) / np.float32(size**0.5)  # It is its own inverse.
    groups = [math.prod(shape) // size, size]
    x = graph.reshape(
        graph.node("MatMul", graph.reshape(x, shape, groups), rotation), groups, shape
    )
    rotated = (rotation @ kernel.reshape(-1, size, kernel.shape[1])).reshape(kernel.shape)
    values, scales = _quantize(rotated, (0,), KERNEL_MAX)
    weights = graph.node("DequantizeLinear", values, scales[0], np.zeros_like(values[0]), axis=1)

    # Engines need a fixed scale, so each token is divided by its peak, and multiplied afterwards.
    peaks = graph.node("ReduceMax", graph.node("Abs", x), integers(-1))
    peaks = graph.node("Add", peaks, np.float32(1e-20))
    scale_and_zero = np.float32(1 / INT8_MAX), np.uint8(INT8_MAX + 1)
    quantized = graph.node("QuantizeLinear", graph.node("Div", x, peaks), *scale_and_zero)
    tokens = graph.node("DequantizeLinear", quantized, *scale_and_zero)
    return graph.node("Mul", graph.node("MatMul", tokens, weights), peaks)


def stored(graph: Graph, kernel: np.ndarray) -> Value:
    """Stores an [outputs, ...] kernel in int8. An engine turns it into float32 as it loads it."""
    values, scales = _quantize(kernel, tuple(range(1, kernel.ndim)), INT8_MAX)
    return graph.node("Mul", graph.node("Cast", values, to=onnx.TensorProto.FLOAT), scales)


def _quantize(kernel: np.ndarray, axes: tuple[int, ...], top: int) -> tuple[np.ndarray, np.ndarray]:
    scales = abs(kernel).max(axes, keepdims=True) / np.float32(top) + np.float32(1e-30)
    return np.rint(kernel / scales).astype(np.int8), scales
