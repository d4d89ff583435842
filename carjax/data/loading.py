"""From a config to the data set that a run trains and tests on."""

from dataclasses import replace
from pathlib import Path

import polars as pl
from ml_collections import ConfigDict

from carjax.data.boxes import fit_boxes, scale_boxes
from carjax.data.sources import read_source
from carjax.data.sources.exclusions import without_excluded
from carjax.data.splits import hold_out, keep_few, set_models_aside, tune_on_verification
from carjax.data.table import BOX, TEST, VAL, Dataset
from carjax.data.validation import tolerate_a_few, validate_images
from carjax.errors import CarjaxError
from carjax.threads import core_count


def load_dataset(settings: ConfigDict) -> Dataset:
    """Reads the source and validates its photos. `with_splits` then adds missing splits."""
    dataset = checked_dataset(listed_dataset(settings), settings)
    tolerate_a_few(dataset)
    return dataset


def checked_dataset(listed: Dataset, settings: ConfigDict) -> Dataset:
    """Reads every photo once, and fits the boxes to the photos."""
    return fit_boxes(validate_images(listed, worker_count(settings)))


def listed_dataset(settings: ConfigDict) -> Dataset:
    """Returns the rows that the config asks for, with their boxes in pixels.

    Photos are read only if their sizes are needed to scale normalized boxes.
    """
    dataset = read_source(settings)
    if settings.exclude:
        dataset = without_excluded(dataset, Path(settings.exclude).expanduser().resolve())
    for column in ("viewpoint", "part"):
        if settings[column]:
            dataset = _only(dataset, column, settings[column])
    if settings.crop == "none":
        no_box = dict.fromkeys(BOX, pl.lit(None, pl.Float64))
        dataset = dataset.with_table(dataset.table.with_columns(**no_box))
    elif dataset.box_format.endswith(("_normalized", "_percent")):
        dataset = scale_boxes(dataset, validate_images(dataset, worker_count(settings)).sizes)
    return dataset


def worker_count(settings: ConfigDict) -> int:
    """Returns the number of threads that decode photos."""
    return settings.workers or core_count()


def with_splits(dataset: Dataset, settings: ConfigDict) -> Dataset:
    """Makes the splits that the config asks for and the source lacks."""
    seed = settings.split_seed
    if settings.set_aside:
        dataset = set_models_aside(dataset, settings.set_aside, seed)
    if settings.tune_on_verification:
        dataset = tune_on_verification(dataset, settings.tune_on_verification, seed)
    if TEST not in dataset.table["split"]:
        dataset = dataset.with_table(hold_out(dataset.table, TEST, settings.test_fraction, seed))
    if settings.photos_per_class:
        table = keep_few(dataset.table, settings.photos_per_class, seed)
        dataset = replace(dataset.with_table(table), split_name="unofficial")
    if VAL not in dataset.table["split"]:
        dataset = dataset.with_table(hold_out(dataset.table, VAL, settings.val_fraction, seed))
    return dataset


def _only(dataset: Dataset, column: str, value: str) -> Dataset:
    """Keeps the rows that have one viewpoint or part."""
    present = dataset.table[column].drop_nulls().unique().sort().to_list()
    if value not in present:
        others = f"only {', '.join(present)}" if present else "nor any other"
        raise CarjaxError(f"data.{column}: no photo has the {column} {value!r}, {others}.")
    only = dataset.with_table(dataset.table.filter(pl.col(column) == value))
    return replace(only, split_name=f"{dataset.split_name}, {value} only")
