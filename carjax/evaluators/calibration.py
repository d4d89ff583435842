"""Temperature scaling, so that a probability of 0.9 is right nine times in ten."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from carjax.models.heads.head import Arrays, Parameters
from carjax.models.network import Network, Variables

# The factors on the logits that are tried: from 1/8 to 32, in steps of 4%.
SHARPNESSES = np.geomspace(1 / 8, 32, 129)
MOST_PHOTOS = 5_000


def fit_sharpness(
    network: Network, variables: Variables, embeddings: np.ndarray, labels: dict[str, Arrays]
) -> dict[str, float]:
    """For each head, the factor on its logits under which the validation labels are likeliest."""
    variables = jax.device_get(variables._replace(backbone={}))
    sharpness = {}
    for name, head in network.heads.items():
        if not head.has_logits:
            continue
        labelled = np.flatnonzero(np.any([label >= 0 for label in labels[name].values()], axis=0))
        if len(labelled):
            rows = labelled[:: -(-len(labelled) // MOST_PHOTOS)]
            known = {level: label[rows] for level, label in labels[name].items()}
            losses = _losses(network, name, variables, embeddings[rows], known)
            sharpness[name] = float(SHARPNESSES[np.argmin(losses)])
    return sharpness


def sharpened(heads: dict[str, Parameters], sharpness: dict[str, float]) -> dict[str, Parameters]:
    """The factor goes into a head's last layer, so a saved model needs nothing beside it."""
    return {
        name: layer | {key: layer[key] * sharpness.get(name, 1) for key in ("kernel", "bias")}
        for name, layer in heads.items()
    }


@partial(jax.jit, static_argnums=(0, 1))
def _losses(
    network: Network, name: str, variables: Variables, embeddings: jax.Array, labels: Arrays
) -> jax.Array:
    head = network.heads[name]
    outputs = network.outputs(name, variables, embeddings)
    # A few photos, all of them right, are no proof that the head is never wrong.
    doubt = 1 / (len(embeddings) + 2)
    factors = jnp.array(SHARPNESSES)
    return jax.lax.map(lambda factor: head.loss(factor * outputs, labels, doubt).sum(), factors)
