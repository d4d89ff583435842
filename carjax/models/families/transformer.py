"""The layers that all transformers share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from carjax.models.convolution import convolve
from carjax.models.layers import Linear, exact_gelu, layer_norm
from carjax.models.precision import einsum, has_fused_attention

# By their names in the config.json of transformers.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": exact_gelu,
    "gelu_pytorch_tanh": nn.gelu,
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
}
# How transformers names the blocks of CLIP and SigLIP, in both towers.
ENCODER_NAMES = (
    (r"^block_(\d+)\.(q|k|v|out)(uery|ey|alue)?\.", r"encoder.layers.\1.self_attn.\2_proj."),
    (r"^block_(\d+)\.norm", r"encoder.layers.\1.layer_norm"),
    (r"^block_(\d+)", r"encoder.layers.\1"),
)


@dataclass(frozen=True)
class Transformer:
    """The size of a transformer, under the names that transformers has. The default is ViT-B/16."""

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    image_size: int = 224
    patch_size: int = 16
    layer_norm_eps: float = 1e-6

    def blocks(self, precision: str, activation: str, causal: bool = False) -> dict[str, nn.Module]:
        shape = self.num_attention_heads, self.intermediate_size, self.layer_norm_eps
        return {
            f"block_{n}": Block(*shape, precision, activation, causal=causal)
            for n in range(self.num_hidden_layers)
        }


def from_fields[Config](kind: type[Config], config: Mapping[str, Any]) -> Config:
    """Builds a dataclass from those entries of `config` that are its fields."""
    names = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: config[name] for name in names if name in config})


class Patches(nn.Module):
    """Embeds each square patch of the image as a token: `[batch, patches, width]`."""

    width: int
    size: int
    precision: str
    use_bias: bool = True

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        shape = (self.size, self.size, 3, self.width)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        patches = convolve(images, kernel, self.size, (0, 0), self.precision)
        tokens = patches.reshape(len(images), -1, self.width)
        if self.use_bias:
            tokens += self.param("bias", nn.initializers.zeros, (self.width,))
        return tokens


def add_class_token(
    patches: jax.Array, class_token: jax.Array, positions: jax.Array, antialias: bool = False
) -> jax.Array:
    """Puts the class token before the patches, and adds `positions`, whose first row is its own."""
    patches += resize_positions(positions[1:], patches.shape[1], antialias)
    class_token = class_token.reshape(1, 1, -1) + positions[0]
    return jnp.concatenate([class_token.repeat(len(patches), axis=0), patches], axis=1)


def resize_positions(positions: jax.Array, count: int, antialias: bool = False) -> jax.Array:
    """Resizes a square grid of position embeddings, `[tokens, width]`, to `count` tokens."""
    if len(positions) == count:
        return positions
    old, new = round(len(positions) ** 0.5), round(count**0.5)
    grid = positions.reshape(old, old, -1)
    if antialias:  # Then PyTorch's kernel is the same as JAX's.
        return jax.image.resize(grid, (new, new, grid.shape[-1]), "bicubic").reshape(count, -1)
    weights = _bicubic_weights(old, new)
    resized = jnp.einsum("yh,xw,hwc->yxc", weights, weights, grid, precision="highest")
    return resized.reshape(count, -1)


def _bicubic_weights(old: int, new: int, a: float = -0.75) -> np.ndarray:
    """PyTorch's bicubic kernel. `jax.image.resize` has a = -0.5 and treats the edges otherwise."""
    centers = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    gap = np.abs(centers - taps)
    near = ((a + 2) * gap - (a + 3)) * gap**2 + 1
    far = a * (((gap - 5) * gap + 8) * gap - 4)
    weights = np.zeros((new, old), np.float32)
    rows = np.arange(new)[:, None]
    np.add.at(weights, (rows, taps.clip(0, old - 1)), np.where(gap <= 1, near, far))
    return weights


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    heads: int,
    precision: str,
    causal: bool = False,
) -> jax.Array:
    """Multi-head attention on `[batch, tokens, width]`."""
    if has_fused_attention(precision, query.shape[-1] // heads):
        return _cudnn_attention(query, key, value, heads, causal)
    query, key, value = (
        einops.rearrange(x, "n t (h d) -> n h t d", h=heads) for x in (query, key, value)
    )
    logits = einsum("nhqd,nhkd->nhqk", query * query.shape[-1] ** -0.5, key, precision)
    if causal:
        logits = jnp.where(np.tri(*logits.shape[-2:], dtype=np.bool), logits, -jnp.inf)
    attended = einsum("nhqk,nhkd->nhqd", nn.softmax(logits), value, precision)
    return einops.rearrange(attended, "n h t d -> n t (h d)")


def _cudnn_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, heads: int, causal: bool
) -> jax.Array:
    """cuDNN's gradient needs even token counts, so odd ones are padded and the padding masked."""
    batch, queries, width = query.shape
    keys = key.shape[1]

    def split_heads(x: jax.Array) -> jax.Array:
        x = jnp.pad(x.astype(jnp.bfloat16), [(0, 0), (0, x.shape[1] % 2), (0, 0)])
        return einops.rearrange(x, "n t (h d) -> n t h d", h=heads)

    def lengths(count: int) -> jax.Array:
        # These depend on the queries only so that they are split over the devices alike. Constant
        # lengths would be replicated, and cuDNN would get the whole batch's beside its own rows.
        return jnp.where(jnp.isnan(query[:, 0, 0]), jnp.int32(1), jnp.int32(count))

    padded = queries % 2 or keys % 2
    attended = jax.nn.dot_product_attention(
        *map(split_heads, (query, key, value)),
        query_seq_lengths=lengths(queries) if padded else None,
        key_value_seq_lengths=lengths(keys) if padded else None,
        is_causal=causal,
        implementation="cudnn",
    )
    return attended[:, :queries].reshape(batch, queries, width).astype(jnp.float32)


class Mlp(nn.Module):
    hidden: int
    activation: str
    precision: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = ACTIVATIONS[self.activation](Linear(self.hidden, self.precision, name="fc1")(x))
        return Linear(x.shape[-1], self.precision, name="fc2")(hidden)


class Block(nn.Module):
    """A pre-norm transformer layer."""

    heads: int
    hidden: int
    epsilon: float
    precision: str
    activation: str = "gelu"
    layer_scale: bool = False
    causal: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        width = x.shape[-1]

        def scaled(branch: jax.Array, name: str) -> jax.Array:
            if not self.layer_scale:
                return branch
            return branch * self.param(name, nn.initializers.ones, (width,))

        normed = layer_norm(self.epsilon, "norm1")(x)
        query, key, value = (
            Linear(width, self.precision, name=name)(normed) for name in ("query", "key", "value")
        )
        attended = attend(query, key, value, self.heads, self.precision, self.causal)
        x += scaled(Linear(width, self.precision, name="out")(attended), "layer_scale1")
        mlp = Mlp(self.hidden, self.activation, self.precision, name="mlp")
        return x + scaled(mlp(layer_norm(self.epsilon, "norm2")(x)), "layer_scale2")
