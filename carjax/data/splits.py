"""Seeded ways to hold photos or whole models out of training."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from carjax.data.pairs import draw_pairs
from carjax.data.table import (
    LEVELS,
    TRAIN,
    VERIFICATION_TEST,
    VERIFICATION_TRAIN,
    Dataset,
    attribute_columns,
    in_split,
)
from carjax.errors import CarjaxError

TEST_PAIRS = 10_000  # Of each kind in each set, as CompCars has.
HANDS = 20


def hold_out(table: pl.DataFrame, split: str, fraction: float, seed: int) -> pl.DataFrame:
    """Moves `fraction` of each class from training to `split`, and copies of a photo with it.

    A class of three photos or more gives up at least one, and every class keeps one.
    """
    if not fraction:
        return table
    photos = table.filter(in_split(TRAIN)).unique("digest", keep="first", maintain_order=True)
    photos = photos[np.random.default_rng([seed, *split.encode()]).permutation(len(photos))]
    size = pl.len().cast(pl.Int64)
    share = pl.max_horizontal((size * fraction).round(), size >= 3).clip(upper_bound=size - 1)
    held = photos.filter((pl.int_range(size) < share).over(class_columns(table)))["digest"]
    moved = in_split(TRAIN) & pl.col("digest").is_in(held.implode())
    return table.with_columns(split=pl.when(moved).then(pl.lit(split)).otherwise("split"))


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
    tested = table.filter(in_split(VERIFICATION_TEST))
    pairs = draw_pairs(tested, model_numbers(tested), TEST_PAIRS, seed)
    return replace(dataset, table=table, pairs=pairs, split_name="unofficial")


def tune_on_verification(dataset: Dataset, fraction: float, seed: int) -> Dataset:
    """Moves some of the verifier's models to training. The rest still choose its thresholds."""
    models = dataset.rows(VERIFICATION_TRAIN)
    if models.is_empty():
        raise CarjaxError(f"data.tune_on_verification: {dataset.name} has no verification models.")
    moved = models.filter(_chosen_hands(models, fraction, seed).is_not_null())["id"].implode()
    split = pl.when(pl.col("id").is_in(moved)).then(pl.lit(TRAIN)).otherwise("split")
    # These models are the attributes' test set, so no attribute figure would be honest.
    table = dataset.table.with_columns(split=split).drop(attribute_columns(dataset.table))
    return replace(dataset, table=table, split_name="unofficial")


def keep_few(table: pl.DataFrame, count: int, seed: int) -> pl.DataFrame:
    """Keeps `count` training photos of each class, chosen at random."""
    lot = pl.lit(pl.Series(np.random.default_rng(seed).permutation(len(table))))
    place = pl.col("lot").rank().over("split", *class_columns(table))
    return table.with_columns(lot=lot).filter(~in_split(TRAIN) | (place <= count)).drop("lot")


def class_columns(table: pl.DataFrame) -> tuple[str, ...]:
    return LEVELS if table.select(pl.coalesce(LEVELS)).to_series().count() else ("color",)


def _chosen_hands(table: pl.DataFrame, fraction: float, seed: int) -> pl.Series:
    """Deals the models into many hands. Rows outside the first `fraction` of them get null."""
    hands = model_folds(table, HANDS, seed)
    chosen = (hands >= 0) & (hands < round(fraction * (hands.max() + 1)))
    return pl.Series(hands).set(pl.Series(~chosen), None)
