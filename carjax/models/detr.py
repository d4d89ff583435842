"""DETR (Carion et al. 2020), as the transformers library lays it out."""

from collections.abc import Sequence
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from carjax.models.families.resnet import ResNet
from carjax.models.families.transformer import attend
from carjax.models.layers import Conv, Linear, layer_norm
from carjax.models.precision import float_dtype

EPSILON = 1e-5
CHECKPOINT_NAMES = (
    (r"^resnet_stem\.", "backbone.conv_encoder.model."),
    (r"^resnet_(layer\d)_", r"backbone.conv_encoder.model.\1."),
    (r"^queries", "query_position_embeddings.weight"),
    (r"^(?!class_labels|bbox)", "model."),
)


@dataclass(frozen=True)
class DetrSize:
    width: int = 256
    hidden: int = 2048
    heads: int = 8
    layers: int = 6
    queries: int = 100
    classes: int = 91
    resnet_depths: Sequence[int] = (3, 4, 6, 3)


class Detr(nn.Module):
    """Maps normalized images to logits and boxes for each query.

    The logits are `[batch, queries, classes + 1]`, the last for "no object". The boxes are
    `[batch, queries, 4]`: center x, center y, width and height, as fractions of the image.
    """

    size: DetrSize
    precision: str

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        size, precision = self.size, self.precision
        stages = ResNet(size.resnet_depths, bottleneck=True).stages(precision)
        for name, stage in list(stages.items())[:-1]:
            x = stage.copy(name=f"resnet_{name}")(x, False)
            # The maps are large, so it pays to store them in bfloat16 too.
            x = jax.lax.optimization_barrier(x.astype(float_dtype(precision)))
        x = Conv(size.width, 1, precision, use_bias=True, name="input_projection")(x)
        positions = _sine_positions(*x.shape[1:])
        memory = x.reshape(len(x), -1, size.width)
        for n in range(size.layers):
            memory = Layer(size, precision, name=f"encoder.layers.{n}")(memory, positions)
        queries = self.param("queries", nn.initializers.normal(1), (size.queries, size.width))
        x = jnp.zeros((len(x), *queries.shape))
        for n in range(size.layers):
            x = Layer(size, precision, name=f"decoder.layers.{n}")(x, queries, memory, positions)
        boxes = x = layer_norm(EPSILON, "decoder.layernorm")(x)
        for n in range(2):
            boxes = nn.relu(Linear(size.width, precision, name=f"bbox_predictor.layers.{n}")(boxes))
        boxes = nn.sigmoid(Linear(4, precision, name="bbox_predictor.layers.2")(boxes))
        return Linear(size.classes + 1, precision, name="class_labels_classifier")(x), boxes


class Layer(nn.Module):
    """An encoder layer, or with `memory` a decoder layer. Positions enter queries and keys only."""

    size: DetrSize
    precision: str

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        positions: jax.Array,
        memory: jax.Array | None = None,
        memory_positions: jax.Array | None = None,
    ) -> jax.Array:
        def linear(name: str, x: jax.Array, features: int = self.size.width) -> jax.Array:
            return Linear(features, self.precision, name=name)(x)

        def attention(name: str, x: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
            sources = {"q": x + positions, "k": keys, "v": values}
            query, key, value = (linear(f"{name}.{n}_proj", y) for n, y in sources.items())
            attended = attend(query, key, value, self.size.heads, self.precision)
            return layer_norm(EPSILON, f"{name}_layer_norm")(
                x + linear(f"{name}.out_proj", attended)
            )

        x = attention("self_attn", x, x + positions, x)
        if memory is not None and memory_positions is not None:
            x = attention("encoder_attn", x, memory + memory_positions, memory)
        x += linear("fc2", nn.relu(linear("fc1", x, self.size.hidden)))
        return layer_norm(EPSILON, "final_layer_norm")(x)


def _sine_positions(rows: int, columns: int, width: int) -> jax.Array:
    """Position embeddings, `[rows * columns, width]`: half encode the row, and half the column."""
    frequencies = 10_000.0 ** (-np.arange(0, width // 2, 2) / (width // 2))

    def along(count: int) -> np.ndarray:
        angles = 2 * np.pi * np.arange(1, count + 1)[:, None] / count * frequencies
        return np.stack([np.sin(angles), np.cos(angles)], -1).reshape(count, -1)

    halves = jnp.broadcast_arrays(along(rows)[:, None], along(columns))
    return jnp.concatenate(halves, -1).reshape(-1, width)
