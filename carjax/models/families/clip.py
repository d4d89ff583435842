"""CLIP's image and text towers (Radford et al. 2021), as transformers lays them out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import flax.linen as nn
import jax

from carjax.models.families.architecture import Architecture
from carjax.models.families.text_encoder import TextEncoder
from carjax.models.families.transformer import (
    ACTIVATIONS,
    ENCODER_NAMES,
    Patches,
    Transformer,
    add_class_token,
    from_fields,
)
from carjax.models.families.vit import ClassToken
from carjax.models.layers import Linear, layer_norm

PROJECTION_DIM = 512
TEXT_DEFAULTS: dict[str, Any] = {
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "layer_norm_eps": 1e-5,
    "hidden_act": "quick_gelu",
    "max_position_embeddings": 77,
}


def _tower_config(config: Mapping[str, Any], tower: str) -> dict[str, Any]:
    """Old checkpoints have a second description of each tower, which takes precedence."""
    return config.get(f"{tower}_config_dict") or config.get(f"{tower}_config") or {}


class ClipText(TextEncoder):
    checkpoint_names = (*TextEncoder.checkpoint_names, (r"^text_model\.head", "text_projection"))

    @classmethod
    def from_config(cls, config: Mapping[str, Any], precision: str) -> Self:
        text = TEXT_DEFAULTS | _tower_config(config, "text")
        return cls(
            from_fields(Transformer, text),
            activation=text["hidden_act"],
            length=text["max_position_embeddings"],
            features=config.get("projection_dim", PROJECTION_DIM),
            precision=precision,
            causal=True,
            head_bias=False,
        )


@dataclass(frozen=True)
class Clip(Transformer, Architecture):
    """The fields have the names and defaults of the checkpoint's `vision_config`."""

    patch_size: int = 32
    layer_norm_eps: float = 1e-5
    hidden_act: str = "quick_gelu"
    # The width of the space shared with text. None if the checkpoint has no projection into it.
    projection_dim: int | None = PROJECTION_DIM

    tuning_rate = 0.02
    bfloat16_gains_on_cpu = True
    text_encoder = ClipText
    examples = ("laion/CLIP-ViT-B-32-laion2B-s34B-b79K",)
    optional_prefix = "vision_model."
    unused_tensors = r"(text_model|text_projection|classifier)\..*|logit_scale"
    checkpoint_names = (
        (r"^stem\.patches", "embeddings.patch_embedding"),
        (r"^stem\.positions", "embeddings.position_embedding.weight"),
        (r"^stem\.class_token", "embeddings.class_embedding"),
        (r"^stem\.norm", "pre_layrnorm"),  # The checkpoints spell it so.
        *ENCODER_NAMES,
        (r"^pool\.token\.layernorm", "post_layernorm"),
        (r"^pool\.projection", "visual_projection"),
    )

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self | None:
        kind = config.get("model_type")
        if kind not in ("clip", "clip_vision_model"):
            return None
        vision = _tower_config(config, "vision") if kind == "clip" else config
        unprojected = {"CLIPVisionModel", "CLIPForImageClassification"}
        projected = unprojected.isdisjoint(config.get("architectures") or ())
        projection_dim = config.get("projection_dim", PROJECTION_DIM) if projected else None
        clip = from_fields(cls, {**vision, "projection_dim": projection_dim})
        return clip if clip.hidden_act in ACTIVATIONS else None

    def stages(self, precision: str) -> dict[str, nn.Module]:
        blocks = self.blocks(precision, self.hidden_act)
        return {"stem": Stem(self, precision), **blocks, "pool": Projection(self, precision)}


class Stem(nn.Module):
    config: Clip
    precision: str

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        width, patch = self.config.hidden_size, self.config.patch_size
        small = nn.initializers.normal(0.02)
        patches = Patches(width, patch, self.precision, use_bias=False, name="patches")(images)
        shape = (1 + (self.config.image_size // patch) ** 2, width)
        class_token = self.param("class_token", small, (width,))
        tokens = add_class_token(patches, class_token, self.param("positions", small, shape))
        return layer_norm(self.config.layer_norm_eps, "norm")(tokens)


class Projection(nn.Module):
    """Projects the class token into the space shared with text."""

    config: Clip
    precision: str

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool) -> jax.Array:
        x = ClassToken(self.config.layer_norm_eps, name="token")(tokens, train)
        if (features := self.config.projection_dim) is None:
            return x
        return Linear(features, self.precision, use_bias=False, name="projection")(x)
