"""Seeded ways to hold photos or whole models out of training."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from carjax.data.duplicates import GROUP, IS_GROUPED
from carjax.data.pairs import draw_pairs
from carjax.data.table import (
    LEVELS,
    TEST,
    TRAIN,
    VAL,
    VERIFICATION_TEST,
    VERIFICATION_TRAIN,
    Dataset,
    attribute_columns,
    in_split,
)
from carjax.errors import CarjaxError

log = logging.getLogger(__name__)

TEST_PAIRS = 10_000  # Of each kind in each set, as CompCars has.
HANDS = 20


def hold_out(table: pl.DataFrame, split: str, fraction: float, seed: int) -> pl.DataFrame:
    """Moves `fraction` of each class's groups from training to `split`.

    A class of three groups or more gives up at least one, and every class keeps a photo.
    """
    if not fraction:
        return table
    rows = table.select("digest", "split", group=GROUP, label=pl.struct(class_columns(table)))
    groups = _shuffled_groups(rows, np.random.default_rng([seed, *split.encode()]))
    size = pl.len().cast(pl.Int64)
    quota = pl.max_horizontal((size * fraction).round(), size >= 3).clip(upper_bound=size - 1)
    chosen = groups.filter((pl.int_range(size) < quota).over("label"))["group"]
    # A group counts toward the class of its first row, so it may take all of another class.
    is_chosen = pl.col("group").is_in(chosen.implode())
    emptied = rows.filter(in_split(TRAIN)).filter(is_chosen.all().over("label"), IS_GROUPED)
    kept = emptied.unique("label", keep="first")["group"]
    moved = in_split(TRAIN) & GROUP.is_in(chosen.implode()) & ~GROUP.is_in(kept.implode())
    return _move(table, moved, split)


def _shuffled_groups(rows: pl.DataFrame, rng: np.random.Generator) -> pl.DataFrame:
    """Returns the first training row of each group, in the order in which to hold them out."""
    photos = rows.filter(in_split(TRAIN)).unique("digest", keep="first", maintain_order=True)
    # Two kinds of group come last: one so large that it would swamp the split, and one with rows in
    # the user's own validation split, which the final model is trained on.
    is_large = pl.len().over("group") > max(len(photos) / 3, 1)
    is_in_val = pl.col("group").is_in(rows.filter(in_split(VAL), IS_GROUPED)["group"].implode())
    photos = photos.with_columns(
        first=pl.col("group").is_first_distinct(), last=is_large | is_in_val
    )
    # Shuffling photos, not groups, leaves the split of a class without copies as it would be.
    return photos[rng.permutation(len(photos))].filter("first").sort("last", maintain_order=True)


def twins_across_splits(table: pl.DataFrame) -> int:
    """Counts the held-out rows whose group is also trained on.

    For rows other than its own, validation counts as training, since the final model refits on it.
    """
    tested = in_split(TEST, VERIFICATION_TRAIN, VERIFICATION_TEST)
    twins = _twins(in_split(VAL), in_split(TRAIN)) | _twins(tested, in_split(TRAIN, VAL))
    return len(table.filter(twins))


def class_numbers(table: pl.DataFrame, columns: Sequence[str] = ()) -> np.ndarray:
    """One number, from 0, for each combination of labels. By default, of the finest classes."""
    labels = pl.struct(*(columns or class_columns(table)))
    return table.select(labels.rank("dense").cast(pl.Int64) - 1).to_series().to_numpy()


def model_numbers(table: pl.DataFrame) -> np.ndarray:
    """One number for each model, from 0, and -1 where the model is unknown."""
    number = pl.struct("make", "model").rank("dense").cast(pl.Int64)
    known = pl.when(pl.col("model").is_not_null()).then(number).rank("dense").cast(pl.Int64) - 1
    return table.select(known.fill_null(-1)).to_series().to_numpy()


def model_folds(table: pl.DataFrame, groups: int, seed: int) -> np.ndarray:
    """Deals whole models into groups, and gives each row's group, or -1 without a model.

    Models go two at a time from one make, so that a group can hold hard negative pairs.
    """
    rng = np.random.default_rng(seed)
    numbers = model_numbers(table)
    models = pl.DataFrame({"number": numbers, "make": table["make"]}).filter(pl.col("number") >= 0)
    models = models.unique("number", maintain_order=True)
    models = models[rng.permutation(len(models))]
    couples = (
        models.group_by(
            "make", pl.int_range(pl.len()).over("make").alias("couple") // 2, maintain_order=True
        )
        .agg("number")["number"]
        .to_list()
    )
    if len(couples) < groups:
        couples = [[number] for number in models["number"]]
    group_of, sizes = np.full(len(models) + 1, -1), np.zeros(groups, int)
    for couple in sorted(couples, key=len, reverse=True):
        group_of[couple] = smallest = sizes.argmin()
        sizes[smallest] += len(couple)
    return group_of[numbers]


def set_models_aside(dataset: Dataset, fraction: float, seed: int) -> Dataset:
    """Takes models out of classification: half to fit a verifier, half to test it on pairs."""
    if len(dataset.rows(VERIFICATION_TRAIN, VERIFICATION_TEST)):
        raise CarjaxError(f"{dataset.name} has its own verification models: unset data.set_aside.")
    table = dataset.table
    hand = _chosen_hands(table, fraction, seed)
    table = table.with_columns(
        split=pl.when(hand.is_null())
        .then("split")
        .when(hand % 2 == 0)
        .then(pl.lit(VERIFICATION_TRAIN))
        .otherwise(pl.lit(VERIFICATION_TEST))
    )
    aside = in_split(VERIFICATION_TRAIN, VERIFICATION_TEST)
    table = _drop_twins(table, aside, ~aside)
    table = _drop_twins(table, in_split(VERIFICATION_TEST), in_split(VERIFICATION_TRAIN))
    tested = table.filter(in_split(VERIFICATION_TEST))
    pairs = draw_pairs(tested, model_numbers(tested), TEST_PAIRS, seed)
    return replace(dataset.with_table(table), pairs=pairs, split_name="unofficial")


def tune_on_verification(dataset: Dataset, fraction: float, seed: int) -> Dataset:
    """Moves some of the verifier's models to training. The rest still choose its thresholds."""
    models = dataset.rows(VERIFICATION_TRAIN)
    if models.is_empty():
        raise CarjaxError(f"data.tune_on_verification: {dataset.name} has no verification models.")
    chosen = models.filter(_chosen_hands(models, fraction, seed).is_not_null())["id"]
    moved = pl.col("id").is_in(chosen.implode())
    table = _move(dataset.table, moved, TRAIN)
    table = _drop_twins(table, moved, in_split(VAL, TEST, VERIFICATION_TEST))
    table = _drop_twins(table, in_split(VERIFICATION_TRAIN), moved)
    # These models are the attributes' test set, so no attribute figure would be honest.
    table = table.select(name for name in table.columns if name not in attribute_columns(table))
    return replace(dataset.with_table(table), split_name="unofficial")


