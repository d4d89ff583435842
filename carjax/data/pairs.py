"""Draws verification pairs by CompCars' rules."""

import numpy as np
import polars as pl

from carjax.data.duplicates import GROUP, IS_GROUPED
from carjax.data.table import PAIR_COLUMNS

# What the two photos have in common, in a pair of one model and in a pair of two.
RULES = {
    "easy": (["viewpoint", "number"], ["viewpoint"]),
    "medium": (["number"], []),
    "hard": (["number"], ["make"]),
}
OVERSAMPLING = 8


def draw_pairs(
    table: pl.DataFrame, models: np.ndarray, count: int, seed: int, folds: np.ndarray | None = None
) -> pl.DataFrame:
    """Up to `count` pairs of one model, and as many of two, for each difficulty that allows any.

    The photos of a pair are never of one group. With `folds`, they come from one fold, and a group
    that lies in several folds is left out.
    """
    rng = np.random.default_rng(seed)
    photos = table.select("id", "digest", "make", "viewpoint", group=GROUP).with_columns(
        number=pl.Series(models), fold=pl.lit(0) if folds is None else pl.Series(folds)
    )
    photos = photos.filter(pl.col("number") >= 0)
    photos = photos.remove(IS_GROUPED & (pl.n_unique("fold").over("group") > 1))
    drawn = [pl.DataFrame(schema=PAIR_COLUMNS)]
    for difficulty, (positive_rule, negative_rule) in RULES.items():
        positive = _partners(photos, positive_rule, OVERSAMPLING * count, rng).filter("same")
        negative = _partners(photos, negative_rule, OVERSAMPLING * count, rng).remove("same")
        if folds is not None:
            anywhere = photos.with_columns(fold=pl.lit(0))
            usual = _partners(anywhere, negative_rule, OVERSAMPLING * count, rng).remove("same")
            negative = _as_often_of_one_make(negative, usual, rng)
        size = min(count, len(positive), len(negative))
        both = pl.concat([positive.head(size), negative.head(size)])
        drawn.append(both.with_columns(difficulty=pl.lit(difficulty)).select(list(PAIR_COLUMNS)))
    return pl.concat(drawn)


def _partners(
    photos: pl.DataFrame, shared: list[str], tries: int, rng: np.random.Generator
) -> pl.DataFrame:
    """Distinct random pairs of different photos that agree in their fold and in `shared`."""
    keys = ["fold", *shared]
    photos = photos.drop_nulls(keys).sort(keys, maintain_order=True).with_row_index("row")
    photos = photos.with_columns(start=pl.col("row").min().over(keys), size=pl.len().over(keys))
    first = photos[rng.integers(len(photos) or 1, size=tries if len(photos) else 0)]
    second = photos[first["start"].to_numpy() + rng.integers(first["size"].to_numpy())]
    pairs = pl.DataFrame(
        {
            "first": np.minimum(first["id"].to_numpy(), second["id"].to_numpy()),
            "second": np.maximum(first["id"].to_numpy(), second["id"].to_numpy()),
            "same": first["number"] == second["number"],
            "one_make": first["make"].eq_missing(second["make"]),
        }
    )
    return pairs.filter(first["group"] != second["group"]).unique(maintain_order=True)


def _as_often_of_one_make(
    pairs: pl.DataFrame, usual: pl.DataFrame, rng: np.random.Generator
) -> pl.DataFrame:
    """Folds keep a make's models together, which would make their pairs harder than usual."""
    if usual["one_make"].all() or pairs["one_make"].all():
        return pairs
    found, wanted = (frame["one_make"].to_numpy() for frame in (pairs, usual))
    kept = (wanted.sum() / (~wanted).sum()) / max(found.sum() / (~found).sum(), 1e-9)
    return pairs.filter(~found | (rng.random(len(pairs)) < kept))
