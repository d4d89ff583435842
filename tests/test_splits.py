import numpy as np
import polars as pl
import pytest
from conftest import small

from carjax.data.loading import load_dataset, with_splits
from carjax.data.pairs import draw_pairs
from carjax.data.pipeline import TrainingOrder, prefetched
from carjax.data.splits import model_folds, model_numbers, set_models_aside
from carjax.data.table import Dataset, examples
from carjax.evaluators.roles import Roles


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


def test_attributes_are_validated_on_models_that_they_never_train_on():
    table = split_sample().table
    roles = Roles.of(table, 0)
    trained, validated, tested = (
        set(table.filter(r.attributes)["model"]) for r in (roles.train, roles.val, roles.test)
    )
    assert validated
    assert not trained & validated
    assert not (trained | validated) & tested
    assert set(table[roles.final().rows]["split"]) == {"train", "val"}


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


def test_an_epoch_shows_every_row_and_depends_only_on_the_step():
    rows = np.arange(100, 150)
    order, again = (TrainingOrder(rows, 16, 0, True, None) for _ in range(2))
    epochs = [
        np.concatenate([order.batch(4 * epoch + n)[0] for n in range(4)]) for epoch in range(2)
    ]
    assert set(epochs[0]) == set(epochs[1]) == set(rows)
    assert list(epochs[0]) != list(epochs[1])
    np.testing.assert_array_equal(again.batch(6), order.batch(6))


def test_balanced_sampling_draws_a_rare_class_as_often():
    order = TrainingOrder(np.arange(4000), 4000, 0, False, np.arange(4000) < 40)
    assert (order.batch(0)[0] < 40).mean() == pytest.approx(0.5, abs=0.04)


def test_an_error_in_a_worker_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(prefetched(lambda step: 1 // (step - 5), range(9), workers=3))
