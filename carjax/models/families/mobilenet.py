"""MobileNet-v1 (Howard et al. 2017), as timm lays it out."""

from dataclasses import dataclass

import flax.linen as nn
import jax

from carjax.models.families.architecture import Architecture
from carjax.models.layers import Conv, Weightless, batch_norm, mean_pool

STEM_FEATURES = 32
DEPTHS = (1, 2, 2, 6, 2)  # Each group has twice the features of the one before.


@dataclass(frozen=True)
class MobileNet(Architecture):
    width: float = 1.0

    unused_tensors = r"classifier\..*"
    checkpoint_names = ((r"^stem\.", ""), (r"^block_(\d)_", r"blocks.\1."))

    def stages(self, precision: str) -> dict[str, nn.Module]:
        features = round(STEM_FEATURES * self.width)
        blocks = {
            f"block_{group}_{n}": Separable(
                features << group + 1, 2 if group and not n else 1, precision
            )
            for group, depth in enumerate(DEPTHS)
            for n in range(depth)
        }
        return {"stem": Stem(features, precision), **blocks, "pool": Weightless(mean_pool)}


class Stem(nn.Module):
    features: int
    precision: str

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = Conv(self.features, 3, self.precision, 2, name="conv_stem")(x)
        return nn.relu6(batch_norm(train, "bn1")(x))


class Separable(nn.Module):
    features: int
    stride: int
    precision: str

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = Conv(x.shape[-1], 3, self.precision, self.stride, depthwise=True, name="conv_dw")(x)
        x = nn.relu6(batch_norm(train, "bn1")(x))
        x = Conv(self.features, 1, self.precision, name="conv_pw")(x)
        return nn.relu6(batch_norm(train, "bn2")(x))
