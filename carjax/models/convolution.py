"""Convolution and max pooling, in the forms that run fastest on the hardware at hand."""

import functools
from typing import Any

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp

from carjax.models.precision import HIGHEST, einsum, float_dtype

Pair = tuple[int, int]
MOST_FUSED_TAPS = 9  # For a larger window, XLA writes out each shifted copy.
MOST_THIN_CHANNELS = 64


def convolve(
    x: jax.Array, kernel: jax.Array, stride: int, padding: Pair, precision: str
) -> jax.Array:
    """Channels last. A kernel with one input channel, on an input with more, is depthwise."""
    height, width, inputs, _ = kernel.shape
    groups, pads = x.shape[-1] // inputs, [(pad, pad) for pad in padding]
    dtype, on_cpu = float_dtype(precision), jax.default_backend() == "cpu"
    if on_cpu and dtype == "bfloat16" and gains_from_rounding(kernel):
        return _tap_by_tap(_padded(x, padding), kernel, stride)
    if (height, width) == (1, 1):
        return _tile_by_tile(x[:, ::stride, ::stride], kernel, precision)
    if height == width == stride and groups == 1 and not any(padding):
        return _tile_by_tile(x, kernel, precision)
    if groups > 1 and on_cpu:
        return _depthwise(x, kernel, stride, padding)
    dtype = "float32" if on_cpu else dtype
    return jax.lax.conv_general_dilated(
        x.astype(dtype),
        kernel.astype(dtype),
        (stride, stride),
        pads,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
        precision=HIGHEST if dtype == "float32" else None,
    ).astype(jnp.float32)


def gains_from_rounding(kernel: jax.Array) -> bool:
    """On a CPU, a matrix product gains from bfloat16 unless it is thin. A convolution does not."""
    return kernel.shape[:2] == (1, 1) or kernel.shape[2] > MOST_THIN_CHANNELS


def _tile_by_tile(x: jax.Array, kernel: jax.Array, precision: str) -> jax.Array:
    """Where windows do not overlap, a convolution is the faster matrix product."""
    size = len(kernel)
    down, across = (side // size for side in x.shape[1:3])
    x = x[:, : down * size, : across * size]
    tiles = einops.rearrange(x, "n (h y) (w x) c -> (n h w) (y x c)", y=size, x=size)
    rows = einsum("ni,io->no", tiles, kernel.reshape(tiles.shape[1], -1), precision)
    return rows.reshape(len(x), down, across, -1)


def _tap_by_tap(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    height, width, inputs, outputs = kernel.shape
    x, kernel = x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
    if height * width > 1:  # Or XLA would round it again for every tap.
        x = jax.lax.optimization_barrier(x)
    taps = _taps(x, height, width, stride)
    products = (
        (tap.reshape(-1, inputs) @ weights).astype(jnp.float32)
        for tap, weights in zip(taps, kernel.reshape(-1, inputs, outputs), strict=True)
    )
    return functools.reduce(jnp.add, products).reshape(*taps[0].shape[:3], outputs)


def _depthwise(x: jax.Array, kernel: jax.Array, stride: int, padding: Pair) -> jax.Array:
    """XLA's grouped convolution is many times slower on a CPU than a sum of shifted photos."""
    if kernel[..., 0, 0].size <= MOST_FUSED_TAPS:
        return _small_depthwise(x, kernel, stride, padding)

    @jax.checkpoint
    def one_photo(photo: jax.Array) -> jax.Array:
        return _shifted_sum(_padded(photo[None], padding), kernel, stride)[0]

    return jax.lax.map(one_photo, x)  # The copies of one photo stay in the processor's cache.


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _small_depthwise(x: jax.Array, kernel: jax.Array, stride: int, padding: Pair) -> jax.Array:
    return _shifted_sum(_padded(x, padding), kernel, stride)


def _depthwise_gradients(
    stride: int, padding: Pair, inputs: Any, gradient: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """As JAX would derive them, but with no shifted copy of the whole batch."""
    x, kernel = inputs
    height, width = kernel.shape[:2]
    spreading = [
        (size - 1 - pad, side + pad - (outputs - 1) * stride - 1, stride - 1)
        for size, pad, side, outputs in zip(
            (height, width), padding, x.shape[1:3], gradient.shape[1:3], strict=True
        )
    ]
    spread = jax.lax.pad(gradient, 0.0, [(0, 0, 0), *spreading, (0, 0, 0)])

    def add_photo(sums: list[jax.Array], photo: Any) -> tuple[list[jax.Array], None]:
        taps = _taps(_padded(photo[0][None], padding), height, width, stride)
        return [total + tap[0] * photo[1] for total, tap in zip(sums, taps, strict=True)], None

    zeros = [jnp.zeros(gradient.shape[1:])] * (height * width)
    sums, _ = jax.lax.scan(add_photo, zeros, (x, gradient))
    of_kernel = jnp.stack([total.sum((0, 1)) for total in sums]).reshape(kernel.shape)
    return _shifted_sum(spread, kernel[::-1, ::-1], 1), of_kernel


_small_depthwise.defvjp(lambda *given: (_small_depthwise(*given), given[:2]), _depthwise_gradients)


def _shifted_sum(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    height, width = kernel.shape[:2]
    weights = kernel.reshape(height * width, -1)
    return functools.reduce(jnp.add, map(jnp.multiply, _taps(x, height, width, stride), weights))


def _padded(x: jax.Array, padding: Pair) -> jax.Array:
    return jnp.pad(x, [(0, 0), *((pad, pad) for pad in padding), (0, 0)])


def max_pool(
    x: jax.Array, size: int = 3, stride: int = 2, padding: int = 0, ceil: bool = False
) -> jax.Array:
    """With `ceil`, a last window that hangs over the edge counts too."""
    overhangs = [ceil * (-(side + 2 * padding - size) % stride) for side in x.shape[1:3]]
    pads = [(padding, padding + overhang) for overhang in overhangs]
    if jax.default_backend() != "cpu":
        return nn.max_pool(x, (size, size), (stride, stride), pads)
    # On a CPU, the gradient of this chain of maxima is four times as fast as the built-in one.
    x = jnp.pad(x, [(0, 0), *pads, (0, 0)], constant_values=-jnp.inf)
    return functools.reduce(jnp.maximum, _taps(x, size, size, stride))


def _taps(x: jax.Array, height: int, width: int, stride: int) -> list[jax.Array]:
    """For each place in a window, the input that it meets at every output."""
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
