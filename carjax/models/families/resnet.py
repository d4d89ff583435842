"""ResNets (He et al. 2015), as timm, torchvision and transformers lay them out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from carjax.models.convolution import max_pool
from carjax.models.families.architecture import Architecture
from carjax.models.layers import Conv, Weightless, batch_norm, mean_pool
from carjax.models.precision import float_dtype


@dataclass(frozen=True)
class ResNet(Architecture):
    depths: Sequence[int]
    bottleneck: bool
    width: int = 64

    unused_tensors = r"fc\..*"
    checkpoint_names: ClassVar[tuple[tuple[str, str], ...]] = (
        (r"stem\.", ""),
        (r"(layer\d)_", r"\1."),
    )

    @property
    def bfloat16_gains_on_cpu(self) -> bool:  # type: ignore[override]
        return self.bottleneck

    def stages(self, precision: str) -> dict[str, nn.Module]:
        blocks = {
            f"layer{layer + 1}_{n}": Residual(
                self.width << layer, 2 if layer and not n else 1, self.bottleneck, precision
            )
            for layer, depth in enumerate(self.depths)
            for n in range(depth)
        }
        return {"stem": Stem(self.width, precision), **blocks, "pool": Weightless(mean_pool)}


@dataclass(frozen=True)
class TransformersResNet(ResNet):
    """The same network under the names of transformers, which counts from 0."""

    examples = ("microsoft/resnet-50",)
    optional_prefix = "resnet."
    unused_tensors = r"classifier\..*"
    checkpoint_names = (
        (r"^stem\.conv1", "embedder.embedder.convolution"),
        (r"^stem\.bn1", "embedder.embedder.normalization"),
        *((rf"^layer{n + 1}_", f"encoder.stages.{n}.layers.") for n in range(4)),
        *((rf"\.conv{n + 1}", f".layer.{n}.convolution") for n in range(3)),
        *((rf"\.bn{n + 1}", f".layer.{n}.normalization") for n in range(3)),
        (r"\.downsample\.0", ".shortcut.convolution"),
        (r"\.downsample\.1", ".shortcut.normalization"),
    )

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self | None:
        if config.get("model_type") != "resnet" or config.get("hidden_act", "relu") != "relu":
            return None
        # These move a stride, which no tensor's shape would show.
        if config.get("downsample_in_first_stage") or config.get("downsample_in_bottleneck"):
            return None
        bottleneck = config.get("layer_type", "bottleneck") == "bottleneck"
        depths = tuple(config.get("depths", (3, 4, 6, 3)))
        return cls(depths, bottleneck, config.get("embedding_size", 64))


class Stem(nn.Module):
    width: int
    precision: str

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = batch_norm(train, "bn1")(Conv(self.width, 7, self.precision, 2, name="conv1")(x))
        # This is the largest map, and the next convolution would cast it anyway.
        x = x.astype(float_dtype(self.precision))
        return nn.relu(max_pool(x, padding=1)).astype(jnp.float32)


class Residual(nn.Module):
    width: int
    stride: int
    bottleneck: bool
    precision: str

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        width, stride = self.width, self.stride
        if self.bottleneck:
            convolutions = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        else:
            convolutions = [(width, 3, stride), (width, 3, 1)]
        branch = x
        for n, (features, size, step) in enumerate(convolutions, 1):
            branch = nn.relu(branch) if n > 1 else branch
            branch = Conv(features, size, self.precision, step, name=f"conv{n}")(branch)
            branch = batch_norm(train, f"bn{n}")(branch)
        if x.shape != branch.shape:
            x = Conv(branch.shape[-1], 1, self.precision, stride, name="downsample.0")(x)
            x = batch_norm(train, "downsample.1")(x)
        return nn.relu(x + branch)
