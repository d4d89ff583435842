"""The heads' initial weights and scalers, with the text prior that few photos lean on."""

import logging
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.data.splits import class_numbers
from carjax.models.heads import Continuous, Head, head_settings
from carjax.models.heads.head import Parameters
from carjax.models.network import Network
from carjax.models.scaler import Scaler
from carjax.models.text import TextTower

log = logging.getLogger(__name__)

PRIOR_STEPS, PRIOR_PHOTOS = 5, 2_000


class HeadInit(NamedTuple):
    """All are by head. `reference` has the L2-SP target of each matrix, and None for the rest."""

    scalers: dict[str, Scaler]
    params: dict[str, Parameters]
    reference: dict[str, Parameters]

    @classmethod
    def plain(cls, network: Network, features: int, seed: int) -> Self:
        """Returns each head's own initial weights, with a penalty that draws them toward zero."""
        key = jax.random.key(seed)
        params = {name: head.init(key, features) for name, head in network.heads.items()}
        zeros = jax.tree.map(lambda w: np.zeros(w.shape, w.dtype) if w.ndim > 1 else None, params)
        return cls(dict.fromkeys(params, Scaler.plain(features)), params, zeros)

    @classmethod
    def fitted(
        cls,
        network: Network,
        config: ConfigDict,
        table: pl.DataFrame,
        embeddings: np.ndarray,
        tower: TextTower | None,
    ) -> Self:
        """Fits scalers and text priors to a frozen backbone's embeddings of the rows in `table`."""
        width, unwhitened = embeddings.shape[1], Scaler.fitted(embeddings)
        init = cls.plain(network, width, config.seed)
        for name, head in network.heads.items():
            settings, scaler = head_settings(config.heads, name), unwhitened
            if settings.whiten:
                scaler = Scaler.fitted(embeddings, class_numbers(table, head.columns))
            init.scalers[name] = scaler
            is_linear = np.shape(init.params[name].get("kernel", 0)) == (width, head.width)
            if tower and settings.text_prior and is_linear and any(head.prompts()):
                kernel = tower.classifier(head.prompts())
                # Any features of parts follow the pooled ones, and have no text.
                kernel = np.pad(kernel, [(0, width - len(kernel)), (0, 0)])
                prior = _text_prior(head, kernel, settings.text_prior, scaler, table, embeddings)
                init.params[name] |= {key: prior[key] for key in prior if key in init.params[name]}
                init.reference[name]["kernel"] = prior["kernel"]
        return init


def _text_prior(
    head: Head,
    kernel: np.ndarray,
    weight: float,
    scaler: Scaler,
    table: pl.DataFrame,
    embeddings: np.ndarray,
) -> dict[str, Any]:
    """Returns the layer that computes the zero-shot `kernel`, weighted by how well that fits."""
    if isinstance(head, Continuous):
        axis = weight * _fitted_axis(head, kernel, table, embeddings)
        return {"kernel": scaler.equivalent_layer(axis)["kernel"]}
    return scaler.equivalent_layer(
        kernel * best_prior_weight(head, kernel, weight, table, embeddings)
    )


def _fitted_axis(
    head: Continuous, kernel: np.ndarray, table: pl.DataFrame, embeddings: np.ndarray
) -> np.ndarray:
    """Returns the axis from captions of low values to those of high ones, scaled to the labels."""
    axis = (kernel[:, ::2] - kernel[:, 1::2]).sum(1, keepdims=True)
    targets = np.asarray(head.standardized(head.encode(table)["value"]))
    if (known := np.isfinite(targets)).sum() < 2:
        return 0 * axis
    (variance, covariance), _ = np.cov((embeddings @ axis)[known, 0], targets[known])
    return axis * float(max(covariance, 0) / max(variance, 1e-12))


def best_prior_weight(
    head: Head, kernel: np.ndarray, most: float, table: pl.DataFrame, embeddings: np.ndarray
) -> float:
    """Returns the weight on zero-shot logits, up to `most`, that fits the training photos best.

    Names such as `class_7` say nothing of the photos, and then it is zero.
    """
    some = slice(None, None, len(table) // PRIOR_PHOTOS + 1)
    labels, weights = head.encode(table[some]), np.linspace(0, most, PRIOR_STEPS)

    @jax.jit
    def losses(logits: jax.Array, labels: dict) -> jax.Array:
        return jax.lax.map(lambda w: head.loss(w * logits, labels, 0).sum(), jnp.array(weights))

    best = float(weights[np.argmin(losses(embeddings[some] @ kernel, labels))])
    log.debug("The %s head starts from its classes' names, at a weight of %.2g.", head.name, best)
    return best
