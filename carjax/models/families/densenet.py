"""DenseNets (Huang et al. 2017), as timm and torchvision lay them out."""

from collections.abc import Sequence
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp

from carjax.models.families.architecture import Architecture
from carjax.models.families.resnet import Stem
from carjax.models.layers import Conv, batch_norm, mean_pool, moments


@dataclass(frozen=True)
class DenseNet(Architecture):
    depths: Sequence[int]
    growth: int

    unused_tensors = r"classifier\..*"
    checkpoint_names = (
        (r"^stem\.conv1", "conv0"),
        (r"^stem\.bn1", "norm0"),
        (r"^pool\.", ""),
        (r"^", "features."),
    )

    def stages(self, precision: str) -> dict[str, nn.Module]:
        stages: dict[str, nn.Module] = {"stem": Stem(2 * self.growth, precision)}
        for n, depth in enumerate(self.depths, 1):
            stages[f"denseblock{n}"] = DenseBlock(depth, self.growth, precision)
            if n < len(self.depths):
                stages[f"transition{n}"] = Transition(precision)
        return stages | {"pool": NormalizedPool()}


class DenseBlock(nn.Module):
    depth: int
    growth: int
    precision: str

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        # Every layer normalizes all earlier outputs, so their moments are computed only once.
        known = moments(x)
        for layer in (f"denselayer{n + 1}" for n in range(self.depth)):
            new = nn.relu(batch_norm(train, f"{layer}.norm1")(x, known))
            new = Conv(4 * self.growth, 1, self.precision, name=f"{layer}.conv1")(new)
            new = nn.relu(batch_norm(train, f"{layer}.norm2")(new))
            new = Conv(self.growth, 3, self.precision, name=f"{layer}.conv2")(new)
            x, known = jnp.concatenate([x, new], -1), jnp.concatenate([known, moments(new)], -1)
        return x


class Transition(nn.Module):
    precision: str

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        # The mean and a 1 x 1 convolution commute, and this order takes a quarter of the work.
        x = nn.avg_pool(nn.relu(batch_norm(train, "norm")(x)), (2, 2), (2, 2))
        return Conv(x.shape[-1] // 2, 1, self.precision, name="conv")(x)


class NormalizedPool(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        return mean_pool(nn.relu(batch_norm(train, "norm5")(x)))
