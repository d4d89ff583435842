"""Recall@k and MAP@R: how well each photo finds the others of its class."""

import logging
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl

from carjax.data.duplicates import GROUP
from carjax.data.splits import leaf_numbers, model_numbers
from carjax.data.table import TEST, VAL, VERIFICATION_TEST, VERIFICATION_TRAIN
from carjax.evaluators.evaluator import Evaluator, Predict
from carjax.metrics import Metric
from carjax.models.forward import Batched
from carjax.verification.verifier import Verifier

log = logging.getLogger(__name__)

RECALL_RANKS = (1, 2, 4, 8)
SCORES_AT_ONCE = 2**24  # This bounds the memory, at any size of gallery.
UNSEEN_SPLITS = {VAL: VERIFICATION_TRAIN, TEST: VERIFICATION_TEST}


@dataclass(eq=False)
class Retrieval(Evaluator):
    """Ranks a split's photos for each of them, among unseen models where the data has any.

    It ranks by cosine and, in the test, also by the run's verifier, as `search` does.
    """

    by_model: bool = False  # A match is any photo of the model, whatever its year.
    skip_copies: bool = True  # A query's copies, and its own vehicle, are left out of its ranking.

    def __call__(self, predict: Predict, examples: pl.DataFrame) -> dict[str, Metric]:
        unseen = self.experiment.dataset.rows(UNSEEN_SPLITS[predict.split])
        photos = unseen if len(unseen) else examples
        classes = (model_numbers if self.by_model else leaf_numbers)(photos)
        photos, classes = photos.filter(classes >= 0), classes[classes >= 0]
        if photos.is_empty():
            log.info("Skipped retrieval, as no %s photo has a class.", predict.split)
            return {}
        groups = photos.select((GROUP if self.skip_copies else pl.col("id")).rank("dense"))
        embeddings = predict(photos).embeddings
        methods = {"cosine": (embeddings, embeddings)}
        if verifier := predict.fitted.get("verifier"):
            methods["joint_bayesian"] = _as_dot_product(verifier, embeddings)
        return {
            f"retrieval/{method}/{name}": metric
            for method, vectors in methods.items()
            for name, metric in retrieval_metrics(
                *vectors, classes, groups.to_numpy()[:, 0]
            ).items()
        }


def retrieval_metrics(
    queries: np.ndarray,
    gallery: np.ndarray,
    classes: np.ndarray,
    groups: np.ndarray,
    batch_size: int | None = None,
) -> dict[str, Metric]:
    """Ranks all photos for each photo, by the dot product of its query with their gallery vectors.

    All four arrays have a row for each photo. A query's own group is left out of its ranking, and
    a query with no match outside that group does not count. Ties go to the earlier photo.
    """
    photos = pl.DataFrame({"class": classes, "group": groups})
    matches = photos.select(pl.len().over("class") - pl.len().over("class", "group"))
    match_counts = matches.to_numpy()[:, 0].astype(np.int32)
    depth = min(max(int(match_counts.max()), *RECALL_RANKS), len(photos))

    def measure(everything: tuple[jax.Array, ...], batch: tuple[jax.Array, ...]) -> dict:
        (gallery, classes, groups), (query, own_class, own_group, count) = everything, batch
        scores = jnp.inner(query, gallery, precision="highest")
        scores = jnp.where(own_group[:, None] == groups, -jnp.inf, scores)
        nearest = jax.lax.top_k(scores, depth)[1]
        hits = (classes[nearest] == own_class[:, None]) & (groups[nearest] != own_group[:, None])
        ranks = jnp.arange(1, depth + 1)
        precisions = hits * hits.cumsum(1) / ranks
        values = {f"recall@{k}": hits[:, :k].any(1) for k in RECALL_RANKS}
        return values | {"map@r": precisions.sum(1, where=ranks <= count[:, None]) / count.clip(1)}

    batch_size = batch_size or min(len(photos), max(SCORES_AT_ONCE // len(photos), 1))
    forward = Batched(measure, batch_size, exact_size=True).bind((gallery, classes, groups))
    values = forward((queries, classes, groups, match_counts))
    names = [*(f"recall@{k}" for k in RECALL_RANKS), "map@r"]
    return {n: Metric(values[n], match_counts > 0, higher_is_better=True) for n in names}


def _as_dot_product(verifier: Verifier, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns query and gallery vectors whose dot product ranks as the verifier's score does."""
    model, projected = verifier.compact, verifier.project(embeddings)
    queries = np.column_stack([projected * model.shared_weights(), np.ones(len(projected), "f")])
    return queries, np.column_stack([projected, model.own_terms(projected)])
