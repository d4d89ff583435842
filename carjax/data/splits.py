"""Seeded splits of photos or of whole car models. None puts a group of rows on both sides."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from ml_collections import ConfigDict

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

TEST_PAIRS = 10_000  # Positive pairs, and as many negative, of each difficulty, as in CompCars.
MODEL_FOLDS = 20  # A fraction of the models is chosen as a number of these folds.


def with_splits(dataset: Dataset, settings: ConfigDict, run_seed: int = 0) -> Dataset:
    """Makes the splits that the config asks for and the source lacks.

    `run_seed` changes only which photos `photos_per_class` keeps.
    """
    seed = settings.split_seed
    dataset = with_unseen_models(dataset, settings)
    if settings.tune_on_verification:
        dataset = tune_on_verification(dataset, settings.tune_on_verification, seed)
    if TEST not in dataset.table["split"]:
        dataset = dataset.with_table(hold_out(dataset.table, TEST, settings.test_fraction, seed))
    if settings.photos_per_class:
        table = keep_few(dataset.table, settings.photos_per_class, seed + run_seed)
        dataset = replace(dataset.with_table(table), split_name="unofficial")
    if VAL not in dataset.table["split"]:
        dataset = dataset.with_table(hold_out(dataset.table, VAL, settings.val_fraction, seed))
    return dataset


def with_unseen_models(dataset: Dataset, settings: ConfigDict) -> Dataset:
    """Takes out of training the models that `unseen_classes` and `set_aside` ask for."""
    seed = settings.split_seed
    if settings.unseen_classes:
        return set_last_classes_aside(dataset, settings.unseen_classes, settings.set_aside, seed)
    return set_models_aside(dataset, settings.set_aside, seed) if settings.set_aside else dataset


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
    # A group counts toward the class of its first row, so moving it could empty another class.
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
    # Photos are shuffled, not groups, so copies in one class do not change another's split.
    return photos[rng.permutation(len(photos))].filter("first").sort("last", maintain_order=True)


def twins_across_splits(table: pl.DataFrame) -> int:
    """Counts the held-out rows whose group is also trained on.

    A test row counts if its group is in validation too, since the final model is refitted on that.
    """
    tested = in_split(TEST, VERIFICATION_TRAIN, VERIFICATION_TEST)
    twins = _twins(in_split(VAL), in_split(TRAIN)) | _twins(tested, in_split(TRAIN, VAL))
    return len(table.filter(twins))


def class_numbers(table: pl.DataFrame, columns: Sequence[str] = ()) -> np.ndarray:
    """Numbers each row's combination of `columns` from 0. By default, numbers its class."""
    labels = pl.struct(*(columns or class_columns(table)))
    return table.select(labels.rank("dense").cast(pl.Int64) - 1).to_series().to_numpy()


def leaf_numbers(table: pl.DataFrame) -> np.ndarray:
    """Numbers each row's class from 0, with -1 where its label is missing or incomplete.

    A label is incomplete if other rows continue it, as "Audi A4 2012" continues "Audi".
    """
    columns = class_columns(table)
    is_leaf = pl.coalesce(columns).is_not_null()
    for depth in range(1, len(columns)):
        continues = pl.coalesce(columns[depth:]).is_not_null()
        is_leaf &= continues | ~continues.any().over(columns[:depth])
    return _numbers(table, columns, is_leaf)


def model_numbers(table: pl.DataFrame) -> np.ndarray:
    """Numbers each row's car model from 0, with -1 where the model is unknown."""
    return _numbers(table, ("make", "model"), pl.col("model").is_not_null())


def class_folds(table: pl.DataFrame, count: int, seed: int) -> np.ndarray:
    """Returns each row's fold. Folds are stratified by class, and a group stays in one."""
    order = np.random.default_rng(seed).permutation(len(table))
    rows = table.select(group=GROUP, label=class_numbers(table), order=order)
    groups = rows.unique("group", keep="first").sort("label", "order").with_row_index("turn")
    turns = rows["group"].replace_strict(groups["group"], groups["turn"])
    return (turns % count).to_numpy()


