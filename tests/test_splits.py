import numpy as np
import polars as pl
import pytest
from conftest import small

from carjax.data.loading import load_dataset
from carjax.data.masks import split_masks
from carjax.data.pairs import draw_pairs
from carjax.data.splits import (
    hold_out,
    keep_few,
    model_folds,
    model_numbers,
    set_models_aside,
    tune_on_verification,
    twins_across_splits,
    with_splits,
)
from carjax.data.table import Dataset, examples


def random_table(seed, size=900):
    rng = np.random.default_rng(seed)
    models = rng.integers(60, size=size)
    columns = {"make": models % 12, "model": models, "viewpoint": rng.integers(3, size=size)}
    return examples(
        pl.DataFrame(columns).with_columns(digest=np.arange(size), split=pl.lit("train"))
    )


def split_sample(**changes):
    settings = small(changes={f"data.{field}": value for field, value in changes.items()}).data
    return with_splits(load_dataset(settings), settings)


@pytest.mark.parametrize("seed", range(3))
def test_pairs_follow_the_rules_within_folds_of_whole_models(seed):
    table = random_table(seed)
    folds = model_folds(table, 5, seed)
    assert (
        table.with_columns(fold=folds).group_by("model").agg(pl.n_unique("fold"))["fold"].max() == 1
    )
    pairs = draw_pairs(table, model_numbers(table), 2000, seed, folds)
    first, second = table[pairs["first"]], table[pairs["second"]]
    assert (folds[pairs["first"]] == folds[pairs["second"]]).all()
    assert (pairs["same"] == (first["model"] == second["model"])).all()
    assert pairs.group_by("difficulty").agg(pl.mean("same"))["same"].to_list() == [0.5] * 3
    assert not pairs.is_duplicated().any()
    one_make = first["make"] == second["make"]
    assert (first["viewpoint"] == second["viewpoint"]).filter(pairs["difficulty"] == "easy").all()
    assert one_make.filter(pairs["difficulty"] == "hard").all()
    # Of a model's 59 others, 4 share its make. Folds must not make that commoner.
    medium_negatives = (pairs["difficulty"] == "medium") & ~pairs["same"]
    assert one_make.filter(medium_negatives).mean() == pytest.approx(4 / 59, abs=0.025)


def test_models_set_aside_are_in_one_part_each(tmp_path):
    table = random_table(0).with_columns(viewpoint=pl.lit(None, pl.String))
    dataset = set_models_aside(Dataset("cars", tmp_path, table), 0.5, 0)
    parts = dataset.table.group_by("model").agg(pl.col("split").unique())["split"]
    assert parts.list.len().max() == 1
    assert 25 <= (parts.list.first() == "train").sum() <= 35
    assert set(dataset.pairs["difficulty"]) == {"medium", "hard"}
    assert set(dataset.table[dataset.pairs["first"]]["split"]) == {"verification_test"}


def grouped_table(seed, size=900, groups=400):
    """Most groups have rows of several models."""
    group = np.random.default_rng(seed).integers(groups, size=size)
    return random_table(seed, size).with_columns(group=pl.Series(group).cast(pl.String) + "+")


def most_splits_of_a_group(table):
    return table.group_by("group").agg(pl.n_unique("split"))["split"].max()


def test_without_groups_the_split_is_that_of_the_first_release():
    rows = np.arange(40)
    table = pl.DataFrame({"model": rows % 3, "digest": rows % 37, "split": "train"})
    table = examples(table).with_columns(group="digest")
    tested = hold_out(table, "test", 0.2, 0).filter(split="test")
    assert tested["id"].to_list() == [0, 11, 13, 14, 19, 21, 36, 37]


@pytest.mark.parametrize("seed", range(5))
def test_holding_out_keeps_groups_whole_and_every_class_in_training(seed):
    table = grouped_table(seed, 360, 150).with_columns(label=1, first=2, last=3, order=4)
    split = hold_out(keep_few(hold_out(table, "test", 0.4, seed), 3, seed), "val", 0.3, seed)
    assert set(split["split"]) == {"train", "val", "test"}
    assert most_splits_of_a_group(split) == 1
    assert twins_across_splits(split) == 0
    assert set(split.filter(split="train")["model"]) == set(table["model"])
    assert split.select("label", "first", "last", "order").unique().rows() == [(1, 2, 3, 4)]


@pytest.mark.parametrize("seed", range(5))
def test_a_huge_group_and_twins_of_the_users_validation_photos_are_not_tested(seed):
    groups = ["huge+"] * 10 + ["a+", "b+", "c+", "a+", "b+", "c+", "d+", "e+"]
    splits = ["train"] * 13 + ["val"] * 3 + ["train"] * 2
    table = examples(pl.DataFrame({"digest": range(18), "split": splits}))
    table = hold_out(table.with_columns(group=pl.Series(groups)), "test", 0.3, seed)
    assert table.filter(split="test")["group"].to_list() == ["d+", "e+"]
    assert twins_across_splits(table) == 3


def test_no_group_crosses_from_models_set_aside_or_tuned_on(tmp_path):
    table = grouped_table(0, groups=2000)
    dataset = set_models_aside(Dataset("cars", tmp_path, table), 0.5, 0)
    tuned = tune_on_verification(dataset, 0.5, 0)
    for table in (dataset.table, tuned.table):
        assert table["split"].n_unique() == 3
        assert most_splits_of_a_group(table) == 1
        assert len(table) > 700
        assert set(tuned.pairs["first"]) | set(tuned.pairs["second"]) <= set(table["id"])


def test_tuning_never_trains_on_a_twin_of_a_test_photo(tmp_path):
    table = grouped_table(0).with_columns(
        split=pl.when(pl.col("id") < 100)
        .then(pl.lit("test"))
        .otherwise(pl.lit("verification_train"))
    )
    tuned = tune_on_verification(Dataset("cars", tmp_path, table), 0.5, 0)
    assert tuned.split_sizes()["test"] == 100
    assert twins_across_splits(tuned.table) == 0


def test_pairs_are_never_of_one_group_and_no_group_is_in_two_folds():
    table = random_table(0).with_columns(group=pl.format("{} {}", "model", pl.col("id") % 4))
    table = table.with_columns(
        group=pl.when(pl.col("id") < 20).then(pl.lit("+")).otherwise("group")
    )
    pairs = draw_pairs(table, model_numbers(table), 2000, 0, model_folds(table, 5, 0))
    first, second = table["group"][pairs["first"]], table["group"][pairs["second"]]
    assert pairs["same"].any()
    assert (first != second).all()
    assert "+" not in {*first, *second}


def test_attributes_are_validated_on_models_that_they_never_train_on():
    table = split_sample().table
    masks = split_masks(table, 0)
    trained, validated, tested = (
        set(table.filter(r.attributes)["model"]) for r in map(masks.get, ("train", "val", "test"))
    )
    assert validated
    assert not trained & validated
    assert not (trained | validated) & tested
    assert set(table[masks["refit"].rows]["split"]) == {"train", "val"}


def test_tuning_on_verification_models_keeps_some_back_and_drops_the_attributes():
    dataset = split_sample(tune_on_verification=0.7)
    kept, trained = (set(dataset.rows(split)["model"]) for split in ("verification_train", "train"))
    assert len(kept) >= 4
    assert len(trained) > 8
    assert not kept & trained
    assert "max_speed" not in dataset.table.columns


def test_photos_per_class_counts_the_validation_photos_too():
    dataset = split_sample(photos_per_class=4)
    assert dataset.rows("train", "val").group_by("model", "year").len()["len"].max() == 4
    assert dataset.split_sizes()["test"] == 80
