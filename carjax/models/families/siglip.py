"""The two towers of SigLIP and SigLIP 2 (Zhai et al. 2023, Tschannen et al. 2025)."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from carjax.models.families.architecture import Architecture
from carjax.models.families.text_encoder import TextEncoder
from carjax.models.families.transformer import (
    ENCODER_NAMES,
    Mlp,
    Patches,
    Transformer,
    from_fields,
    resize_positions,
)
from carjax.models.layers import Linear, layer_norm
from carjax.models.precision import HIGHEST

SECOND_VOCABULARY = 256_000
ACTIVATION = "gelu_pytorch_tanh"
# The rows and columns of patches that a coarse pass gives a car, which is wider than it is high.
COARSE_GRID = 7, 10
# The rows and columns of the tokens that SigLIP 2 B/16 uses as registers (Darcet et al. 2024), as
# their large norms show, and of the corners. Without the first, the features are useless.
REGISTERS = (3, 13), (2, 0), (2, 13), (10, 13), (11, 13), (0, 0), (0, 1), (0, 13), (13, 0), (13, 13)


class SiglipText(TextEncoder):
    @classmethod
    def from_config(cls, config: Mapping[str, Any], precision: str) -> Self:
        text = config.get("text_config") or {}
        return cls(
            from_fields(Transformer, text),
            activation=text.get("hidden_act", ACTIVATION),
            length=text.get("max_position_embeddings", 64),
            features=from_fields(Transformer, config.get("vision_config") or {}).hidden_size,
            precision=precision,
        )

    @staticmethod
    def padding_id(tokenizer: Any) -> int:
        """SigLIP 2 pads with its own token, and the first SigLIP with its end token."""
        return tokenizer.token_to_id("<pad>" if tokenizer.token_to_id("<eos>") else "</s>")


@dataclass(frozen=True)
class Siglip(Transformer, Architecture):
    """The fields have the names and defaults of the checkpoint's `vision_config`."""

    second_generation: bool = False  # SigLIP 2, which differs only in its weights.

    tuning_rate = 0.02
    bfloat16_gains_on_cpu = True
    text_encoder = SiglipText
    optional_prefix = "vision_model."
    unused_tensors = r"(text_model|classifier)\..*|logit_(scale|bias)"
    checkpoint_names = (
        (r"^stem\.patches", "embeddings.patch_embedding"),
        (r"^stem\.positions", "embeddings.position_embedding.weight"),
        *ENCODER_NAMES,
        (r"^pool\.post_layernorm", "post_layernorm"),
        (r"^pool\.(in_proj|out_proj)", r"head.attention.\1"),
        (r"^pool", "head"),
    )

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self | None:
        if config.get("model_type") not in ("siglip", "siglip_vision_model"):
            return None
        vision = config.get("vision_config", config)
        if vision.get("hidden_act", ACTIVATION) != ACTIVATION:
            return None
        vocabulary = config.get("text_config", {}).get("vocab_size")
        return from_fields(cls, {**vision, "second_generation": vocabulary == SECOND_VOCABULARY})

    def tolerates_int8(self, image_size: int) -> bool:
        return self._is_default(image_size)

    def coarse_stem(self, image_size: int, precision: str) -> nn.Module | None:
        return Stem(self, precision, coarse=True) if self._is_default(image_size) else None

    def _is_default(self, image_size: int) -> bool:
        return self == Siglip(second_generation=True) and image_size == self.image_size

    def stages(self, precision: str) -> dict[str, nn.Module]:
        blocks = self.blocks(precision, ACTIVATION)
        return {"stem": Stem(self, precision), **blocks, "pool": AttentionPool(self, precision)}


class Stem(nn.Module):
    config: Siglip
    precision: str
    coarse: bool = False

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        width, patch = self.config.hidden_size, self.config.patch_size
        embed = Patches(width, patch, self.precision, name="patches")
        shape = ((self.config.image_size // patch) ** 2, width)
        positions = self.param("positions", nn.initializers.normal(0.02), shape)
        if self.coarse:
            images, kept = _coarse_patches(images, patch)
            return embed(images) + positions[kept]
        tokens = embed(images)
        return tokens + resize_positions(positions, tokens.shape[1])


def _coarse_patches(images: jax.Array, size: int) -> tuple[jax.Array, np.ndarray]:
    """Returns a column of patches, and the index of each one's position in the full grid.

    The image shrinks to the middle of the grid, and the rest is dropped but for the registers.
    Interpolating the positions would make neighbors look further apart, and doubles the error.
    """
    side, (rows, columns) = images.shape[1] // size, COARSE_GRID
    small = jax.image.resize(images, (len(images), rows * size, columns * size, 3), "lanczos3")
    patches = [einops.rearrange(small, "n (h y) (w x) c -> n (h w y) x c", y=size, x=size)]
    patches += [images[:, r * size :, c * size :][:, :size, :size] for r, c in REGISTERS]
    grid = np.arange(side * side).reshape(side, side)
    middle = grid[(side - rows + 1) // 2 :, (side - columns + 1) // 2 :][:rows, :columns]
    return jnp.concatenate(patches, 1), np.append(middle, [grid[place] for place in REGISTERS])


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
        mlp = Mlp(config.intermediate_size, ACTIVATION, self.precision, name="mlp")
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
