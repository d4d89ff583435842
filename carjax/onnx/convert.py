"""The ONNX model of a pure JAX function, or of a backbone's stages."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import onnx

from carjax.models.backbone import Backbone, Weights
from carjax.onnx import arithmetic, indexing, int8, products, shapes  # noqa: F401 (their rules)
from carjax.onnx.graph import Graph
from carjax.onnx.rules import translate
from carjax.onnx.tracing import BATCH, Op, trace


def to_onnx(function: Callable[..., Mapping[str, jax.Array]], **inputs: Any) -> onnx.ModelProto:
    """Converts a function that takes batches of rows, and returns a dict of named arrays.

    The model takes any batch size. Whatever the function closes over becomes its weights. Layers
    that are called under `jax.named_scope(int8.SCOPE)` are quantized.

    Args:
      inputs: in the order of the function's arguments, an example of each, or just its shape and
        dtype. The first axis is the batch.
    """
    arguments = {name: Op.input((BATCH, *x.shape[1:]), x.dtype) for name, x in inputs.items()}
    with _plain_kernels():
        results = trace(function, list(arguments.values()))
    graph = Graph(arguments)
    values = translate(graph, results, {op: name for name, op in arguments.items()})
    return graph.model({name: (op, values[name]) for name, op in results.items()})


def backbone_function(
    backbone: Backbone, weights: Weights, precision: str = "float32"
) -> Callable[[jax.Array], jax.Array]:
    """Returns the stages that `weights` holds, in a form for `to_onnx`: float32, or int8."""
    exact = replace(backbone, precision="float32")

    def features(x: jax.Array) -> jax.Array:
        with jax.named_scope(int8.SCOPE) if precision == "int8" else nullcontext():
            # As JAX arrays, so that whatever the stages do to the weights is traced too.
            return exact.apply(jax.tree.map(jnp.asarray, weights), x)

    return features


def backbone_to_onnx(
    backbone: Backbone, weights: Weights, precision: str = "float32"
) -> onnx.ModelProto:
    """Returns a model from `pixels` to `features`, of the first stages, which `weights` holds."""
    features = backbone_function(backbone, weights, precision)
    return to_onnx(lambda pixels: {"features": features(pixels)}, pixels=backbone.pixels(1))


@contextmanager
def _plain_kernels() -> Iterator[None]:
    """Turns off the kernels that suit XLA alone, so that a convolution is traced as one."""
    before = os.environ.get("CARJAX_CPU_KERNELS", "")
    os.environ["CARJAX_CPU_KERNELS"] = "0"
    try:
        yield
    finally:
        os.environ["CARJAX_CPU_KERNELS"] = before
