"""The text transformer of a model that was trained on images with captions."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from carjax.models.families.transformer import ENCODER_NAMES, Transformer
from carjax.models.layers import Linear, layer_norm


class TextEncoder(nn.Module):
    """Maps embedded tokens, `[texts, length, width]`, to `[texts, features]`.

    The caller looks the tokens up, since the vocabulary is most of a tower's weights.
    """

    transformer: Transformer
    activation: str
    length: int  # Every text is padded or cut to this many tokens.
    features: int
    precision: str
    # A causal encoder is pooled at each text's end token, and any other at the last position.
    causal: bool = False
    head_bias: bool = True

    vocabulary: ClassVar[str] = "text_model.embeddings.token_embedding.weight"
    # As in `Architecture`.
    unused_tensors: ClassVar[str] = r"(vision_model|visual_projection)\..*|logit_.*"
    checkpoint_names: ClassVar[tuple[tuple[str, str], ...]] = (
        *ENCODER_NAMES,
        (r"^positions", "embeddings.position_embedding.weight"),
        (r"^", "text_model."),
    )

    @classmethod
    def from_config(cls, config: Mapping[str, Any], precision: str) -> Self:
        """The encoder that a checkpoint's config.json describes."""
        raise NotImplementedError

    @staticmethod
    def padding_id(tokenizer: Any) -> int:
        """The token that follows a text's end. A causal encoder never sees it."""
        return 0

    @nn.compact
    def __call__(self, x: jax.Array, token_counts: jax.Array) -> jax.Array:
        x += self.param("positions", nn.initializers.zeros, x.shape[1:])
        blocks = self.transformer.blocks(self.precision, self.activation, self.causal)
        for name, block in blocks.items():
            x = block.copy(name=name)(x, False)
        x = x[jnp.arange(len(x)), token_counts - 1] if self.causal else x[:, -1]
        x = layer_norm(self.transformer.layer_norm_eps, "final_layer_norm")(x)
        return Linear(self.features, self.precision, self.head_bias, name="head")(x)
