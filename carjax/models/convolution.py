"""Convolution and max pooling, in the forms that run fastest on the hardware at hand."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from carjax.models.precision import HIGHEST, product


def convolve(
    x: jax.Array, kernel: jax.Array, stride: int, padding: tuple[int, int], precision: str
) -> jax.Array:
    """Channels last. A kernel with one input channel, on an input with more, is depthwise."""
    height, width, inputs, features = kernel.shape
    groups, pads = x.shape[-1] // inputs, [(pad, pad) for pad in padding]
    if (height, width) == (1, 1):
        x = x[:, ::stride, ::stride]
        rows = product("ni,io->no", x.reshape(-1, inputs), kernel[0, 0], precision)
        return rows.reshape(*x.shape[:-1], features)
    if groups > 1 and jax.default_backend() == "cpu":
        # XLA's grouped convolution is many times slower on a CPU than this sum.
        taps = _taps(jnp.pad(x, [(0, 0), *pads, (0, 0)]), height, width, stride)
        return functools.reduce(jnp.add, map(jnp.multiply, taps, kernel.reshape(-1, features)))
    return jax.lax.conv_general_dilated(
        x.astype(precision),
        kernel.astype(precision),
        (stride, stride),
        pads,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
        precision=HIGHEST if precision == "float32" else None,
    ).astype(jnp.float32)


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
