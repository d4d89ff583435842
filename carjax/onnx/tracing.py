"""Traces a JAX function into a graph of its primitives, with every nested call inlined."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from jax.extend.core import Var

# Functions are traced at this batch size. It is a large prime, so the axes that grow with the batch
# are those whose size is a multiple of it. JAX's symbolic sizes would not allow `len(x)`.
BATCH = 100_003
# The primitives that only call another function, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
IDENTITIES = ("copy", "device_put", "name", "optimization_barrier", "stop_gradient")


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """One array, and the operation that computes it.

    Attributes:
      name: a JAX primitive's or a fusion's, or else "input" or "constant".
      scope: the `jax.named_scope`s and Flax modules around it, the outermost first.
      output: which result it is, for a primitive that has several.
    """

    name: str
    inputs: tuple["Op", ...]
    params: dict[str, Any]
    shape: tuple[int, ...]
    dtype: np.dtype
    scope: tuple[str, ...] = ()
    primitive: Any = None
    output: int = 0

    @classmethod
    def input(cls, shape: Sequence[int], dtype: Any) -> Self:
        return cls("input", (), {}, tuple(shape), np.dtype(dtype))

    @classmethod
    def constant(cls, value: Any, dtype: Any) -> Self:
        value = np.asarray(value, dtype)
        return cls("constant", (), {"value": value}, value.shape, value.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)


def is_batched(size: int) -> bool:
    return size > 0 and size % BATCH == 0


def trace(function: Callable[..., Any], inputs: Sequence[Op]) -> Any:
    """Returns `function(*inputs)`, with an op in place of each array."""
    shapes = [jax.ShapeDtypeStruct(op.shape, op.dtype) for op in inputs]
    jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
    return jax.tree.unflatten(jax.tree.structure(results), _inline(jaxpr, inputs, ()))


def _inline(jaxpr: Any, inputs: Sequence[Op], outer_scope: tuple[str, ...]) -> list[Op]:
    constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    ops = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, constants, strict=True):
        ops[variable] = Op.constant(value, variable.aval.dtype)

    def read(atom: Any) -> Op:
        return ops[atom] if isinstance(atom, Var) else Op.constant(atom.val, atom.aval.dtype)

    for equation in jaxpr.eqns:
        primitive, params = equation.primitive, equation.params
        name, operands = primitive.name, tuple(map(read, equation.invars))
        scope = (*outer_scope, *filter(None, str(equation.source_info.name_stack).split("/")))
        is_idle_cast = name == "convert_element_type" and params["new_dtype"] == operands[0].dtype
        results: Sequence[Op]
        if name in CALLS:
            results = _inline(params[CALLS[name]], operands, scope)
        elif name in IDENTITIES or is_idle_cast:
            results = operands
        else:
            results = [
                Op(
                    name,
                    operands,
                    params,
                    result.aval.shape,
                    result.aval.dtype,
                    scope,
                    primitive,
                    n,
                )
                for n, result in enumerate(equation.outvars)
            ]
        ops.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))
