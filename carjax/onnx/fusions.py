"""Recognizes the layers that ONNX has one operator for, and that inference engines run fastest.

A layer's pattern is the trace of the JAX function itself, so none is written out here.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from carjax.models.layers import exact_gelu
from carjax.onnx.tracing import Op, trace


def _layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: Any) -> Any:
    return nn.LayerNorm(epsilon).apply({"params": {"scale": scale, "bias": bias}}, x)


# Each layer's function, with the name and the parameters of the op that replaces it.
LAYERS: dict[Callable[..., Any], tuple[str, dict[str, Any]]] = {
    _layer_norm: ("layer_norm", {}),
    nn.gelu: ("gelu", {"approximate": "tanh"}),
    exact_gelu: ("gelu", {"approximate": "none"}),
    nn.hard_sigmoid: ("hard_sigmoid", {}),
    nn.relu: ("relu", {}),
    nn.relu6: ("relu6", {}),
    nn.softmax: ("softmax", {"axis": -1}),
    functools.partial(nn.softmax, axis=-2): ("softmax", {"axis": -2}),
}


def fuse(op: Op) -> Op:
    """Returns one op for the whole layer that ends in `op`, or else `op` itself."""
    if op.name == "reshape":
        return _fuse_dense(op)
    if op.dtype != np.float32 or op.ndim < 2:
        return op
    for function, (name, params) in LAYERS.items():
        # Tracing is slow, so a layer is traced at this op's shape only if it may well match.
        if _has_same_primitives(_pattern(function, (2, 3))[1], op):
            arguments, pattern = _pattern(function, op.shape)
            bound: dict[Op, Op] = {}
            if _matches(pattern, op, bound):
                inputs = tuple(bound[argument] for argument in arguments)
                return Op(name, inputs, params, op.shape, op.dtype, op.scope)
    return op


@functools.lru_cache(maxsize=256)
def _pattern(function: Callable[..., Any], shape: tuple[int, ...]) -> tuple[list[Op], Op]:
    """Returns a layer's arguments and its result, for an input of `shape`."""
    shapes = [shape, shape[-1:], shape[-1:], ()] if function is _layer_norm else [shape]
    arguments = [Op.input(each, np.float32) for each in shapes]
    return arguments, trace(function, arguments)


def _has_same_primitives(pattern: Op, op: Op) -> bool:
    return pattern.name == "input" or (
        pattern.name == op.name and all(map(_has_same_primitives, pattern.inputs, op.inputs))
    )


def _matches(pattern: Op, op: Op, bound: dict[Op, Op]) -> bool:
    """Whether `op` is computed just as `pattern` is. `bound` gets the op for each argument."""
    if pattern.name == "input":
        return bound.setdefault(pattern, op) is op and op.shape == pattern.shape
    if (pattern.name, pattern.shape) != (op.name, op.shape):
        return False
    if pattern.name == "constant":
        return np.array_equal(pattern.params["value"], op.params["value"])
    return pattern.params == op.params and all(
        _matches(*pair, bound) for pair in zip(pattern.inputs, op.inputs, strict=True)
    )


def _fuse_dense(op: Op) -> Op:
    """`Linear` flattens its input to rows. Engines fuse more around a product with no reshapes."""
    product, bias = op.inputs[0], None
    if product.name == "add":
        product, bias = product.inputs
    match product:
        case Op("dot_general", (Op("reshape", (x,)) as rows, kernel)) if (
            product.params["dimension_numbers"] == (((1,), (0,)), ((), ()))
            and (x.shape[:-1], x.shape[-1:]) == (op.shape[:-1], rows.shape[1:])
            and (bias is None or bias.shape == (1, op.shape[-1]))
        ):
            numbers = ((x.ndim - 1,), (0,)), ((), ())
            params = product.params | {"dimension_numbers": numbers}
            product = replace(product, inputs=(x, kernel), params=params, shape=op.shape)
            if bias is None:
                return product
            return Op("add_bias", (product, bias), {}, op.shape, op.dtype, op.scope)
    return op
