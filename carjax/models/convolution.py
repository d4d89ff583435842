"""Convolution and max pooling on `[batch, height, width, channels]`, by plain `lax` operations.

These run on accelerators, and are the reference for the faster forms in `cpu_kernels.py`.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from carjax.models import cpu_kernels
from carjax.models.cpu_kernels import Pair
from carjax.models.precision import HIGHEST, float_dtype


def convolve(
    x: jax.Array, kernel: jax.Array, stride: int, padding: Pair, precision: str
) -> jax.Array:
    """Convolves with a `[height, width, inputs, outputs]` kernel, and returns float32.

    A kernel with one input channel, on an image with more, is depthwise.
    """
    dtype = float_dtype(precision)
    if cpu_kernels.enabled():
        if (result := cpu_kernels.convolve(x, kernel, stride, padding, precision)) is not None:
            return result
        dtype = "float32"  # XLA's convolution on a CPU gains nothing from bfloat16.
    return jax.lax.conv_general_dilated(
        x.astype(dtype),
        kernel.astype(dtype),
        (stride, stride),
        [(pad, pad) for pad in padding],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
        precision=HIGHEST if dtype == "float32" else None,
    ).astype(jnp.float32)


def max_pool(
    x: jax.Array, size: int = 3, stride: int = 2, padding: int = 0, ceil: bool = False
) -> jax.Array:
    """Takes each window's maximum. `ceil` is PyTorch's `ceil_mode`."""
    overhangs = [ceil * (-(side + 2 * padding - size) % stride) for side in x.shape[1:3]]
    pads = [(padding, padding + overhang) for overhang in overhangs]
    if cpu_kernels.enabled():
        return cpu_kernels.max_pool(x, size, stride, pads)
    return nn.max_pool(x, (size, size), (stride, stride), pads)
