"""DINOv2 (Oquab et al. 2023), pooled by its class token."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import flax.linen as nn

from carjax.models.families.architecture import Architecture
from carjax.models.families.transformer import Block, from_fields
from carjax.models.families.vit import VIT_NAMES, ClassToken, Stem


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
    optional_prefix = "dinov2."
    unused_tensors = r"embeddings\.mask_token|classifier\..*"
    checkpoint_names = (*VIT_NAMES, (r"layer_scale\d", r"\g<0>.lambda1"))

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self | None:
        if config.get("model_type") != "dinov2" or config.get("hidden_act", "gelu") != "gelu":
            return None
        return from_fields(cls, config)

    def stages(self, precision: str) -> dict[str, nn.Module]:
        heads, hidden = self.num_attention_heads, int(self.hidden_size * self.mlp_ratio)
        blocks = {
            f"block_{n}": Block(heads, hidden, self.layer_norm_eps, precision, layer_scale=True)
            for n in range(self.num_hidden_layers)
        }
        stem = Stem(self.hidden_size, self.patch_size, self.image_size, precision)
        return {"stem": stem, **blocks, "pool": ClassToken(self.layer_norm_eps)}
