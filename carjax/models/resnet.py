"""ResNets (He et al. 2015), as timm and torchvision lay them out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax

from carjax.models.layers import batch_norm, convolution

# Blocks in each layer, and whether they are bottlenecks.
VARIANTS = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet26": ((2, 2, 2, 2), True),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}


@dataclass(frozen=True)
class ResNet:
    depths: Sequence[int]
    bottleneck: bool
    width: int = 64

    tuning_rate: ClassVar[float] = 1.0
    bfloat16_gains_on_cpu: ClassVar[bool] = False
    unused_tensors: ClassVar[str] = r"fc\..*|.*\.num_batches_tracked"
    checkpoint_names: ClassVar[tuple[tuple[str, str], ...]] = (
        (r"^stem\.", ""),
        (r"^(layer\d)_", r"\1."),
        (r"shortcut_conv", "downsample.0"),
        (r"shortcut_bn", "downsample.1"),
    )

    @classmethod
    def from_checkpoint(cls, config: Mapping[str, Any]) -> Self | None:
        variant = VARIANTS.get(config.get("architecture", ""))
        return cls(*variant) if variant else None

    def stages(self, precision: str) -> dict[str, nn.Module]:
        blocks = {
            f"layer{layer + 1}_{n}": Residual(
                self.width << layer, 2 if layer and not n else 1, self.bottleneck, precision
            )
            for layer, depth in enumerate(self.depths)
            for n in range(depth)
        }
        return {"stem": Stem(self.width, precision), **blocks, "pool": MeanPool()}


class Stem(nn.Module):
    width: int
    precision: str

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = batch_norm(train, "bn1")(convolution(self.width, 7, 2, self.precision, "conv1")(x))
        return nn.max_pool(nn.relu(x), (3, 3), (2, 2), ((1, 1), (1, 1)))


class Residual(nn.Module):
    width: int
    stride: int
    bottleneck: bool
    precision: str

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        if self.bottleneck:
            convolutions = [
                (self.width, 1, 1),
                (self.width, 3, self.stride),
                (4 * self.width, 1, 1),
            ]
        else:
            convolutions = [(self.width, 3, self.stride), (self.width, 3, 1)]
        branch = x
        for n, (features, size, stride) in enumerate(convolutions, 1):
            branch = nn.relu(branch) if n > 1 else branch
            branch = convolution(features, size, stride, self.precision, f"conv{n}")(branch)
            branch = batch_norm(train, f"bn{n}")(branch)
        if x.shape != branch.shape:
            x = convolution(branch.shape[-1], 1, self.stride, self.precision, "shortcut_conv")(x)
            x = batch_norm(train, "shortcut_bn")(x)
        return nn.relu(x + branch)


class MeanPool(nn.Module):
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        return x.mean(axis=(1, 2))
