"""The Inception block: parallel branches, concatenated along the channels."""

from collections.abc import Callable
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp

from carjax.models.convolution import Pair
from carjax.models.layers import Conv, batch_norm


@dataclass(frozen=True)
class Unit:
    """A convolution with batch normalization and ReLU. By default it is named by its index."""

    features: int
    size: int | Pair = 1
    stride: int = 1
    padding: int | None = None
    name: str | None = None

    def module(self, precision: str, name: str | None = None) -> nn.Module:
        return UnitModule(self, precision, name=self.name or name)


# A step of a branch is a unit, a pooling, or units in parallel.
Branch = tuple[Unit | Callable[[jax.Array], jax.Array] | tuple[Unit, ...], ...]


def reduction(features: int, name: str | None = None) -> Unit:
    """A unit that halves the map."""
    return Unit(features, 3, stride=2, padding=0, name=name)


def avg_pool_3x3(x: jax.Array) -> jax.Array:
    return nn.avg_pool(x, (3, 3), padding="SAME", count_include_pad=False)


class UnitModule(nn.Module):
    unit: Unit
    precision: str

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        unit = self.unit
        conv = Conv(
            unit.features, unit.size, self.precision, unit.stride, unit.padding, name="conv"
        )
        return nn.relu(batch_norm(train, "bn", epsilon=1e-3)(conv(x)))


class Mixed(nn.Module):
    """Concatenates its branches. With `residual`, they are projected, scaled by it, and added."""

    branches: tuple[Branch, ...]
    precision: str
    first_number: int = 0
    residual: float | None = None
    activated: bool = True

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        numbered = enumerate(self.branches, self.first_number)
        joined = jnp.concatenate([self._branch(n, branch, x, train) for n, branch in numbered], -1)
        if self.residual is None:
            return joined
        projection = Conv(x.shape[-1], 1, self.precision, use_bias=True, name="conv2d")
        x += self.residual * projection(joined)
        return nn.relu(x) if self.activated else x

    @nn.nowrap
    def _branch(self, number: int, branch: Branch, x: jax.Array, train: bool) -> jax.Array:
        for index, step in enumerate(branch):
            if isinstance(step, Unit):
                name = f"branch{number}.{index}" if len(branch) > 1 else f"branch{number}"
                x = step.module(self.precision, name)(x, train)
            elif isinstance(step, tuple):
                x = jnp.concatenate([unit.module(self.precision)(x, train) for unit in step], -1)
            else:
                x = step(x)
        return x
