"""Photos with no labels, which a run can learn from with a teacher."""

import logging
from dataclasses import replace
from pathlib import Path

import polars as pl
from ml_collections import ConfigDict

from carjax.data.files import find_photos
from carjax.data.table import TRAIN, Dataset, examples
from carjax.data.validation import tolerate_a_few, validate_images
from carjax.errors import CarjaxError
from carjax.threads import core_count

log = logging.getLogger(__name__)

SOURCE = "unlabelled"


def read_unlabelled(root: Path, settings: ConfigDict) -> Dataset:
    """Reads every photo under a folder as a training photo with no label."""
    if not (photos := list(find_photos(root))):
        raise CarjaxError(f"There are no photos in {root}.")
    table = examples(pl.DataFrame({"image": photos}).with_columns(split=pl.lit(TRAIN)))
    return Dataset(SOURCE, root, table)


def new_photos(dataset: Dataset, settings: ConfigDict) -> Dataset:
    """Returns the photos under `data.unlabelled` that are not copies of any in `dataset`.

    No held-out photo can then be trained on, even if the folder holds it under another name.
    """
    folder = read_unlabelled(Path(settings.unlabelled).expanduser().resolve(), settings)
    first_id = dataset.table.select(pl.max("id")).item() + 1
    rows = folder.table.with_columns(pl.col("id") + first_id)
    both = folder.with_table(pl.concat([dataset.table.select(rows.columns), rows]))
    both, is_new = validate_images(both, settings.workers or core_count()), pl.col("id") >= first_id
    tolerate_a_few(readable := both.with_table(both.table.filter(is_new)))
    new = both.table.filter(is_new.all().over("group"))
    if new.is_empty():
        raise CarjaxError(f"Every photo in {folder.root} is already in the data, or is a copy.")
    copies = len(readable.table) - len(new)
    log.info("Unlabelled photos: %d. Left out, as the data has them already: %d.", len(new), copies)
    return both.with_table(new)


def joined(dataset: Dataset, unlabelled: Dataset) -> Dataset:
    """Returns `dataset` with the rows of `unlabelled` after its own."""
    sizes = pl.concat([dataset.sizes, unlabelled.sizes]).unique("image", maintain_order=True)
    return replace(
        dataset.with_table(pl.concat([dataset.table, unlabelled.table], how="diagonal")),
        sizes=sizes,
        unreadable={**dataset.unreadable, **unlabelled.unreadable},
    )
