"""Reads every photo once, to hash it and to name the ones that cannot be used."""

import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import polars as pl

from carjax.data.files import photo_stamp, read_photo
from carjax.data.images import UnreadablePhoto, opened, upright_size
from carjax.data.table import Dataset
from carjax.errors import CarjaxError
from carjax.progress import progress_bar
from carjax.storage import atomic_write, cache_folder, fingerprint

log = logging.getLogger(__name__)

FACTS: dict[str, Any] = {
    "image": pl.String,
    "stamp": pl.String,
    "digest": pl.String,
    "width": pl.Int64,
    "height": pl.Int64,
    "fault": pl.String,
}
TOLERATED_SHARE, TOLERATED_COUNT = 0.02, 5
NAMED_IN_LOG = 20
PHOTOS_A_TASK = 64


def validate_images(dataset: Dataset, workers: int) -> Dataset:
    """Fills in each photo's digest, group and size, and sets unreadable photos aside."""
    facts = _facts(dataset, workers)
    faulty = facts.filter(pl.col("fault").is_not_null())
    readable = facts.filter(pl.col("fault").is_null()).select("image", "digest", group="digest")
    table = dataset.table.drop("digest", "group").join(readable, on="image", maintain_order="left")
    return replace(
        dataset.with_table(table.select(dataset.table.columns)),
        unreadable={**dataset.unreadable, **dict(faulty.select("image", "fault").iter_rows())},
        sizes=facts.select("image", "width", "height"),
    )


def tolerate_a_few(dataset: Dataset) -> None:
    """Names the unreadable photos, and refuses a data set that has more than a few."""
    count, readable = len(dataset.unreadable), len(dataset.table)
    for image, fault in list(dataset.unreadable.items())[:NAMED_IN_LOG]:
        log.warning("Left out %s: %s", image, fault)
    if count > min(max(TOLERATED_COUNT, TOLERATED_SHARE * (count + readable)), readable):
        image, fault = next(iter(dataset.unreadable.items()))
        raise CarjaxError(
            f"{count:,} of {count + readable:,} photos cannot be read, such as {image} ({fault})."
            " Check that all of the data is unpacked. `carjax audit` lists them."
        )
    if count:
        log.warning("Unreadable photos left out: %d. metrics.json lists them all.", count)
    if dataset.empty_boxes:
        log.info("Photos used whole because their box is empty: %d.", len(dataset.empty_boxes))


def _facts(dataset: Dataset, workers: int) -> pl.DataFrame:
    """What is known of each photo, remembered from earlier runs while its file is unchanged."""
    memory = cache_folder("photos") / f"{fingerprint(dataset.name, str(dataset.root))}.parquet"
    known = pl.read_parquet(memory) if memory.exists() else pl.DataFrame(schema=FACTS)
    images = dataset.table["image"].unique(maintain_order=True)
    current = pl.DataFrame([images, pl.Series("stamp", map(photo_stamp, images), pl.String)])
    new = current.join(known, on=["image", "stamp"], how="anti")
    if len(new):
        found = []
        with (
            ThreadPoolExecutor(workers) as pool,
            progress_bar("Checking photos", len(new), "photo") as bar,
        ):
            for facts in pool.map(_examine_all, new.iter_slices(PHOTOS_A_TASK)):
                found.append(facts)
                bar.update(len(facts))
        known = pl.concat([known.join(new, on="image", how="anti"), *found])
        with atomic_write(memory) as draft:
            # A fault may be a passing one, so it is not remembered.
            known.filter(pl.col("fault").is_null()).write_parquet(draft)
    return current.select("image").join(known, on="image", maintain_order="left")


def _examine_all(photos: pl.DataFrame) -> pl.DataFrame:
    rows = [(image, stamp, *_examine(image)) for image, stamp in photos.iter_rows()]
    return pl.DataFrame(rows, FACTS, orient="row")


def _examine(image: str) -> tuple[str | None, int | None, int | None, str | None]:
    try:
        content = read_photo(image)
        with opened(content) as photo:
            width, height = upright_size(photo)
            photo.draft("L", (1, 1))  # The cheapest decoding that still reads all of the file.
            photo.load()
    except UnreadablePhoto as fault:
        return None, None, None, str(fault)
    return hashlib.sha256(content).hexdigest()[:32], width, height, None
