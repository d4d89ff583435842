"""From a config to the data set that a run trains and tests on."""

import logging
from dataclasses import replace
from pathlib import Path

import polars as pl
from ml_collections import ConfigDict

from carjax.data.boxes import fit_boxes
from carjax.data.sources import read_source
from carjax.data.sources.photo_table import image_paths, read_headed_table
from carjax.data.splits import hold_out, keep_few, set_models_aside, tune_on_verification
from carjax.data.table import BOX, TEST, TRAIN, VAL, Dataset, in_split
from carjax.data.validation import tolerate_a_few, validate_images
from carjax.errors import CarjaxError
from carjax.threads import core_count

log = logging.getLogger(__name__)

YES, NO = ("yes", "y", "x", "1", "1.0", "true"), ("no", "n", "0", "0.0", "false")


def load_dataset(settings: ConfigDict) -> Dataset:
    """Reads and screens the source. `with_splits` then makes the splits that it lacks."""
    dataset = checked_dataset(listed_dataset(settings), settings)
    tolerate_a_few(dataset)
    return dataset


def checked_dataset(listed: Dataset, settings: ConfigDict) -> Dataset:
    """Reads every photo once, and fits the boxes to the photos."""
    return fit_boxes(validate_images(listed, worker_count(settings)))


def listed_dataset(settings: ConfigDict) -> Dataset:
    """The rows that the config asks for, before any photo is read."""
    dataset = read_source(settings)
    if settings.exclude:
        dataset = without_excluded(dataset, Path(settings.exclude).expanduser().absolute())
    for column in ("viewpoint", "part"):
        if settings[column]:
            dataset = _only(dataset, column, settings[column])
    if settings.crop == "none":
        no_box = dict.fromkeys(BOX, pl.lit(None, pl.Float64))
        dataset = dataset.with_table(dataset.table.with_columns(**no_box))
    return dataset


def worker_count(settings: ConfigDict) -> int:
    return settings.workers or core_count()


def with_splits(dataset: Dataset, settings: ConfigDict) -> Dataset:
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
    present = dataset.table[column].drop_nulls().unique().sort().to_list()
    if value not in present:
        others = f"only {', '.join(present)}" if present else "nor any other"
        raise CarjaxError(f"data.{column}: no photo has the {column} {value!r}, {others}.")
    only = dataset.with_table(dataset.table.filter(pl.col(column) == value))
    return replace(only, split_name=f"{dataset.split_name}, {value} only")


def without_excluded(dataset: Dataset, path: Path) -> Dataset:
    """Drops the photos that a table lists, or those it marks if it has an `exclude` column."""
    cells, columns = read_headed_table(path)
    images = image_paths(cells, columns["image"])
    if "exclude" in columns:
        marks = cells.text(columns["exclude"]).str.to_lowercase()
        cells.refuse(~marks.is_in(YES + NO), columns["exclude"], "is neither yes nor no")
        marked = marks.is_in(YES).fill_null(False)
    else:
        marked = images.is_not_null()
    # Paths under the data's root are written relative to it, so that the data can move.
    under_root = f"{dataset.root}/" + images.str.strip_prefix(f"{path.parent}/")
    known = dataset.table["image"].implode()
    images = under_root.zip_with(under_root.is_in(known), images)
    cells.refuse(marked & ~images.is_in(known), columns["image"], "is not in this data set")
    excluded = pl.col("image").is_in(images.filter(marked).implode())
    dropped = dataset.table.filter(excluded)
    log.info("Photos excluded by %s: %d.", path, len(dropped))
    if len(dropped.remove(in_split(TRAIN, VAL))):
        dataset = replace(dataset, split_name="unofficial")
    return dataset.with_table(dataset.table.remove(excluded))
