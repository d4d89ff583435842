"""The arithmetic of a backbone's products. Weights, sums and norms always stay in float32."""

import math
from functools import partial, reduce
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy._core._multiarray_umath import __cpu_features__

from carjax.config.defaults import PRECISIONS
from carjax.errors import CarjaxError

HIGHEST = jax.lax.Precision.HIGHEST
LARGEST_INT8 = 127
MIXED_CHANNELS = 16
HADAMARD = np.array([[1, 1], [1, -1]]) / 2**0.5


def resolve_precision(name: str, gains_on_cpu: bool, tolerates_int8: bool = False) -> str:
    """`auto` is the fastest that this hardware, this JAX and this backbone allow."""
    if name not in PRECISIONS:
        raise CarjaxError(f"The precision is one of {', '.join(PRECISIONS)}; not {name!r}.")
    if name != "auto":
        return name
    device = jax.local_devices()[0]
    if device.platform != "cpu":
        return "bfloat16" if float(getattr(device, "compute_capability", 8)) >= 8 else "float32"
    # Before 0.12, XLA's int8 kernel for the CPU is slower than its bfloat16 one.
    if tolerates_int8 and __cpu_features__.get("AVX512VNNI") and jax.__version_info__ >= (0, 12):
        return "int8"
    return "bfloat16" if gains_on_cpu and __cpu_features__.get("AVX512BF16") else "float32"


def float_dtype(precision: str) -> str:
    """Only dense layers work in int8. The rest of such a network works in this."""
    return resolve_precision("auto", gains_on_cpu=True) if precision == "int8" else precision


def has_fused_attention(precision: str, head_size: int) -> bool:
    """Whether cuDNN's kernel applies, which never holds the table of attention weights."""
    on_recent_gpu = jax.default_backend() == "gpu" and resolve_precision("auto", False) != "float32"
    return on_recent_gpu and precision != "float32" and head_size in range(8, 129, 8)


def einsum(subscripts: str, left: jax.Array, right: jax.Array, precision: str) -> jax.Array:
    """An einsum of two arrays at `precision`, returned in float32."""
    if float_dtype(precision) == "float32":
        return jnp.einsum(subscripts, left, right, precision=HIGHEST)
    return _bfloat16_einsum(subscripts, left, right)


# Left to itself, JAX would multiply the float32 gradient as it is, at half the speed.
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _bfloat16_einsum(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    factors = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    return jnp.einsum(subscripts, *factors, preferred_element_type=jnp.float32)


def _product_and_factors(subscripts: str, *factors: jax.Array) -> tuple[jax.Array, Any]:
    rounded = [factor.astype(jnp.bfloat16) for factor in factors]
    return _bfloat16_einsum(subscripts, *rounded), rounded


def _product_gradients(subscripts: str, factors: Any, gradient: jax.Array) -> tuple[Any, Any]:
    left, right, result = subscripts.replace("->", ",").split(",")
    return (
        _bfloat16_einsum(f"{result},{right}->{left}", gradient, factors[1]),
        _bfloat16_einsum(f"{left},{result}->{right}", factors[0], gradient),
    )


_bfloat16_einsum.defvjp(_product_and_factors, _product_gradients)


class Quantized(NamedTuple):
    """`steps * scale` is a matrix with its rows mixed, to within half a step."""

    steps: jax.Array
    scale: jax.Array

    @classmethod
    def of(cls, rows: jax.Array) -> Self:
        rows = _hadamard_rotation(rows)
        scale = abs(rows).max(1, keepdims=True) / LARGEST_INT8 + 1e-30
        return cls(jnp.rint(rows * (1 / scale)).astype(jnp.int8), scale)


def _hadamard_rotation(rows: jax.Array) -> jax.Array:
    """A rotation, which products do not see. It spreads the few large channels that set a scale."""
    size = math.gcd(rows.shape[1], MIXED_CHANNELS)
    rotation: Any = reduce(np.kron, [np.eye(1), *[HADAMARD] * int(math.log2(size))])
    return jnp.dot(rows.reshape(-1, size), rotation, precision=HIGHEST).reshape(rows.shape)


def cast_kernel(kernel: jax.Array, precision: str) -> Any:
    """A dense layer's kernel as `dense` multiplies it, so that inference rounds it only once."""
    if precision == "int8":
        return _quantized_kernel(kernel)
    return kernel.astype(jnp.dtype(precision), copy=False)


@jax.jit
def _quantized_kernel(kernel: jax.Array) -> Quantized:
    return jax.tree.map(jnp.transpose, Quantized.of(kernel.T))


def dense(rows: jax.Array, kernel: Any, precision: str) -> jax.Array:
    if precision != "int8":
        return einsum("ni,io->no", rows, kernel, precision)
    # Each row has its own scale, so that no photo's answer depends on its neighbors.
    left = Quantized.of(rows)
    right = kernel if isinstance(kernel, Quantized) else cast_kernel(kernel, precision)
    sums = jnp.dot(left.steps, right.steps, preferred_element_type=jnp.int32)
    return sums * left.scale * right.scale