def model_folds(table: pl.DataFrame, count: int, seed: int) -> np.ndarray:
    """Splits whole car models into `count` folds. Returns each row's fold, or -1 without a model.

    Models are assigned two of one make at a time, so that a fold can hold hard negative pairs.
    """
    numbers = model_numbers(table)
    models = pl.DataFrame({"number": numbers, "make": table["make"]}).filter(pl.col("number") >= 0)
    models = models.unique("number", maintain_order=True)
    models = models[np.random.default_rng(seed).permutation(len(models))]
    models = models.with_columns(pair=pl.int_range(pl.len()).over("make") // 2)
    pairs = models.group_by("make", "pair", maintain_order=True).agg("number")["number"].to_list()
    if len(pairs) < count:
        pairs = [[number] for number in models["number"]]
    fold_of, sizes = np.full(len(models) + 1, -1), np.zeros(count, int)
    for pair in sorted(pairs, key=len, reverse=True):
        fold_of[pair] = smallest = sizes.argmin()
        sizes[smallest] += len(pair)
    return fold_of[numbers]


def set_models_aside(dataset: Dataset, fraction: float, seed: int) -> Dataset:
    """Takes models out of classification: half to fit a verifier, half to test it on pairs."""
    _refuse_own_verification_models(dataset, "data.set_aside")
    fold = pl.lit(_chosen_folds(dataset.table, fraction, seed))
    table = _move(dataset.table, fold % 2 == 0, VERIFICATION_TRAIN)
    table = _move(table, fold % 2 == 1, VERIFICATION_TEST)
    aside = in_split(VERIFICATION_TRAIN, VERIFICATION_TEST)
    table = _drop_twins(table, aside, ~aside)
    table = _drop_twins(table, in_split(VERIFICATION_TEST), in_split(VERIFICATION_TRAIN))
    return _with_test_pairs(dataset, table, seed)


def set_last_classes_aside(
    dataset: Dataset, fraction: float, for_verifier: float, seed: int
) -> Dataset:
    """Makes the split of the retrieval benchmarks, which ignores the data's own.

    All photos of the last `fraction` of the classes are tested, and those of the rest train. Of
    the rest's models, the fraction `for_verifier` is kept to validate on and to fit the verifier.
    """
    _refuse_own_verification_models(dataset, "data.unseen_classes")
    # A photo with an incomplete label may show any class, so it belongs on neither side.
    table = dataset.table.filter(leaf_numbers(dataset.table) >= 0)
    order = pl.struct("class_rank", *class_columns(table)).rank("dense")
    is_last = table.select(order > (order.max() * (1 - fraction)).round()).to_series()
    if is_last.all() or not is_last.any():
        raise CarjaxError(f"data.unseen_classes={fraction} leaves no class to train or to test on.")
    table = _move(_move(table, pl.lit(True), TRAIN), pl.lit(is_last), VERIFICATION_TEST)
    seen = table.filter(~is_last)
    chosen = seen.filter(_chosen_folds(seen, for_verifier, seed).is_not_null())["id"]
    table = _move(table, pl.col("id").is_in(chosen.implode()), VERIFICATION_TRAIN)
    # The test set stays whole, so that its figures compare with published ones.
    table = _drop_twins(table, ~in_split(VERIFICATION_TEST), in_split(VERIFICATION_TEST))
    table = _drop_twins(table, in_split(VERIFICATION_TRAIN), in_split(TRAIN))
    return _with_test_pairs(dataset, table, seed)


def tune_on_verification(dataset: Dataset, fraction: float, seed: int) -> Dataset:
    """Moves some of the verifier's models to training. The rest still choose its thresholds."""
    models = dataset.rows(VERIFICATION_TRAIN)
    if models.is_empty():
        raise CarjaxError(f"data.tune_on_verification: {dataset.name} has no verification models.")
    chosen = models.filter(_chosen_folds(models, fraction, seed).is_not_null())["id"]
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
    """Returns the columns that name a class: make, model and year, or else color."""
    return LEVELS if table.select(pl.coalesce(LEVELS)).to_series().count() else ("color",)


def _numbers(table: pl.DataFrame, columns: Sequence[str], is_known: pl.Expr) -> np.ndarray:
    """Numbers the known rows' combinations of `columns` from 0, and gives the rest -1."""
    number = pl.when(is_known).then(pl.struct(*columns).rank("dense")).rank("dense")
    return table.select(number.cast(pl.Int64).fill_null(0) - 1).to_series().to_numpy()


def _refuse_own_verification_models(dataset: Dataset, field: str) -> None:
    if len(dataset.rows(VERIFICATION_TRAIN, VERIFICATION_TEST)):
        raise CarjaxError(f"{dataset.name} has its own verification models: unset {field}.")


def _with_test_pairs(dataset: Dataset, table: pl.DataFrame, seed: int) -> Dataset:
    """Returns the data with `table`, and with pairs drawn from its verification test photos."""
    tested = table.filter(in_split(VERIFICATION_TEST))
    pairs = draw_pairs(tested, model_numbers(tested), TEST_PAIRS, seed)
    return replace(dataset.with_table(table), pairs=pairs, split_name="unofficial")


def _chosen_folds(table: pl.DataFrame, fraction: float, seed: int) -> pl.Series:
    """Returns each row's fold of models if it is in the first `fraction` of them, or else null."""
    folds = model_folds(table, MODEL_FOLDS, seed)
    chosen = (folds >= 0) & (folds < round(fraction * (folds.max() + 1)))
    return pl.Series(folds).set(pl.Series(~chosen), None)


def _move(table: pl.DataFrame, rows: pl.Expr, split: str) -> pl.DataFrame:
    return table.with_columns(split=pl.when(rows).then(pl.lit(split)).otherwise("split"))


def _twins(rows: pl.Expr, others: pl.Expr) -> pl.Expr:
    """Is true for those of `rows` that are in a group with any of `others`."""
    return rows & GROUP.is_in(GROUP.filter(others).implode())


def _drop_twins(table: pl.DataFrame, rows: pl.Expr, others: pl.Expr) -> pl.DataFrame:
    """Leaves out the `rows` that are in a group with `others`. Moving them would split a model."""
    kept = table.remove(_twins(rows, others) & IS_GROUPED)
    if dropped := len(table) - len(kept):
        log.info("Rows left out, as their photo or vehicle is also in another split: %d.", dropped)
    return kept
