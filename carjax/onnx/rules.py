"""The registry of rules, and the walk that applies them to a traced function.

A rule takes the graph, an op, and the values of the op's inputs, and returns the op's value.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from carjax.errors import CarjaxError
from carjax.onnx.fusions import fuse
from carjax.onnx.graph import Graph, Value
from carjax.onnx.tracing import Op, is_batched

Rule = Callable[..., Value]
RULES: dict[str, Rule] = {}


class Unsupported(CarjaxError):
    def __init__(self, op: Op, variant: str = "") -> None:
        place = f", which {'/'.join(op.scope)} uses" if op.scope else ""
        super().__init__(f"The ONNX export has no rule for JAX's `{op.name}`{variant}{place}.")


def rule(*primitives: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(primitives, function))
        return function

    return register


def translate(graph: Graph, outputs: Any, inputs: Mapping[Op, Value]) -> Any:
    """Adds to the graph what a tree of ops needs, and returns their values in the same tree."""
    values = dict(inputs)
    # A stack and not recursion, since a network is thousands of ops deep.
    stack = [(op, fuse(op)) for op in jax.tree.leaves(outputs)]
    while stack:
        op, fused = stack[-1]
        if op not in values:
            if missing := [each for each in fused.inputs if each not in values]:
                stack += [(each, fuse(each)) for each in missing]
                continue
            values[op] = _apply(graph, fused, [values[each] for each in fused.inputs])
        stack.pop()
    return jax.tree.map(values.__getitem__, outputs)


def _apply(graph: Graph, op: Op, inputs: list[Value]) -> Value:
    is_fixed = not any(map(is_batched, op.shape))
    if op.name == "constant":
        if not is_fixed:
            raise CarjaxError("A NumPy array with a row for each photo cannot be exported to ONNX.")
        return op.params["value"]
    if is_fixed and op.primitive and all(isinstance(value, np.ndarray) for value in inputs):
        result = op.primitive.bind(*inputs, **op.params)  # It depends on the weights alone.
        return np.asarray(result[op.output] if op.primitive.multiple_results else result)
    if op.name not in RULES:
        raise Unsupported(op)
    graph.scope = op.scope
    return RULES[op.name](graph, op, *inputs)
