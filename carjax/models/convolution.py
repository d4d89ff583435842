"""Convolution and max pooling, in the forms that run fastest on the hardware at hand."""

import functools
from typing import Any

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp

from carjax.models.precision import HIGHEST, floating, product


def convolve(
    x: jax.Array, kernel: jax.Array, stride: int, padding: tuple[int, int], precision: str
) -> jax.Array:
    """Channels last. A kernel with one input channel, on an input with more, is depthwise."""
    height, width, inputs, _ = kernel.shape
    groups, pads = x.shape[-1] // inputs, [(pad, pad) for pad in padding]
    if (height, width) == (1, 1):
        return _tile_by_tile(x[:, ::stride, ::stride], kernel, precision)
    if height == width == stride and groups == 1 and not any(padding):
        return _tile_by_tile(x, kernel, precision)
    if groups > 1 and jax.default_backend() == "cpu":
        return _depthwise(x, kernel, stride, pads)
    dtype = floating(precision)
    return jax.lax.conv_general_dilated(
        x.astype(dtype),
        kernel.astype(dtype),
        (stride, stride),
        pads,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
        precision=HIGHEST if dtype == "float32" else None,
    ).astype(jnp.float32)


def _tile_by_tile(x: jax.Array, kernel: jax.Array, precision: str) -> jax.Array:
    """Where windows do not overlap, a convolution is the faster matrix product."""
    size = len(kernel)
    down, across = (side // size for side in x.shape[1:3])
    x = x[:, : down * size, : across * size]
    tiles = einops.rearrange(x, "n (h y) (w x) c -> (n h w) (y x c)", y=size, x=size)
    rows = product("ni,io->no", tiles, kernel.reshape(tiles.shape[1], -1), precision)
    return rows.reshape(len(x), down, across, -1)


def _depthwise(x: jax.Array, kernel: jax.Array, stride: int, pads: list[Any]) -> jax.Array:
    """XLA's grouped convolution is many times slower on a CPU than this sum of shifted photos."""
    height, width = kernel.shape[:2]

    @jax.checkpoint
    def one_photo(photo: jax.Array) -> jax.Array:
        taps = _taps(jnp.pad(photo[None], [(0, 0), *pads, (0, 0)]), height, width, stride)
        products = map(jnp.multiply, taps, kernel.reshape(-1, kernel.shape[-1]))
        return functools.reduce(jnp.add, products)[0]

    return jax.lax.map(one_photo, x)  # One at a time, they stay in the processor's cache.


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
