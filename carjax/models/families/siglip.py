"""The image tower of SigLIP and SigLIP 2 (Zhai et al. 2023, Tschannen et al. 2025)."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from carjax.models.families.architecture import Architecture
from carjax.models.families.transformer import Block, Mlp, Patches, resize_positions
from carjax.models.layers import Linear, layer_norm
from carjax.models.precision import HIGHEST

SECOND_VOCABULARY = 256_000
BLOCK_NAMES = (
    (r"^block_(\d+)\.(q|k|v|out)(uery|ey|alue)?\.", r"encoder.layers.\1.self_attn.\2_proj."),
    (r"^block_(\d+)\.norm", r"encoder.layers.\1.layer_norm"),
    (r"^block_(\d+)", r"encoder.layers.\1"),
)


@dataclass(frozen=True)
class Siglip(Architecture):
    """The fields have the names and defaults of the checkpoint's `vision_config`."""

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    image_size: int = 224
    patch_size: int = 16
    layer_norm_eps: float = 1e-6
    second_generation: bool = False  # SigLIP 2, which differs only in its weights.

    tuning_rate = 0.02
    bfloat16_gains_on_cpu = True
    unused_tensors = r"text_model\..*|logit_(scale|bias)"
    checkpoint_names = (
        (r"^stem\.patches", "embeddings.patch_embedding"),
        (r"^stem\.positions", "embeddings.position_embedding.weight"),
        *BLOCK_NAMES,
        (r"^pool\.post_layernorm", "post_layernorm"),
        (r"^pool\.(in_proj|out_proj)", r"head.attention.\1"),
        (r"^pool", "head"),
        (r"^", "vision_model."),
    )

    @classmethod
    def from_checkpoint(cls, config: Mapping[str, Any]) -> Self | None:
        vision = config.get("vision_config", config)
        is_siglip = config.get("model_type") in ("siglip", "siglip_vision_model")
        if not is_siglip or vision.get("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
            return None
        vocabulary = config.get("text_config", {}).get("vocab_size")
        return cls.with_fields_of({**vision, "second_generation": vocabulary == SECOND_VOCABULARY})

    @classmethod
    def with_fields_of(cls, tower: Mapping[str, Any]) -> Self:
        return cls(**{f.name: tower.get(f.name, f.default) for f in fields(cls)})

    def tolerates_int8(self, image_size: int) -> bool:
        return self == Siglip(second_generation=True) and image_size == self.image_size

    def blocks(self, precision: str) -> dict[str, nn.Module]:
        heads, hidden = self.num_attention_heads, self.intermediate_size
        return {
            f"block_{n}": Block(heads, hidden, self.layer_norm_eps, precision, tanh_gelu=True)
            for n in range(self.num_hidden_layers)
        }

    def stages(self, precision: str) -> dict[str, nn.Module]:
        pool = AttentionPool(self, precision)
        return {"stem": Stem(self, precision), **self.blocks(precision), "pool": pool}


class Stem(nn.Module):
    config: Siglip
    precision: str

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        width, patch = self.config.hidden_size, self.config.patch_size
        tokens = Patches(width, patch, self.precision, name="patches")(images)
        shape = ((self.config.image_size // patch) ** 2, width)
        positions = self.param("positions", nn.initializers.normal(0.02), shape)
        return tokens + resize_positions(positions, tokens.shape[1])


class AttentionPool(nn.Module):
    """Pools the tokens by attention from one learned query."""

    config: Siglip
    precision: str

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool) -> jax.Array:
        config, width = self.config, self.config.hidden_size
        tokens = layer_norm(config.layer_norm_eps, "post_layernorm")(tokens)
        probe = self.param("probe", nn.initializers.normal(0.02), (1, 1, width))
        weights = self.param("in_proj_weight", nn.initializers.lecun_normal(), (3 * width, width))
        biases = self.param("in_proj_bias", nn.initializers.zeros, (3 * width,))
        attended = _single_query_attention(
            probe[0, 0], tokens, weights, biases, config.num_attention_heads
        )
        pooled = Linear(width, self.precision, name="out_proj")(attended)
        mlp = Mlp(config.intermediate_size, True, self.precision, name="mlp")
        return pooled + mlp(layer_norm(config.layer_norm_eps, "layernorm")(pooled))


def _single_query_attention(
    probe: jax.Array, tokens: jax.Array, weights: jax.Array, biases: jax.Array, heads: int
) -> jax.Array:
    """Attends from one query, and returns `[batch, width]`.

    The tokens are averaged first and projected afterwards, which takes far fewer operations.
    """
    exact = partial(jnp.einsum, precision=HIGHEST)
    to_query, to_key, to_value = weights.reshape(3, heads, -1, len(probe))
    query_bias, _, value_bias = biases.reshape(3, heads, -1)  # The keys' bias cancels.
    query = exact("hdi,i->hd", to_query, probe) + query_bias
    directions = exact("hd,hdi->hi", query * query.shape[-1] ** -0.5, to_key)
    attention = nn.softmax(exact("nti,hi->nth", tokens, directions), axis=1)
    values = exact("nhi,hdi->nhd", exact("nth,nti->nhi", attention, tokens), to_value) + value_bias
    return values.reshape(len(tokens), -1)