def keep_few(table: pl.DataFrame, count: int, seed: int) -> pl.DataFrame:
    """Keeps `count` training photos of each class, chosen at random."""
    rows = table.select("split", *class_columns(table))
    shuffled = rows.with_columns(order=np.random.default_rng(seed).permutation(len(rows)))
    is_kept = ~in_split(TRAIN) | (pl.col("order").rank().over(rows.columns) <= count)
    return table.filter(shuffled.select(is_kept).to_series())


def class_columns(table: pl.DataFrame) -> tuple[str, ...]:
    return LEVELS if table.select(pl.coalesce(LEVELS)).to_series().count() else ("color",)


def _chosen_hands(table: pl.DataFrame, fraction: float, seed: int) -> pl.Series:
    """Deals the models into many hands. Rows outside the first `fraction` of them get null."""
    hands = model_folds(table, HANDS, seed)
    chosen = (hands >= 0) & (hands < round(fraction * (hands.max() + 1)))
    return pl.Series(hands).set(pl.Series(~chosen), None)


def _move(table: pl.DataFrame, rows: pl.Expr, split: str) -> pl.DataFrame:
    return table.with_columns(split=pl.when(rows).then(pl.lit(split)).otherwise("split"))


def _twins(rows: pl.Expr, others: pl.Expr) -> pl.Expr:
    """Is true for those of `rows` that are in a group with any of `others`."""
    return rows & GROUP.is_in(GROUP.filter(others).implode())


def _drop_twins(table: pl.DataFrame, rows: pl.Expr, others: pl.Expr) -> pl.DataFrame:
    """Leaves out the `rows` that are in a group with `others`, where whole models are split."""
    kept = table.remove(_twins(rows, others) & IS_GROUPED)
    if dropped := len(table) - len(kept):
        log.info("Rows left out, as their photo or vehicle is also in another split: %d.", dropped)
    return kept
