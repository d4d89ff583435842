"""ConvNeXt (Liu et al. 2022), as timm lays it out."""

from collections.abc import Sequence
from dataclasses import dataclass

import flax.linen as nn
import jax

from carjax.models.families.architecture import Architecture
from carjax.models.families.transformer import Mlp
from carjax.models.layers import Conv, layer_norm, mean_pool

EPSILON = 1e-6


@dataclass(frozen=True)
class ConvNeXt(Architecture):
    depths: Sequence[int]
    width: int

    tuning_rate = 0.1
    bfloat16_gains_on_cpu = True
    unused_tensors = r"head\.fc\..*"
    checkpoint_names = (
        (r"^block_(\d)_", r"stages.\1.blocks."),
        (r"^downsample_(\d)", r"stages.\1.downsample"),
        (r"^pool", "head"),
    )

    def stages(self, precision: str) -> dict[str, nn.Module]:
        stages: dict[str, nn.Module] = {"stem": Stem(self.width, precision)}
        for group, depth in enumerate(self.depths):
            if group:
                stages[f"downsample_{group}"] = Downsample(precision)
            stages |= {f"block_{group}_{n}": Block(precision) for n in range(depth)}
        return stages | {"pool": NormalizedPool()}


class Stem(nn.Module):
    width: int
    precision: str

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        patches = Conv(self.width, 4, self.precision, 4, padding=0, use_bias=True, name="0")
        return layer_norm(EPSILON, "1")(patches(x))


class Downsample(nn.Module):
    precision: str

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        patches = Conv(2 * x.shape[-1], 2, self.precision, 2, padding=0, use_bias=True, name="1")
        return patches(layer_norm(EPSILON, "0")(x))


class Block(nn.Module):
    precision: str

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        width = x.shape[-1]
        y = Conv(width, 7, self.precision, use_bias=True, depthwise=True, name="conv_dw")(x)
        y = Mlp(4 * width, "gelu", self.precision, name="mlp")(layer_norm(EPSILON, "norm")(y))
        return x + y * self.param("gamma", nn.initializers.constant(1e-6), (width,))


class NormalizedPool(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        return layer_norm(EPSILON, "norm")(mean_pool(x))
