"""The additive angular margin loss (ArcFace, Deng et al. 2019), which draws a class together."""

import jax
import jax.numpy as jnp

from carjax.models.heads.head import set_loss
from carjax.models.network import unit_length

LOGIT_SCALE = 30


def angular_margin_loss(
    embeddings: jax.Array, centers: jax.Array, classes: jax.Array, margin: float
) -> jax.Array:
    """A softmax over cosines, where the own class's angle counts as `margin` wider."""
    cosines = jnp.matmul(embeddings, unit_length(centers).T, precision="highest")
    angles = jnp.arccos(cosines.clip(-1 + 1e-6, 1 - 1e-6))
    # Past half a turn the cosine would rise again, and reward a worse embedding.
    widened = jnp.where(
        angles + margin < jnp.pi, jnp.cos(angles + margin), cosines + jnp.cos(margin) - 1
    )
    own = classes[:, None] == jnp.arange(len(centers))
    return set_loss(LOGIT_SCALE * jnp.where(own, widened, cosines), own, 0)
