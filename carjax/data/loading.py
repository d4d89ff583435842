"""From a config to the data set that a run trains and tests on."""

from dataclasses import replace
from pathlib import Path

import polars as pl
from ml_collections import ConfigDict

from carjax.data.boxes import fit_boxes, scale_boxes
from carjax.data.sources import read_source
from carjax.data.sources.exclusions import without_excluded
from carjax.data.table import BOX, Dataset
from carjax.data.validation import tolerate_a_few, validate_images
from carjax.errors import CarjaxError
from carjax.threads import core_count


def load_dataset(settings: ConfigDict, read_photos: bool = True, strict: bool = True) -> Dataset:
    """Loads the data that a config's `data` section names. This is the one way to load any.

    Args:
      read_photos: reads each photo once, to hash it, find its copies and fit its box. False gives
        the rows as the annotations list them.
      strict: refuses data in which more than a few photos cannot be read.
    """
    workers = settings.workers or core_count()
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
        dataset = scale_boxes(dataset, validate_images(dataset, workers).sizes)
    if not read_photos:
        return dataset
    dataset = replace(fit_boxes(validate_images(dataset, workers)), listed=dataset)
    if strict:
        tolerate_a_few(dataset)
    return dataset


def _only(dataset: Dataset, column: str, value: str) -> Dataset:
    """Keeps the rows that have one viewpoint or part."""
    present = dataset.table[column].drop_nulls().unique().sort().to_list()
    if value not in present:
        others = f"only {', '.join(present)}" if present else "nor any other"
        raise CarjaxError(f"data.{column}: no photo has the {column} {value!r}, {others}.")
    only = dataset.with_table(dataset.table.filter(pl.col(column) == value))
    return replace(only, split_name=f"{dataset.split_name}, {value} only")
