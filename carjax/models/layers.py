"""Layers that the backbones share, with PyTorch's conventions so that its weights fit."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from carjax.models.precision import HIGHEST, product


class Linear(nn.Module):
    features: int
    precision: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        rows = product("ni,io->no", x.reshape(-1, x.shape[-1]), kernel, self.precision) + bias
        return rows.reshape(*x.shape[:-1], self.features)


def convolution(features: int, size: int, stride: int, precision: str, name: str) -> nn.Conv:
    """Pads both sides alike, which Flax's `SAME` does not at stride 2."""
    return nn.Conv(
        features,
        (size, size),
        stride,
        padding=size // 2,
        use_bias=False,
        dtype=precision,
        precision=HIGHEST if precision == "float32" else None,
        kernel_init=nn.initializers.he_normal(),
        name=name,
    )


def batch_norm(train: bool, name: str) -> nn.BatchNorm:
    return nn.BatchNorm(not train, momentum=0.9, epsilon=1e-5, dtype=jnp.float32, name=name)


def layer_norm(epsilon: float, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(epsilon, name=name)
