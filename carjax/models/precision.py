"""Matrix products in float32, bfloat16 or int8. Weights, sums and norms always stay in float32."""

import math
from functools import partial, reduce
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from carjax.config.defaults import PRECISIONS
from carjax.errors import CarjaxError
from carjax.models import hardware

# Without this, a GPU multiplies float32 as TF32, which has a 10-bit mantissa.
HIGHEST = jax.lax.Precision.HIGHEST
AMPERE = 8  # The first compute capability with bfloat16.
INT8_MAX = 127
ROTATED_CHANNELS = 16
HADAMARD = np.array([[1, 1], [1, -1]]) / 2**0.5


def resolve_precision(name: str, gains_on_cpu: bool, tolerates_int8: bool = False) -> str:
    """Turns `auto` into the fastest precision for this hardware, this JAX and this network.

    `gains_on_cpu` says whether the network is faster in bfloat16 on a CPU that has it.
    """
    if name not in PRECISIONS:
        raise CarjaxError(f"The precision is one of {', '.join(PRECISIONS)}; not {name!r}.")
    if name != "auto":
        return name
    target = hardware.target()
    if target.platform != "cpu":
        has_bfloat16 = target.platform == "tpu" or target.compute_capability >= AMPERE
        return "bfloat16" if has_bfloat16 else "float32"
    if tolerates_int8 and "avx2" in target.cpu_features:
        return "int8"
    return "bfloat16" if gains_on_cpu and "avx512_bf16" in target.cpu_features else "float32"


def float_dtype(precision: str) -> str:
    """The type of the products that are not quantized. Only dense layers run in int8."""
    return resolve_precision("auto", gains_on_cpu=True) if precision == "int8" else precision


def has_fused_attention(precision: str, head_size: int) -> bool:
    """Whether cuDNN's flash attention applies, which never stores the attention weights."""
    recent_gpu = hardware.target().compute_capability >= AMPERE
    return recent_gpu and precision != "float32" and head_size in range(8, 129, 8)


def einsum(subscripts: str, left: jax.Array, right: jax.Array, precision: str) -> jax.Array:
    """An einsum of two arrays at `precision`, returned in float32."""
    if float_dtype(precision) == "float32":
        return jnp.einsum(subscripts, left, right, precision=HIGHEST)
    return _bfloat16_einsum(subscripts, left, right)


# JAX's own gradient would multiply the float32 cotangent without a cast, at half the speed.
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _bfloat16_einsum(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    operands = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    return jnp.einsum(subscripts, *operands, preferred_element_type=jnp.float32)


def _einsum_forward(subscripts: str, *operands: jax.Array) -> tuple[jax.Array, Any]:
    cast = [operand.astype(jnp.bfloat16) for operand in operands]
    return _bfloat16_einsum(subscripts, *cast), cast


def _einsum_backward(subscripts: str, operands: Any, gradient: jax.Array) -> tuple[Any, Any]:
    left, right, result = subscripts.replace("->", ",").split(",")
    return (
        _bfloat16_einsum(f"{result},{right}->{left}", gradient, operands[1]),
        _bfloat16_einsum(f"{left},{result}->{right}", operands[0], gradient),
    )


_bfloat16_einsum.defvjp(_einsum_forward, _einsum_backward)


class Quantized(NamedTuple):
    """A matrix in int8: `values * scale` approximates it after the Hadamard rotation."""

    values: jax.Array
    scale: jax.Array

    @classmethod
    def of(cls, rows: jax.Array) -> Self:
        """Quantizes `[rows, channels]`, with a scale for each row."""
        rows = _hadamard_rotation(rows)
        scale = abs(rows).max(1, keepdims=True) / INT8_MAX + 1e-30
        return cls(jnp.rint(rows * (1 / scale)).astype(jnp.int8), scale)


def _hadamard_rotation(rows: jax.Array) -> jax.Array:
    """Rotates each group of channels, to spread out the outliers that would set a row's scale.

    Both operands get the same rotation, so their product is unchanged.
    """
    size = math.gcd(rows.shape[1], ROTATED_CHANNELS)
    rotation: Any = reduce(np.kron, [np.eye(1), *[HADAMARD] * int(math.log2(size))])
    return jnp.dot(rows.reshape(-1, size), rotation, precision=HIGHEST).reshape(rows.shape)


def cast_kernel(kernel: jax.Array, precision: str) -> Any:
    """Casts or quantizes a kernel as `dense` would, so that inference does it only once."""
    if precision == "int8":
        return _quantize_kernel(kernel)
    return kernel.astype(jnp.dtype(precision), copy=False)


@jax.jit
def _quantize_kernel(kernel: jax.Array) -> Quantized:
    return jax.tree.map(jnp.transpose, Quantized.of(kernel.T))


def dense(rows: jax.Array, kernel: Any, precision: str) -> jax.Array:
    """Multiplies `[rows, inputs]` by an `[inputs, outputs]` kernel, which may be cast already."""
    if precision != "int8":
        return einsum("ni,io->no", rows, kernel, precision)
    # Each row has its own scale, so that no photo's answer depends on the rest of its batch.
    left = Quantized.of(rows)
    right = kernel if isinstance(kernel, Quantized) else _quantize_kernel(kernel)
    sums = jnp.dot(left.values, right.values, preferred_element_type=jnp.int32)
    return sums * left.scale * right.scale
