"""DINOv2 (Oquab et al. 2023), pooled by its class token."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from carjax.models.families.architecture import Architecture
from carjax.models.families.transformer import Block, Patches, resize_positions
from carjax.models.layers import layer_norm


@dataclass(frozen=True)
class Dinov2(Architecture):
    """The fields have the names and defaults of the checkpoint's config.json."""

    hidden_size: int = 768
    mlp_ratio: int = 4
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    image_size: int = 224
    patch_size: int = 14
    layer_norm_eps: float = 1e-6

    tuning_rate = 0.01
    bfloat16_gains_on_cpu = True
    unused_tensors = r"embeddings\.mask_token"
    checkpoint_names = (
        (r"^stem\.patches", "embeddings.patch_embeddings.projection"),
        (r"^stem", "embeddings"),
        (r"\.(query|key|value)\.", r".attention.attention.\1."),
        (r"\.out\.", ".attention.output.dense."),
        (r"layer_scale\d", r"\g<0>.lambda1"),
        (r"^block_", "encoder.layer."),
        (r"^pool\.", ""),
    )

    @classmethod
    def from_checkpoint(cls, config: Mapping[str, Any]) -> Self | None:
        if config.get("model_type") != "dinov2" or config.get("hidden_act", "gelu") != "gelu":
            return None
        return cls(**{f.name: config.get(f.name, f.default) for f in fields(cls)})

    def stages(self, precision: str) -> dict[str, nn.Module]:
        heads, hidden = self.num_attention_heads, int(self.hidden_size * self.mlp_ratio)
        blocks = {
            f"block_{n}": Block(heads, hidden, self.layer_norm_eps, precision, layer_scale=True)
            for n in range(self.num_hidden_layers)
        }
        return {"stem": Stem(self, precision), **blocks, "pool": ClassToken(self.layer_norm_eps)}


class Stem(nn.Module):
    config: Dinov2
    precision: str

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        width, patch = self.config.hidden_size, self.config.patch_size
        small = nn.initializers.normal(0.02)
        patches = Patches(width, patch, self.precision, name="patches")(images)
        shape = (1, 1 + (self.config.image_size // patch) ** 2, width)
        positions = self.param("position_embeddings", small, shape)[0]
        patches += resize_positions(positions[1:], patches.shape[1])
        class_token = self.param("cls_token", small, (1, 1, width)) + positions[0]
        return jnp.concatenate([class_token.repeat(len(patches), axis=0), patches], axis=1)


class ClassToken(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool) -> jax.Array:
        return layer_norm(self.epsilon, "layernorm")(tokens[:, 0])
