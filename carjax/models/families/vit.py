"""The plain vision transformer (Dosovitskiy et al. 2021), pooled by its class token."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax

from carjax.models.families.architecture import Architecture
from carjax.models.families.transformer import Patches, Transformer, add_class_token, from_fields
from carjax.models.layers import layer_norm

# How transformers names the weights of its ViT and of the networks that it derives from that.
VIT_NAMES = (
    (r"^stem\.patches", "embeddings.patch_embeddings.projection"),
    (r"^stem", "embeddings"),
    (r"\.(query|key|value)\.", r".attention.attention.\1."),
    (r"\.out\.", ".attention.output.dense."),
    (r"^block_", "encoder.layer."),
    (r"^pool\.", ""),
)
# The width and the depth. Every head has 64 channels.
SIZES = {"tiny": (192, 12), "small": (384, 12), "base": (768, 12), "large": (1024, 24)}


@dataclass(frozen=True)
class Vit(Transformer, Architecture):
    """As transformers lays it out. The fields have the names and defaults of its config.json."""

    layer_norm_eps: float = 1e-12

    tuning_rate = 0.02
    bfloat16_gains_on_cpu = True
    examples: ClassVar[tuple[str, ...]] = ("google/vit-base-patch16-224",)
    optional_prefix = "vit."
    unused_tensors = r"(pooler|classifier)\..*"
    checkpoint_names: ClassVar[tuple[tuple[str, str], ...]] = (
        *VIT_NAMES,
        (r"\.norm1", ".layernorm_before"),
        (r"\.norm2", ".layernorm_after"),
        (r"\.mlp\.fc1", ".intermediate.dense"),
        (r"\.mlp\.fc2", ".output.dense"),
    )
    # Whether position embeddings are resized with antialiasing, as timm does.
    antialias: ClassVar[bool] = False

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self | None:
        if config.get("model_type") != "vit" or config.get("hidden_act", "gelu") != "gelu":
            return None
        return from_fields(cls, config)

    def stages(self, precision: str) -> dict[str, nn.Module]:
        stem = Stem(self.hidden_size, self.patch_size, self.image_size, precision, self.antialias)
        pool = ClassToken(self.layer_norm_eps)
        return {"stem": stem, **self.blocks(precision, "gelu"), "pool": pool}


@dataclass(frozen=True)
class TimmVit(Vit):
    """As timm lays it out. Its DeiT without distillation is the same network."""

    layer_norm_eps: float = 1e-6

    antialias = True
    examples = ()
    optional_prefix = ""
    unused_tensors = r"head\..*"
    checkpoint_names = (
        (r"^stem\.patches", "patch_embed.proj"),
        (r"^stem\.position_embeddings", "pos_embed"),
        (r"^stem\.", ""),
        (r"\.query\.(\w+)", r".attn.qkv.\1[0]"),
        (r"\.key\.(\w+)", r".attn.qkv.\1[1]"),
        (r"\.value\.(\w+)", r".attn.qkv.\1[2]"),
        (r"\.out\.", ".attn.proj."),
        (r"^block_", "blocks."),
        (r"^pool\.layernorm", "norm"),
    )

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self | None:
        pattern = r"(?:vit|deit)_(tiny|small|base|large)_patch(\d+)_(\d+)"
        if not (match := re.fullmatch(pattern, config.get("architecture", ""))):
            return None
        size = (config.get("model_args") or {}).get("img_size", int(match[3]))
        return cls.of_size(match[1], int(match[2]), size if isinstance(size, int) else size[0])

    @classmethod
    def of_size(cls, size: str, patch_size: int = 16, image_size: int = 224) -> Self:
        width, depth = SIZES[size]
        return cls(width, 4 * width, depth, width // 64, image_size, patch_size)


class Stem(nn.Module):
    """Embeds the patches, puts a class token first, and adds the positions."""

    width: int
    patch_size: int
    image_size: int  # The size that the position embeddings were learned at.
    precision: str
    antialias: bool = False

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        small = nn.initializers.normal(0.02)
        patches = Patches(self.width, self.patch_size, self.precision, name="patches")(images)
        shape = (1, 1 + (self.image_size // self.patch_size) ** 2, self.width)
        positions = self.param("position_embeddings", small, shape)[0]
        class_token = self.param("cls_token", small, (1, 1, self.width))
        return add_class_token(patches, class_token, positions, self.antialias)


class ClassToken(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool) -> jax.Array:
        return layer_norm(self.epsilon, "layernorm")(tokens[:, 0])
