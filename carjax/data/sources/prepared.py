"""Image sets prepared by TensorFlow Datasets, read without TensorFlow."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.data.images import UnreadablePhoto, open_image
from carjax.data.records import all_records, fields_of
from carjax.data.sources.columns import read_columns
from carjax.data.sources.headers import header_meanings, match_overrides
from carjax.data.sources.parquet import as_text, with_class_order
from carjax.data.sources.spreadsheet import columns_of
from carjax.data.table import BOX, PAIR_COLUMNS, SPLIT_WORDS, SPLITS, Dataset, examples
from carjax.errors import CarjaxError
from carjax.progress import progress_bar
from carjax.storage import atomic_write, cache_folder, file_stamp, fingerprint, read_json

MARKER = "features.json"


def read_prepared(folder: Path, settings: ConfigDict) -> Dataset:
    """Reads the labels of a prepared set. Its photos stay in their shards."""
    import tensorflow_datasets as tfds

    info = tfds.builder_from_directory(folder).info
    if "image" not in info.features or info.file_format.value not in ("array_record", "tfrecord"):
        raise CarjaxError(f"{folder} needs an `image` feature, in ArrayRecord or TFRecord shards.")
    splits = SPLIT_WORDS | {split: split for split in SPLITS}
    shards = {
        Path(path): splits[name]
        for name, split in info.splits.items()
        if name in splits
        for path in split.filepaths
    }
    if not shards or not all(shard.exists() for shard in shards):
        raise CarjaxError(f"{folder} lacks some of its train or test shards. Prepare it again.")
    frames = [_cached_rows(s).with_columns(split=pl.lit(split)) for s, split in shards.items()]
    rows = pl.concat(frames, how="diagonal_relaxed")
    file = folder / "metadata.json"
    if file.exists() and (metadata := read_json(file).get("carjax")):
        return _restored(folder, rows, metadata)
    names = {name: getattr(feature, "names", []) for name, feature in info.features.items()}
    table = as_text(folder, rows.drop("split"), {name: n for name, n in names.items() if n})
    columns = columns_of(table)
    # Builders add all kinds of features, so only those with a known meaning are read by default.
    overrides = match_overrides(settings.columns, columns)
    known = {*header_meanings(columns, overrides), *BOX}
    overrides |= {header: "ignore" for header in columns if header not in known}
    dataset = read_columns(folder, rows["image"], rows["split"], columns, overrides)
    # TFDS defines its boxes' convention, so there is no format for the user to set.
    dataset = replace(dataset, name=info.name, box_format="")
    return with_class_order(dataset, [table], names.get("label", []))


def _restored(folder: Path, rows: pl.DataFrame, metadata: dict[str, Any]) -> Dataset:
    """Rebuilds the data set that `carjax prepare` packed."""
    restored = pl.DataFrame(map(json.loads, rows["row"]), infer_schema_length=None)
    restored = restored.with_columns(rows["image"]).sort("id")
    table = examples(restored).with_columns(restored["id"])
    pairs = pl.DataFrame(metadata["pairs"], PAIR_COLUMNS, orient="row")
    described = {key: metadata[key] for key in ("name", "split_name", "synthetic", "unreadable")}
    listed = tuple(metadata["listed_test_ids"])
    return Dataset(root=folder, table=table, pairs=pairs, listed_test_ids=listed, **described)


def _cached_rows(shard: Path) -> pl.DataFrame:
    """Returns a shard's labels. They are cached, as reading them means reading every photo."""
    key = fingerprint(str(shard), file_stamp(shard))
    cached = cache_folder("shards") / f"{key}.parquet"
    with suppress(OSError, pl.exceptions.PolarsError):  # It is missing or damaged.
        return pl.read_parquet(cached, glob=False)
    rows = _read_rows(shard)
    with atomic_write(cached) as draft:
        rows.write_parquet(draft)
    return rows


def _read_rows(shard: Path) -> pl.DataFrame:
    """Reads the labels of every record in a shard."""
    rows = []
    try:
        with progress_bar(f"Reading {shard.name}", None, "photo") as bar:
            for position, record in all_records(shard):
                rows.append(_row(fields_of(record)) | {"image": f"{shard}#{position}"})
                bar.update()
    except (ValueError, RuntimeError) as error:
        raise CarjaxError(f"{shard} is damaged. Prepare or copy it again.") from error
    return pl.DataFrame(rows, infer_schema_length=None)


def _row(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns a record's scalar features, and its box in pixels."""
    row = {
        name: values[0].decode(errors="replace") if isinstance(values[0], bytes) else values[0]
        for name, values in fields.items()
        if name != "image" and len(values) == 1
    }
    if len(fields.get("bbox", ())) == len(BOX):
        row |= _box(fields["image"][0], fields["bbox"])
    return row


def _box(content: bytes, normalized: Sequence[float]) -> dict[str, float]:
    """Converts TFDS' normalized top, left, bottom and right to corners in pixels."""
    try:
        photo = open_image(content)
        top, left, bottom, right = np.multiply(normalized, [photo.height, photo.width] * 2)
    except UnreadablePhoto:
        return {}  # Validation reports the photo.
    return dict(zip(BOX, (left, top, right, bottom), strict=True))
