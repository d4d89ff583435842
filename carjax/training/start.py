"""Where the heads start: their scalers, and the text prior that few photos lean on."""

import logging
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.data.splits import class_numbers
from carjax.models.heads import Head, head_settings
from carjax.models.heads.columns import Continuous
from carjax.models.heads.head import Parameters
from carjax.models.network import Network
from carjax.models.scaler import Scaler
from carjax.models.text import TextTower

log = logging.getLogger(__name__)

PRIOR_STEPS, PRIOR_PHOTOS = 5, 2_000


class Start(NamedTuple):
    scalers: dict[str, Scaler]
    heads: dict[str, Parameters]
    anchors: dict[str, jax.Array]  # Each head's penalty draws its kernel toward this.

    @classmethod
    def plain(cls, network: Network, features: int) -> Self:
        heads = {name: head.initial_parameters(features) for name, head in network.heads.items()}
        anchors = {name: 0 * layer["kernel"] for name, layer in heads.items()}
        return cls(dict.fromkeys(heads, Scaler.plain(features)), heads, anchors)

    @classmethod
    def fitted(
        cls, network: Network, config: ConfigDict, table: pl.DataFrame, embeddings: np.ndarray
    ) -> Self:
        """For a frozen backbone, given its embeddings of the training photos in `table`."""
        start, unwhitened = cls.plain(network, embeddings.shape[1]), Scaler.fitted(embeddings)
        # The text tower matches only the image tower that it was published with.
        wants_text = any(head_settings(config.heads, name).text_prior for name in network.heads)
        published = config.model.pretrained and not config.init_from
        tower = TextTower.of(network.backbone) if wants_text and published else None
        for name, head in network.heads.items():
            settings, scaler = head_settings(config.heads, name), unwhitened
            if settings.whiten:
                scaler = Scaler.fitted(embeddings, class_numbers(table, head.columns))
            start.scalers[name] = scaler
            if tower and settings.text_prior and any(head.prompts()):
                kernel = tower.classifier(head.prompts())
                # Any features of parts follow the pooled ones, and have no text.
                kernel = np.pad(kernel, [(0, embeddings.shape[1] - len(kernel)), (0, 0)])
                if isinstance(head, Continuous):
                    kernel = settings.text_prior * _fitted_axis(head, kernel, table, embeddings)
                    start.heads[name]["kernel"] = scaler.equivalent_layer(kernel)["kernel"]
                else:
                    kernel *= _useful_share(head, kernel, settings.text_prior, table, embeddings)
                    start.heads[name] |= scaler.equivalent_layer(kernel)
                start.anchors[name] = start.heads[name]["kernel"]
        return start


def _fitted_axis(
    head: Continuous, kernel: np.ndarray, table: pl.DataFrame, embeddings: np.ndarray
) -> np.ndarray:
    """From the captions of low values to those of high ones, scaled to fit the labels."""
    axis = (kernel[:, ::2] - kernel[:, 1::2]).sum(1, keepdims=True)
    targets = np.asarray(head.standardized(head.encode(table)["value"]))
    if (known := np.isfinite(targets)).sum() < 2:
        return 0 * axis
    (variance, covariance), _ = np.cov((embeddings @ axis)[known, 0], targets[known])
    return axis * float(max(covariance, 0) / max(variance, 1e-12))


def _useful_share(
    head: Head, kernel: np.ndarray, most: float, table: pl.DataFrame, embeddings: np.ndarray
) -> float:
    """Names such as `class_7` say nothing of the photos, and then the best share is zero."""
    some = slice(None, None, len(table) // PRIOR_PHOTOS + 1)
    labels, shares = head.encode(table[some]), np.linspace(0, most, PRIOR_STEPS)
    logits = embeddings[some] @ kernel

    @jax.jit
    def losses(logits: jax.Array, labels: dict) -> jax.Array:
        return jax.lax.map(lambda s: head.loss(s * logits, labels, 0).sum(), jnp.array(shares))

    share = float(shares[np.argmin(losses(logits, labels))])
    log.info("The %s head starts from its classes' names, at a weight of %.2g.", head.name, share)
    return share
