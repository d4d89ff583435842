"""Convolution and max pooling in forms that XLA runs faster on a CPU than its own operations.

`CARJAX_CPU_KERNELS=0` turns them all off. The reference is in `convolution.py`.
"""

import functools
import os
from typing import Any

import einops
import jax
import jax.numpy as jnp

from carjax.models import hardware
from carjax.models.precision import einsum, float_dtype

Pair = tuple[int, int]
MAX_FUSED_TAPS = 9  # For a larger window, XLA writes each shifted copy out to memory.
MAX_THIN_CHANNELS = 64


def enabled() -> bool:
    """Whether these kernels replace the `lax` operations. It is read when a function is traced."""
    return hardware.target().platform == "cpu" and os.environ.get("CARJAX_CPU_KERNELS") != "0"


def convolve(
    x: jax.Array, kernel: jax.Array, stride: int, padding: Pair, precision: str
) -> jax.Array | None:
    """Convolves by the fastest kernel, or returns None where that is XLA's own in float32."""
    height, width, inputs, _ = kernel.shape
    if x.shape[-1] > inputs:
        return _depthwise(x, kernel, stride, padding)
    if float_dtype(precision) == "bfloat16" and gains_from_bfloat16(kernel):
        return _matmul_per_tap(_pad(x, padding), kernel, stride)
    if height == width == 1 and not any(padding):
        return _matmul_per_patch(x[:, ::stride, ::stride], kernel, precision)
    if height == width == stride and not any(padding):
        return _matmul_per_patch(x, kernel, precision)
    return None


def gains_from_bfloat16(kernel: jax.Array) -> bool:
    """Whether a convolution is faster as bfloat16 matrix products. Thin products are not."""
    return kernel.shape[:2] == (1, 1) or kernel.shape[2] > MAX_THIN_CHANNELS


def max_pool(x: jax.Array, size: int, stride: int, pads: list[Pair]) -> jax.Array:
    """Pools by a chain of maxima, whose gradient is four times as fast as `reduce_window`'s."""
    x = jnp.pad(x, [(0, 0), *pads, (0, 0)], constant_values=-jnp.inf)
    return functools.reduce(jnp.maximum, _taps(x, size, size, stride))


def _matmul_per_patch(x: jax.Array, kernel: jax.Array, precision: str) -> jax.Array:
    """A convolution whose windows do not overlap, as one matrix product."""
    size = len(kernel)
    rows, columns = (side // size for side in x.shape[1:3])
    x = x[:, : rows * size, : columns * size]
    patches = einops.rearrange(x, "n (h y) (w x) c -> (n h w) (y x c)", y=size, x=size)
    outputs = einsum("ni,io->no", patches, kernel.reshape(patches.shape[1], -1), precision)
    return outputs.reshape(len(x), rows, columns, -1)


def _matmul_per_tap(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """A convolution as a sum of bfloat16 matrix products, one for each position in the window."""
    height, width, inputs, outputs = kernel.shape
    x, kernel = x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
    if height * width > 1:  # Without the barrier, XLA repeats the cast for every tap.
        x = jax.lax.optimization_barrier(x)
    taps = _taps(x, height, width, stride)
    products = (
        (tap.reshape(-1, inputs) @ weights).astype(jnp.float32)
        for tap, weights in zip(taps, kernel.reshape(-1, inputs, outputs), strict=True)
    )
    return functools.reduce(jnp.add, products).reshape(*taps[0].shape[:3], outputs)


def _depthwise(x: jax.Array, kernel: jax.Array, stride: int, padding: Pair) -> jax.Array:
    """A depthwise convolution as a sum of shifted images, which is many times faster than XLA's."""
    if kernel.shape[0] * kernel.shape[1] <= MAX_FUSED_TAPS:
        return _small_depthwise(x, kernel, stride, padding)

    @jax.checkpoint
    def one_image(image: jax.Array) -> jax.Array:
        return _shifted_sum(_pad(image[None], padding), kernel, stride)[0]

    return jax.lax.map(one_image, x)  # The copies of one image stay in the processor's cache.


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _small_depthwise(x: jax.Array, kernel: jax.Array, stride: int, padding: Pair) -> jax.Array:
    return _shifted_sum(_pad(x, padding), kernel, stride)


def _depthwise_forward(x: jax.Array, kernel: jax.Array, stride: int, padding: Pair) -> Any:
    return _small_depthwise(x, kernel, stride, padding), (x, kernel)


def _depthwise_backward(
    stride: int, padding: Pair, inputs: Any, gradient: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The gradients that JAX would derive, without its shifted copies of the whole batch."""
    x, kernel = inputs
    height, width = kernel.shape[:2]
    dilation = [
        (size - 1 - pad, side + pad - (outputs - 1) * stride - 1, stride - 1)
        for size, pad, side, outputs in zip(
            (height, width), padding, x.shape[1:3], gradient.shape[1:3], strict=True
        )
    ]
    dilated = jax.lax.pad(gradient, 0.0, [(0, 0, 0), *dilation, (0, 0, 0)])

    def add_image(sums: list[jax.Array], example: Any) -> tuple[list[jax.Array], None]:
        image, cotangent = example
        taps = _taps(_pad(image[None], padding), height, width, stride)
        return [total + tap[0] * cotangent for total, tap in zip(sums, taps, strict=True)], None

    zeros = [jnp.zeros(gradient.shape[1:])] * (height * width)
    sums, _ = jax.lax.scan(add_image, zeros, (x, gradient))
    kernel_gradient = jnp.stack([total.sum((0, 1)) for total in sums]).reshape(kernel.shape)
    return _shifted_sum(dilated, kernel[::-1, ::-1], 1), kernel_gradient


_small_depthwise.defvjp(_depthwise_forward, _depthwise_backward)


def _shifted_sum(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    height, width = kernel.shape[:2]
    weights = kernel.reshape(height * width, -1)
    return functools.reduce(jnp.add, map(jnp.multiply, _taps(x, height, width, stride), weights))


def _pad(x: jax.Array, padding: Pair) -> jax.Array:
    return jnp.pad(x, [(0, 0), *((pad, pad) for pad in padding), (0, 0)])


def _taps(x: jax.Array, height: int, width: int, stride: int) -> list[jax.Array]:
    """For each position in the window, the strided slice of `x` that it is multiplied with."""
    count, rows, columns, channels = x.shape
    return [
        jax.lax.slice(
            x,
            (0, top, left, 0),
            (count, top + rows - height + 1, left + columns - width + 1, channels),
            (1, stride, stride, 1),
        )
        for top in range(height)
        for left in range(width)
    ]
