"""The layers that all transformers share."""

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from carjax.models.convolution import convolve
from carjax.models.layers import Linear, exact_gelu, layer_norm
from carjax.models.precision import einsum, has_fused_attention


class Patches(nn.Module):
    """Embeds each square patch of the image as a token: `[batch, patches, width]`."""

    width: int
    size: int
    precision: str

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        shape = (self.size, self.size, 3, self.width)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        patches = convolve(images, kernel, self.size, (0, 0), self.precision)
        return patches.reshape(len(images), -1, self.width) + bias


def resize_positions(positions: jax.Array, count: int) -> jax.Array:
    """Resizes a square grid of position embeddings, `[tokens, width]`, to `count` tokens."""
    if len(positions) == count:
        return positions
    old, new = round(len(positions) ** 0.5), round(count**0.5)
    weights = _bicubic_weights(old, new)
    grid = positions.reshape(old, old, -1)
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
    query: jax.Array, key: jax.Array, value: jax.Array, heads: int, precision: str
) -> jax.Array:
    """Multi-head attention on `[batch, tokens, width]`."""
    if has_fused_attention(precision, query.shape[-1] // heads):
        return _cudnn_attention(query, key, value, heads)
    query, key, value = (
        einops.rearrange(x, "n t (h d) -> n h t d", h=heads) for x in (query, key, value)
    )
    logits = einsum("nhqd,nhkd->nhqk", query * query.shape[-1] ** -0.5, key, precision)
    attended = einsum("nhqk,nhkd->nhqd", nn.softmax(logits), value, precision)
    return einops.rearrange(attended, "n h t d -> n t (h d)")


def _cudnn_attention(query: jax.Array, key: jax.Array, value: jax.Array, heads: int) -> jax.Array:
    """cuDNN's gradient needs even token counts, so odd ones are padded and the padding masked."""
    batch, queries, width = query.shape
    keys = key.shape[1]

    def split_heads(x: jax.Array) -> jax.Array:
        x = jnp.pad(x.astype(jnp.bfloat16), [(0, 0), (0, x.shape[1] % 2), (0, 0)])
        return einops.rearrange(x, "n t (h d) -> n t h d", h=heads)

    padded = queries % 2 or keys % 2
    attended = jax.nn.dot_product_attention(
        *map(split_heads, (query, key, value)),
        query_seq_lengths=jnp.full(batch, queries, jnp.int32) if padded else None,
        key_value_seq_lengths=jnp.full(batch, keys, jnp.int32) if padded else None,
        implementation="cudnn",
    )
    return attended[:, :queries].reshape(batch, queries, width).astype(jnp.float32)


class Mlp(nn.Module):
    hidden: int
    tanh_gelu: bool
    precision: str

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = Linear(self.hidden, self.precision, name="fc1")(x)
        hidden = nn.gelu(hidden) if self.tanh_gelu else exact_gelu(hidden)
        return Linear(x.shape[-1], self.precision, name="fc2")(hidden)


class Block(nn.Module):
    """A pre-norm transformer layer."""

    heads: int
    hidden: int
    epsilon: float
    precision: str
    tanh_gelu: bool = False
    layer_scale: bool = False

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
        attended = attend(query, key, value, self.heads, self.precision)
        x += scaled(Linear(width, self.precision, name="out")(attended), "layer_scale1")
        mlp = Mlp(self.hidden, self.tanh_gelu, self.precision, name="mlp")
        return x + scaled(mlp(layer_norm(self.epsilon, "norm2")(x)), "layer_scale2")
