"""Layers that the backbones share, with PyTorch's conventions so that its weights fit."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from carjax.models.convolution import Pair, convolve
from carjax.models.cpu_kernels import gains_from_bfloat16
from carjax.models.precision import cast_kernel, dense, float_dtype

MOMENTUM = 0.1  # As in PyTorch: the weight of a new batch in the running statistics.


class Linear(nn.Module):
    """A dense layer on the last axis."""

    features: int
    precision: str
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features))
        rows = dense(x.reshape(-1, x.shape[-1]), kernel, self.precision)
        if self.use_bias:
            rows += self.param("bias", nn.initializers.zeros, (self.features,))
        return rows.reshape(*x.shape[:-1], self.features)


class Conv(nn.Module):
    """A convolution. By default it pads by half its size, unlike Flax's `SAME` at stride 2."""

    features: int
    size: int | Pair
    precision: str
    stride: int = 1
    padding: int | None = None
    use_bias: bool = False
    depthwise: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        size = (self.size, self.size) if isinstance(self.size, int) else self.size
        shape = (*size, 1 if self.depthwise else x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        pad_y, pad_x = (side // 2 if self.padding is None else self.padding for side in size)
        y = convolve(x, kernel, self.stride, (pad_y, pad_x), self.precision)
        return y + self.param("bias", nn.initializers.zeros, shape[-1:]) if self.use_bias else y


def cast_kernels(weights: Any, precision: str) -> Any:
    """Casts or quantizes the kernels once, for inference. The results stay the same."""

    def cast(path: Any, array: jax.Array) -> Any:
        if path[-1].key != "kernel":
            return array
        if array.ndim == 2:
            return cast_kernel(array, precision)
        return cast_kernel(array, float_dtype(precision)) if gains_from_bfloat16(array) else array

    return jax.tree.map_with_path(cast, weights)


class Weightless(nn.Module):
    """A stage that is a plain function, such as a pooling."""

    function: Callable[[jax.Array], jax.Array]

    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        return self.function(x)


class BatchNorm(nn.Module):
    """Batch normalization that can reuse known moments, with a cheaper gradient than Flax's."""

    train: bool
    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array, known_moments: jax.Array | None = None) -> jax.Array:
        shape = x.shape[-1:]
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        running_variance = self.variable("batch_stats", "var", jnp.ones, shape)
        mean, variance = running_mean.value, running_variance.value
        if self.train:
            mean, variance = moments(x) if known_moments is None else known_moments
            running_mean.value += MOMENTUM * (mean - running_mean.value)
            running_variance.value += MOMENTUM * (variance - running_variance.value)
        factor = scale * jax.lax.rsqrt(variance + self.epsilon)
        return x * factor + (bias - mean * factor)


def moments(x: jax.Array) -> jax.Array:
    """Each channel's mean and variance, as `[2, channels]`."""
    axes = tuple(range(x.ndim - 1))
    mean = x.mean(axes)
    return jnp.stack([mean, jnp.maximum((x * x).mean(axes) - mean**2, 0)])


def batch_norm(train: bool, name: str, epsilon: float = 1e-5) -> BatchNorm:
    return BatchNorm(train, epsilon, name=name)


def layer_norm(epsilon: float, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(epsilon, name=name)


def exact_gelu(x: jax.Array) -> jax.Array:
    """GELU by the error function, which is PyTorch's default."""
    return x * ((1 + jax.lax.erf(x * 0.5**0.5)) / 2)


def adaptive_mean_pool(x: jax.Array, height: int, width: int) -> jax.Array:
    """Averages a map down or up to `height` x `width`, as PyTorch's `AdaptiveAvgPool2d` does."""

    def windows(old: int, new: int) -> np.ndarray:
        index, edges = np.arange(old), np.arange(new + 1)[:, None] * old / new
        inside = (index >= np.floor(edges[:-1])) & (index < np.ceil(edges[1:]))
        return inside / inside.sum(1, keepdims=True)

    if x.shape[1:3] == (height, width):
        return x
    rows, columns = windows(x.shape[1], height), windows(x.shape[2], width)
    return jnp.einsum("yh,xw,nhwc->nyxc", rows, columns, x, precision="highest")


def mean_pool(x: jax.Array) -> jax.Array:
    """Global average pooling, to `[batch, channels]`."""
    return x.mean(axis=(1, 2))
