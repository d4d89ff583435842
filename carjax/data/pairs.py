"""Draws verification pairs by CompCars' rules."""

import numpy as np
import polars as pl

from carjax.data.duplicates import GROUP, IS_GROUPED
from carjax.data.table import PAIR_COLUMNS

# The columns in which two photos agree, in a positive pair (of one model) and in a negative pair.
RULES = {
    "easy": (["viewpoint", "model"], ["viewpoint"]),
    "medium": (["model"], []),
    "hard": (["model"], ["make"]),
}
OVERSAMPLING = 8


def draw_pairs(
    table: pl.DataFrame, models: np.ndarray, count: int, seed: int, folds: np.ndarray | None = None
) -> pl.DataFrame:
    """Draws up to `count` positive pairs, and as many negative ones, of each difficulty.

    `models` and `folds` have a number for each row. The photos of a pair are never of one group.
    With `folds`, they come from one fold, and a group that lies in several folds is left out.
    """
    rng = np.random.default_rng(seed)
    photos = table.select("id", "digest", "make", "viewpoint", group=GROUP).with_columns(
        model=pl.Series(models), fold=pl.lit(0) if folds is None else pl.Series(folds)
    )
    photos = photos.filter(pl.col("model") >= 0)
    photos = photos.remove(IS_GROUPED & (pl.n_unique("fold").over("group") > 1))
    tries = OVERSAMPLING * count
    drawn = [pl.DataFrame(schema=PAIR_COLUMNS)]
    for difficulty, (positive_rule, negative_rule) in RULES.items():
        positive = _random_pairs(photos, positive_rule, tries, rng).filter("same")
        negative = _random_pairs(photos, negative_rule, tries, rng).remove("same")
        if folds is not None:
            one_fold = photos.with_columns(fold=pl.lit(0))
            usual = _random_pairs(one_fold, negative_rule, tries, rng).remove("same")
            negative = _subsample_same_make(negative, usual, rng)
        size = min(count, len(positive), len(negative))
        both = pl.concat([positive.head(size), negative.head(size)])
        drawn.append(both.with_columns(difficulty=pl.lit(difficulty)).select(list(PAIR_COLUMNS)))
    return pl.concat(drawn)


def _random_pairs(
    photos: pl.DataFrame, shared: list[str], tries: int, rng: np.random.Generator
) -> pl.DataFrame:
    """Draws up to `tries` distinct pairs of photos that agree in their fold and in `shared`."""
    keys = ["fold", *shared]
    photos = photos.drop_nulls(keys).sort(keys, maintain_order=True).with_row_index("row")
    photos = photos.with_columns(start=pl.col("row").min().over(keys), size=pl.len().over(keys))
    first = photos[rng.integers(len(photos) or 1, size=tries if len(photos) else 0)]
    second = photos[first["start"].to_numpy() + rng.integers(first["size"].to_numpy())]
    pairs = pl.DataFrame(
        {
            "first": np.minimum(first["id"].to_numpy(), second["id"].to_numpy()),
            "second": np.maximum(first["id"].to_numpy(), second["id"].to_numpy()),
            "same": first["model"] == second["model"],
            "same_make": first["make"].eq_missing(second["make"]),
        }
    )
    return pairs.filter(first["group"] != second["group"]).unique(maintain_order=True)


def _subsample_same_make(
    pairs: pl.DataFrame, usual: pl.DataFrame, rng: np.random.Generator
) -> pl.DataFrame:
    """Drops same-make pairs until they are as frequent as in `usual`.

    Folds keep a make's models together, which would make their negative pairs harder than usual.
    """
    if usual["same_make"].all() or pairs["same_make"].all():
        return pairs
    found, wanted = pairs["same_make"].to_numpy(), usual["same_make"].to_numpy()
    found_odds, wanted_odds = found.sum() / (~found).sum(), wanted.sum() / (~wanted).sum()
    return pairs.filter(~found | (rng.random(len(pairs)) < wanted_odds / max(found_odds, 1e-9)))
