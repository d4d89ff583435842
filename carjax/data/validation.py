"""Reads every photo once: to hash it, to find its copies, and to name it if it is unreadable."""

import hashlib
import inspect
import io
import logging
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from carjax.data import duplicates, images, photo
from carjax.data.files import photo_stamp, read_photo
from carjax.data.table import Dataset
from carjax.errors import CarjaxError
from carjax.progress import progress_bar
from carjax.storage import atomic_write, cache_folder, fingerprint
from carjax.threads import map_ahead

log = logging.getLogger(__name__)

METADATA: dict[str, Any] = {
    "image": pl.String,
    "stamp": pl.String,
    "digest": pl.String,
    "width": pl.Int64,
    "height": pl.Int64,
    "thumbnail": pl.Binary,
    "error": pl.String,
}
TOLERATED_FRACTION, TOLERATED_COUNT = 0.02, 5
NAMED_IN_LOG = 20
PHOTOS_PER_TASK = 64


def validate_images(dataset: Dataset, workers: int) -> Dataset:
    """Fills in each photo's digest, group and size, and leaves out the unreadable photos."""
    cache = cache_folder("photos") / fingerprint(dataset.name, str(dataset.root))
    metadata = _metadata(dataset.table["image"], cache.with_suffix(".metadata"), workers)
    errors = dict(metadata.select("image", "error").drop_nulls().iter_rows())
    readable = metadata.filter(pl.col("error").is_null())
    clusters = _clusters(readable, cache.with_suffix(".copies"))
    photos = readable.select("image", "digest").join(clusters, "digest")
    table = dataset.table.filter(pl.col("image").is_in(photos["image"].implode()))
    rows = table.select("image").join(photos, "image", maintain_order="left")
    table = table.with_columns(rows["digest"])
    return replace(
        dataset.with_table(table.with_columns(duplicates.group_rows(table, rows["cluster"]))),
        unreadable={**dataset.unreadable, **errors},
        sizes=metadata.select("image", "width", "height"),
    )


def tolerate_a_few(dataset: Dataset) -> None:
    """Logs the unreadable photos, and refuses a data set that has more than a few."""
    count, readable = len(dataset.unreadable), len(dataset.table)
    for image, error in list(dataset.unreadable.items())[:NAMED_IN_LOG]:
        log.warning("Left out %s: %s", image, error)
    if count > min(max(TOLERATED_COUNT, TOLERATED_FRACTION * (count + readable)), readable):
        image, error = next(iter(dataset.unreadable.items()))
        raise CarjaxError(
            f"{count:,} of {count + readable:,} photos cannot be read, such as {image} ({error})."
            " Check that all of the data is unpacked. `carjax audit` lists them."
        )
    if count:
        log.warning("Unreadable photos left out: %d. metrics.json lists them all.", count)
    if dataset.empty_boxes:
        log.info("Photos used whole because their box is empty: %d.", len(dataset.empty_boxes))


def _metadata(paths: pl.Series, cache: Path, workers: int) -> pl.DataFrame:
    """Returns a row of `METADATA` for each photo. Reads only those that are new or changed."""
    paths = paths.unique(maintain_order=True)
    current = pl.DataFrame([paths, pl.Series("stamp", map(photo_stamp, paths), pl.String)])
    known = _read_cache(cache)
    if known is None:
        known = pl.DataFrame(schema=METADATA)
    new = current.join(known.select("image", "stamp"), ["image", "stamp"], how="anti")
    if len(new):
        batches = []
        with progress_bar("Checking photos", len(new), "photo") as bar:
            for batch in map_ahead(_read_metadata, new.iter_slices(PHOTOS_PER_TASK), workers):
                batches.append(batch)
                bar.update(len(batch))
        known = pl.concat([known.join(new, "image", how="anti"), *batches])
        if any(batch["digest"].count() for batch in batches):
            # An error may be temporary, so it is not cached.
            _write_cache(cache, known.filter(pl.col("error").is_null()))
    return current.select("image").join(known, "image", maintain_order="left")


def _read_metadata(photos: pl.DataFrame) -> pl.DataFrame:
    rows: list[tuple] = []
    for path, stamp in photos.iter_rows():
        try:
            content = read_photo(path)
            opened = photo.Photo(content)
            thumbnail = duplicates.make_thumbnail(opened)  # This decodes the whole file.
        except images.UnreadablePhoto as error:
            rows.append((path, stamp, None, None, None, None, str(error)))
        else:
            digest = hashlib.sha256(content).hexdigest()[:32]
            rows.append((path, stamp, digest, *opened.size, thumbnail, None))
    return pl.DataFrame(rows, METADATA, orient="row")


def _clusters(metadata: pl.DataFrame, cache: Path) -> pl.DataFrame:
    """Returns each `digest` with a `cluster` number, which copies of a photo have in common."""
    # Sorted, so that the clusters depend neither on the files' names nor on their order.
    photos = metadata.select("digest", "thumbnail").unique("digest").sort("digest")
    clusters = _read_cache(cache)
    if clusters is None or not clusters["digest"].equals(photos["digest"]):
        numbers = duplicates.cluster_copies(photos["thumbnail"].to_list())
        clusters = photos.select("digest").with_columns(cluster=numbers)
        _write_cache(cache, clusters)
    return clusters


def _read_cache(file: Path) -> pl.DataFrame | None:
    """Returns the cached table, or None if it is missing, damaged or was computed by other code."""
    try:
        checksum, _, content = file.read_bytes().partition(b"\n")
    except OSError:
        return None
    return pl.read_parquet(content) if checksum == _checksum(content) else None


def _write_cache(file: Path, table: pl.DataFrame) -> None:
    table.write_parquet(buffer := io.BytesIO(), compression="lz4")
    content = buffer.getvalue()
    with atomic_write(file) as draft:
        draft.write_bytes(_checksum(content) + b"\n" + content)


def _checksum(content: bytes) -> bytes:
    code = [inspect.getsource(module) for module in (duplicates, images, photo)]
    return fingerprint(zlib.crc32(content), list(METADATA), code).encode()
