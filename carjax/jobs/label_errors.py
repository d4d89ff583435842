"""Ranks training photos by how likely their labels are wrong, or they show no car at all."""

import numpy as np
import polars as pl

from carjax.data.splits import class_columns, class_folds, class_numbers
from carjax.data.taxonomy import class_name
from carjax.errors import CarjaxError
from carjax.models.network import unit_length
from carjax.models.scaler import SCALER_PHOTOS, Scaler

FOLDS = 10
PHOTOS_AT_ONCE = 4096
# A photo is like no class if even its best similarity is below this fraction of the usual one.
OUTLIER_RATIO = 0.5


def rank_suspects(table: pl.DataFrame, features: np.ndarray, seed: int) -> pl.DataFrame:
    """Compares each photo with the class means of the other folds. The most doubtful come first.

    A wrong label and a photo of no car both leave a photo unlike its own class. A wrong label
    also leaves it like another, which counts against it too.
    """
    classes = class_numbers(table)
    if classes.max() < 1:
        raise CarjaxError("Finding label errors takes at least two classes.")
    embeddings = np.asarray(unit_length(features))
    some = slice(None, None, len(table) // SCALER_PHOTOS + 1)
    scaled = np.asarray(unit_length(Scaler.fitted(embeddings[some], classes[some])(embeddings)))
    folds = class_folds(table, FOLDS, seed)
    sums = np.zeros((FOLDS, classes.max() + 1, scaled.shape[1]), np.float32)
    np.add.at(sums, (folds, classes), scaled)
    own, best, nearest = np.zeros(len(table)), np.zeros(len(table)), np.zeros(len(table), int)
    for fold in range(FOLDS):
        others = np.delete(sums, fold, axis=0).sum(0)
        means, held = np.asarray(unit_length(others)), np.flatnonzero(folds == fold)
        for rows in np.array_split(held, len(held) // PHOTOS_AT_ONCE + 1):
            similarity = scaled[rows] @ means.T
            best[rows], nearest[rows] = similarity.max(1), similarity.argmax(1)
            # The only photo of its class has nothing to be compared with.
            compared = others.any(1)[classes[rows]]
            own[rows] = np.where(compared, similarity[np.arange(len(rows)), classes[rows]], np.nan)
    names = np.array(
        [class_name(row) for row in table.select(class_columns(table)).iter_rows()], object
    )
    reasons = {
        "the only photo of its class": np.isnan(own),
        "like no class: perhaps not a car": best < OUTLIER_RATIO * np.median(best),
        "more like another class": nearest != classes,
    }
    ranked = pl.DataFrame(
        {
            "row": np.arange(len(table)),
            "image": table["image"],
            "label": names.tolist(),
            "suggested": names[np.unique(classes, return_index=True)[1]][nearest].tolist(),
            "reason": np.select(list(reasons.values()), list(reasons), "fits its class"),
            "doubt": (best - 2 * np.where(np.isnan(own), best, own)).round(4),
        }
    )
    return ranked.sort("doubt", descending=True, maintain_order=True).with_row_index("rank", 1)
