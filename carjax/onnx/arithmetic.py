"""Rules for elementwise operations, reductions, and the fused layers."""

import numpy as np

from carjax.onnx.graph import Graph, Value, integers
from carjax.onnx.rules import Unsupported, rule
from carjax.onnx.tracing import Op

# ONNX names these the same, with a capital.
SAME_NAMES = (
    *("abs", "add", "ceil", "cos", "div", "erf", "exp", "floor", "log", "max", "min", "mul"),
    *("neg", "pow", "relu", "sign", "sin", "sqrt", "sub", "tanh", "and", "not", "or", "xor"),
)
ELEMENTWISE = {name: name.capitalize() for name in SAME_NAMES} | {
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
    "logistic": "Sigmoid",
}
REDUCTIONS = {
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "reduce_prod": "ReduceProd",
    "reduce_sum": "ReduceSum",
}


@rule(*ELEMENTWISE)
def elementwise(graph: Graph, op: Op, *inputs: Value) -> Value:
    return graph.node(ELEMENTWISE[op.name], *inputs)


@rule("ne")
def not_equal(graph: Graph, op: Op, left: Value, right: Value) -> Value:
    return graph.node("Not", graph.node("Equal", left, right))


@rule("rem")
def remainder(graph: Graph, op: Op, left: Value, right: Value) -> Value:
    return graph.node("Mod", left, right, fmod=1)


@rule("is_finite")
def is_finite(graph: Graph, op: Op, x: Value) -> Value:
    return graph.node("Less", graph.node("Abs", x), np.array(np.inf, op.inputs[0].dtype))


@rule("rsqrt")
def rsqrt(graph: Graph, op: Op, x: Value) -> Value:
    return graph.node("Reciprocal", graph.node("Sqrt", x))


@rule("log1p")
def log1p(graph: Graph, op: Op, x: Value) -> Value:
    return graph.node("Log", graph.node("Add", x, np.array(1, op.dtype)))


@rule("erfc")
def erfc(graph: Graph, op: Op, x: Value) -> Value:
    return graph.node("Sub", np.array(1, op.dtype), graph.node("Erf", x))


@rule("square", "integer_pow")
def power(graph: Graph, op: Op, x: Value) -> Value:
    exponent = op.params.get("y", 2)
    if exponent == 2:
        return graph.node("Mul", x, x)
    return graph.node("Pow", x, np.array(exponent, op.dtype))


@rule("round")
def round_to_even(graph: Graph, op: Op, x: Value) -> Value:
    if op.params["rounding_method"].name != "TO_NEAREST_EVEN":
        raise Unsupported(op, " away from zero")
    return graph.node("Round", x)


@rule("convert_element_type")
def cast(graph: Graph, op: Op, x: Value) -> Value:
    return graph.cast(x, op.dtype)


@rule("select_n")
def select(graph: Graph, op: Op, condition: Value, *cases: Value) -> Value:
    if op.inputs[0].dtype != bool:
        raise Unsupported(op, " by an integer")
    return graph.node("Where", condition, cases[1], cases[0])


@rule(*REDUCTIONS)
def reduce(graph: Graph, op: Op, x: Value) -> Value:
    axes = integers(*op.params["axes"])
    return graph.node(REDUCTIONS[op.name], x, axes, keepdims=0) if len(axes) else x


@rule("reduce_and", "reduce_or")
def reduce_booleans(graph: Graph, op: Op, x: Value) -> Value:
    operator = "ReduceMin" if op.name == "reduce_and" else "ReduceMax"
    axes = integers(*op.params["axes"])
    return graph.cast(graph.node(operator, graph.cast(x, np.int32), axes, keepdims=0), bool)


@rule("argmax", "argmin")
def argmax(graph: Graph, op: Op, x: Value) -> Value:
    operator = "ArgMax" if op.name == "argmax" else "ArgMin"
    x = graph.cast(x, np.int32) if op.inputs[0].dtype == bool else x
    return graph.cast(graph.node(operator, x, axis=op.params["axes"][0], keepdims=0), op.dtype)


@rule("cumsum")
def cumsum(graph: Graph, op: Op, x: Value) -> Value:
    return graph.node("CumSum", x, np.int64(op.params["axis"]), reverse=int(op.params["reverse"]))


@rule("softmax", "gelu")
def activation(graph: Graph, op: Op, x: Value) -> Value:
    return graph.node(op.name.capitalize(), x, **op.params)


@rule("relu6")
def relu6(graph: Graph, op: Op, x: Value) -> Value:
    return graph.node("Clip", x, np.float32(0), np.float32(6))


@rule("hard_sigmoid")
def hard_sigmoid(graph: Graph, op: Op, x: Value) -> Value:
    return graph.node("HardSigmoid", x, alpha=1 / 6, beta=0.5)


@rule("layer_norm")
def layer_norm(graph: Graph, op: Op, x: Value, scale: Value, bias: Value, epsilon: Value) -> Value:
    return graph.node("LayerNormalization", x, scale, bias, epsilon=float(epsilon))


@rule("add_bias")
def add_bias(graph: Graph, op: Op, x: Value, bias: Value) -> Value:
    return graph.node("Add", x, graph.reshape(bias, op.inputs[1].shape, op.shape[-1:]))
