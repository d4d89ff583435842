"""Builds an ONNX graph, a node at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import xxhash
from onnx import helper, numpy_helper

from carjax.errors import CarjaxError
from carjax.onnx.tracing import BATCH, Op, is_batched

OPSET = 20  # The first with Gelu.
END = np.iinfo(np.int64).max  # As the end of a slice, the end of the axis.
MAX_BYTES = 2**31 - 2**24  # Protocol Buffers hold 2 GB, and the nodes need some of that.

# The name of a tensor in the graph, or an array that is known in advance.
Value = Any


def integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


class Graph:
    """Equal constants are stored once, and equal nodes are computed once."""

    def __init__(self, inputs: Mapping[str, Op]) -> None:
        self._inputs = inputs
        self._nodes: dict[Any, onnx.NodeProto] = {}
        self._constants: dict[str, np.ndarray] = {}
        self.scope: tuple[str, ...] = ()  # Goes into the names of new nodes, for profilers.

    def node(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        """Adds an ONNX operator that has one output, and returns its name."""
        return self.outputs_of(operator, 1, *inputs, **attributes)[0]

    def outputs_of(self, operator: str, count: int, *inputs: Value, **attributes: Any) -> list[str]:
        names = list(map(self._name, inputs))
        key = operator, *names, repr(attributes)
        if key not in self._nodes:
            name = "/".join([*self.scope, f"{operator}_{len(self._nodes)}"])
            outputs = [f"{name}:{n}" for n in range(count)]
            self._nodes[key] = helper.make_node(operator, names, outputs, name, **attributes)
        return list(self._nodes[key].output)

    def cast(self, x: Value, dtype: Any) -> Value:
        if isinstance(x, np.ndarray):
            return x.astype(dtype)
        return self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        if list(axes) == sorted(axes):
            return x
        if isinstance(x, np.ndarray):
            return x.transpose(axes)
        return self.node("Transpose", x, perm=list(map(int, axes)))

    def reshape(self, x: Value, old: Sequence[int], new: Sequence[int]) -> Value:
        if tuple(old) == tuple(new):
            return x
        if isinstance(x, np.ndarray):
            return x.reshape(new)
        if sum(map(is_batched, new)) > 1:
            return self.node("Reshape", x, self.sizes(new))
        return self.node("Reshape", x, integers(*(-1 if is_batched(n) else n for n in new)))

    def sizes(self, shape: Sequence[int]) -> Value:
        """Returns a traced shape as a vector, with the batch size that the graph is run at."""
        if not any(map(is_batched, shape)):
            return integers(*shape)
        batch = self.node("Shape", next(iter(self._inputs)), end=1)
        sizes = [
            self.node("Mul", batch, integers(n // BATCH)) if is_batched(n) else integers(n)
            for n in shape
        ]
        return self.node("Concat", *sizes, axis=0)

    def model(self, outputs: Mapping[str, tuple[Op, Value]]) -> onnx.ModelProto:
        """Returns the finished model, with these names for its outputs."""
        nodes = list(self._nodes.values())
        for name, (_, value) in outputs.items():
            nodes.append(helper.make_node("Identity", [self._name(value)], [name]))
        if (size := sum(array.nbytes for array in self._constants.values())) > MAX_BYTES:
            raise CarjaxError(
                f"The weights take {size / 1e9:.1f} GB, and an ONNX file holds 2. Try int8."
            )
        graph = helper.make_graph(
            nodes,
            "carjax",
            [_declare(name, op) for name, op in self._inputs.items()],
            [_declare(name, op) for name, (op, _) in outputs.items()],
        )
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="carjax")
        for name, array in self._constants.items():
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model

    def _name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value, order="C")
        digest = xxhash.xxh3_128(f"{array.dtype} {array.shape}".encode())
        digest.update(array.ravel().data)
        self._constants.setdefault(name := digest.hexdigest(), array)
        return name


def _declare(name: str, op: Op) -> onnx.ValueInfoProto:
    shape = ["batch" if n == BATCH else None if is_batched(n) else n for n in op.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(op.dtype), shape)
