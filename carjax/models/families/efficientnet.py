"""EfficientNet (Tan and Le 2019) and MobileNetV3 (Howard et al. 2019), as timm lays them out.

Both are stacks of inverted residual blocks. timm's `tf_` variants keep TensorFlow's padding and
batch norm epsilon, which is what the field `tensorflow` means.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from carjax.models.families.architecture import Architecture
from carjax.models.layers import Conv, Weightless, batch_norm, mean_pool

Activation = Callable[[jax.Array], jax.Array]
SE_RATIO = 0.25


class BlockSpec(NamedTuple):
    size: int
    stride: int
    expansion: float
    features: int
    squeeze_excite: bool = True
    activation: Activation = nn.hard_swish


# The first block of each group, and how many blocks the group has in B0.
EFFICIENTNET_GROUPS = (
    (BlockSpec(3, 1, 1, 16), 1),
    (BlockSpec(3, 2, 6, 24), 2),
    (BlockSpec(5, 2, 6, 40), 2),
    (BlockSpec(3, 2, 6, 80), 3),
    (BlockSpec(5, 1, 6, 112), 3),
    (BlockSpec(5, 2, 6, 192), 4),
    (BlockSpec(3, 1, 6, 320), 1),
)
# The width and depth multipliers of B0 to B8.
EFFICIENTNET_WIDTHS = (1.0, 1.0, 1.1, 1.2, 1.4, 1.6, 1.8, 2.0, 2.2)
EFFICIENTNET_DEPTHS = (1.0, 1.1, 1.2, 1.4, 1.8, 2.2, 2.6, 3.1, 3.6)
MOBILENET_LARGE = (
    (BlockSpec(3, 1, 1, 16, False, nn.relu),),
    (BlockSpec(3, 2, 4, 24, False, nn.relu), BlockSpec(3, 1, 3, 24, False, nn.relu)),
    (BlockSpec(5, 2, 3, 40, True, nn.relu), *[BlockSpec(5, 1, 3, 40, True, nn.relu)] * 2),
    (BlockSpec(3, 2, 6, 80, False), *(BlockSpec(3, 1, e, 80, False) for e in (2.5, 2.3, 2.3))),
    (BlockSpec(3, 1, 6, 112),) * 2,
    (BlockSpec(5, 2, 6, 160), *[BlockSpec(5, 1, 6, 160)] * 2),
)
MOBILENET_SMALL = (
    (BlockSpec(3, 2, 1, 16, True, nn.relu),),
    (BlockSpec(3, 2, 4.5, 24, False, nn.relu), BlockSpec(3, 1, 3.67, 24, False, nn.relu)),
    (BlockSpec(5, 2, 4, 40), *[BlockSpec(5, 1, 6, 40)] * 2),
    (BlockSpec(5, 1, 3, 48),) * 2,
    (BlockSpec(5, 2, 6, 96), *[BlockSpec(5, 1, 6, 96)] * 2),
)


@dataclass(frozen=True)
class EfficientNet(Architecture):
    width: float = 1.0
    depth: float = 1.0
    tensorflow: bool = False

    unused_tensors = r"classifier\..*"
    checkpoint_names = (
        (r"^stem\.conv", "conv_stem"),
        (r"^head\.conv", "conv_head"),
        (r"^head\.bn1", "bn2"),
        (r"^stem\.", ""),
        (r"^block_(\d)_", r"blocks.\1."),
    )

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self | None:
        match = re.fullmatch(r"(tf_)?efficientnet_b([0-8])", config.get("architecture", ""))
        return cls.of_size(int(match[2]), bool(match[1])) if match else None

    @classmethod
    def of_size(cls, number: int, tensorflow: bool = False) -> Self:
        return cls(EFFICIENTNET_WIDTHS[number], EFFICIENTNET_DEPTHS[number], tensorflow)

    def stages(self, precision: str) -> dict[str, nn.Module]:
        common = precision, self.tensorflow
        stages: dict[str, nn.Module] = {
            "stem": ConvNorm(*common, round_channels(32 * self.width), nn.silu, size=3, stride=2)
        }
        for group, (first, count) in enumerate(EFFICIENTNET_GROUPS):
            spec = first._replace(features=round_channels(first.features * self.width))
            for n in range(math.ceil(count * self.depth)):
                spec = spec._replace(stride=1 if n else first.stride, activation=nn.silu)
                stages[f"block_{group}_{n}"] = InvertedResidual(*common, spec, hard_gate=False)
        head = ConvNorm(*common, round_channels(1280 * self.width), nn.silu)
        return stages | {"head": head, "pool": Weightless(mean_pool)}


@dataclass(frozen=True)
class MobileNetV3(Architecture):
    large: bool = True
    width: float = 1.0
    tensorflow: bool = False

    unused_tensors = r"classifier\..*"
    checkpoint_names = (
        (r"^stem\.conv", "conv_stem"),
        (r"^(stem|pool)\.", ""),
        (r"^block_(\d)_", r"blocks.\1."),
    )

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self | None:
        pattern = r"(tf_)?mobilenetv3_(large|small)_(\d{3})"
        match = re.fullmatch(pattern, config.get("architecture", ""))
        return cls(match[2] == "large", int(match[3]) / 100, bool(match[1])) if match else None

    def stages(self, precision: str) -> dict[str, nn.Module]:
        common = precision, self.tensorflow
        groups, last, features = (
            (MOBILENET_LARGE, 960, 1280) if self.large else (MOBILENET_SMALL, 576, 1024)
        )
        stem = 16 if self.width < 0.75 else round_channels(16 * self.width)
        stages: dict[str, nn.Module] = {
            "stem": ConvNorm(*common, stem, nn.hard_swish, size=3, stride=2)
        }
        for group, specs in enumerate(groups):
            for n, spec in enumerate(specs):
                spec = spec._replace(features=round_channels(spec.features * self.width))
                stages[f"block_{group}_{n}"] = InvertedResidual(*common, spec, hard_gate=True)
        widen = ConvNorm(*common, round_channels(last * self.width), nn.hard_swish)
        return stages | {f"block_{len(groups)}_0": widen, "pool": PooledHead(features, precision)}


def round_channels(channels: float) -> int:
    """The nearest multiple of 8 that is at most a tenth smaller."""
    nearest = max(8, int(channels + 4) // 8 * 8)
    return nearest + 8 * (nearest < 0.9 * channels)


class ConvStage(nn.Module):
    """The base of the stages that are made of convolutions with batch norm."""

    precision: str
    tensorflow: bool

    @nn.nowrap
    def conv(
        self, x: jax.Array, name: str, features: int | None, size: int = 1, stride: int = 1
    ) -> jax.Array:
        """Convolves to `features` channels, or depthwise if that is None."""
        padding = None
        if self.tensorflow and stride > 1:  # It pads the bottom and the right more.
            pads = jax.lax.padtype_to_pads(x.shape[1:3], (size, size), (stride, stride), "SAME")
            x, padding = jnp.pad(x, [(0, 0), *pads, (0, 0)]), 0
        shape = (features or x.shape[-1], size, self.precision, stride, padding)
        return Conv(*shape, depthwise=features is None, name=name)(x)

    @nn.nowrap
    def norm(self, x: jax.Array, name: str, train: bool) -> jax.Array:
        return batch_norm(train, name, 1e-3 if self.tensorflow else 1e-5)(x)


class ConvNorm(ConvStage):
    features: int
    activation: Activation
    size: int = 1
    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = self.conv(x, "conv", self.features, self.size, self.stride)
        return self.activation(self.norm(x, "bn1", train))


class InvertedResidual(ConvStage):
    """Expands the channels, convolves depthwise, gates the channels, and projects them back."""

    spec: BlockSpec
    hard_gate: bool  # MobileNetV3's squeeze-and-excitation, as opposed to EfficientNet's.

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        spec, inputs = self.spec, x.shape[-1]
        expands, norms = spec.expansion != 1, iter(("bn1", "bn2", "bn3"))
        y = x
        if expands:
            y = self.conv(y, "conv_pw", round_channels(inputs * spec.expansion))
            y = spec.activation(self.norm(y, next(norms), train))
        y = self.conv(y, "conv_dw", None, spec.size, spec.stride)
        y = spec.activation(self.norm(y, next(norms), train))
        if spec.squeeze_excite:
            y *= self._gate(y, inputs)
        y = self.conv(y, "conv_pwl" if expands else "conv_pw", spec.features)
        y = self.norm(y, next(norms), train)
        return x + y if spec.stride == 1 and inputs == spec.features else y

    @nn.nowrap
    def _gate(self, y: jax.Array, inputs: int) -> jax.Array:
        """Squeeze-and-excitation: a weight for each channel, from the means of all channels."""
        if self.hard_gate:
            hidden, activation, gate = (
                round_channels(SE_RATIO * y.shape[-1]),
                nn.relu,
                nn.hard_sigmoid,
            )
        else:
            hidden, activation, gate = round(SE_RATIO * inputs), nn.silu, nn.sigmoid
        reduce = Conv(hidden, 1, self.precision, use_bias=True, name="se.conv_reduce")
        expand = Conv(y.shape[-1], 1, self.precision, use_bias=True, name="se.conv_expand")
        return gate(expand(activation(reduce(y.mean((1, 2), keepdims=True)))))


class PooledHead(nn.Module):
    """MobileNetV3 has one more layer after its pooling."""

    features: int
    precision: str

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        layer = Conv(self.features, 1, self.precision, use_bias=True, name="conv_head")
        return nn.hard_swish(layer(x.mean((1, 2), keepdims=True)))[:, 0, 0]
