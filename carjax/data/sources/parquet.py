"""Image sets in Parquet files, on the Hugging Face Hub or in a folder."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import huggingface_hub as hub
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from ml_collections import ConfigDict

from carjax.data.sources import stanford
from carjax.data.sources.headers import find_header
from carjax.data.sources.layout import subfolders
from carjax.data.sources.photo_table import (
    WANTED,
    image_keys,
    join_tables,
    listed_photos,
    split_in_name,
)
from carjax.data.sources.spreadsheet import TextTable
from carjax.data.table import BOX, Dataset
from carjax.errors import CarjaxError
from carjax.progress import progress_bar
from carjax.storage import cache_folder, create_once, file_stamp, fingerprint

log = logging.getLogger(__name__)

HUB_PREFIX = "hf://"


def download(address: str) -> Path:
    """Fetches the training, validation and test files of `hf://OWNER/NAME`, and no others."""
    name = address.removeprefix(HUB_PREFIX).removeprefix("datasets/")
    patterns = [f"*{word}*.parquet" for word in ("train", "val", "test")]
    log.info("Fetching the data set %s from the Hugging Face Hub, unless it is cached.", name)
    try:
        return Path(hub.snapshot_download(name, repo_type="dataset", allow_patterns=patterns))
    except Exception as error:  # The Hub client lets its HTTP library's own errors through.
        raise CarjaxError(
            f"Could not download the data set {name} from the Hugging Face Hub"
            f" ({type(error).__name__}). Check the name and the connection, or set"
            " --config.data.root to a copy on this machine."
        ) from error


def parquet_files(root: Path) -> list[Path]:
    """Returns `root` if it is a Parquet file, or else those up to two folders below it."""
    if root.is_file():
        return [root] if root.suffix == ".parquet" else []
    children = subfolders(root)
    folders = [root, *children, *(below for child in children for below in subfolders(child))]
    return sorted(file for folder in folders for file in folder.glob("[!.]*.parquet"))


def parquet_headers(file: Path) -> list[str]:
    """Returns a file's column names, or none if it cannot be read."""
    try:
        return pq.read_schema(file).names
    except (OSError, pa.ArrowInvalid):
        return []


def read_parquet(root: Path, settings: ConfigDict) -> Dataset:
    """Reads files that hold photos or their paths. Names of files and folders give the split."""
    files = parquet_files(root)
    splits = [split_in_name(file) for file in files]
    if any(splits) and not all(splits):
        skipped = (file.name for file in files if not split_in_name(file))
        log.info("Not reading %s: no training, validation or test split.", ", ".join(skipped))
        files, splits = list(filter(split_in_name, files)), list(filter(None, splits))
    try:
        tables, images = zip(*(_read_file(file, settings.columns) for file in files), strict=True)
        names = _class_names(files[0]).get("label", [])
    except (OSError, pa.ArrowInvalid, pl.exceptions.ComputeError) as error:
        raise CarjaxError(f"A Parquet file under {root} is damaged: {error}") from error
    folder = root.parent if root.is_file() else root
    dataset = join_tables(folder, tables, images, splits, settings)
    return with_class_order(replace(dataset, name="parquet"), tables, names)


def as_text(path: Path, frame: pl.DataFrame, class_names: Mapping[str, Sequence[str]]) -> TextTable:
    """Writes typed columns as text for the column reader. Other types are left empty.

    `class_names` name the numbers in some columns, which count from 0, with -1 for unknown.
    """
    cells = []
    for values in frame:
        if values.dtype.is_integer() and (values.name in class_names or values.name == "label"):
            values = values.cast(pl.Int64).replace(-1, None)
        if values.dtype.is_integer() and (names := class_names.get(values.name)):
            if not values.is_between(0, len(names) - 1).all():
                raise CarjaxError(f"{path} names {len(names)} classes, but has higher labels.")
            values = pl.Series(values.name, names).gather(values)
        cells += _text_columns(values)
    return TextTable(path, pl.DataFrame(cells), pl.int_range(1, len(frame) + 1, eager=True))


def with_class_order(
    dataset: Dataset, tables: Sequence[TextTable], names: Sequence[str]
) -> Dataset:
    """Orders the classes of a `label` column as `names` does, and recognizes Stanford Cars."""
    if "model" not in dataset.reading.get("label", "").split(", "):
        return dataset
    labels = pl.concat([table.cells for table in tables], how="diagonal_relaxed")["label"]
    numbers = labels.cast(pl.Int64, strict=False)
    if not names and numbers.count() == labels.count():
        ranks = numbers + 1
    else:
        names = names or labels.drop_nulls().unique().sort().to_list()
        ranks = labels.replace_strict({n.strip(): k for k, n in enumerate(names, 1)}, default=None)
    table = dataset.table.with_columns(class_rank=ranks.cast(pl.Int64))
    if len(names) == stanford.CLASS_COUNT and table["year"].count():
        dataset = replace(dataset, name=stanford.NAME, split_name=stanford.name_split(table))
    return replace(dataset, table=table)


def _text_columns(values: pl.Series) -> list[pl.Series]:
    """Returns one column as text, or each field of a struct, as `bbox_xmin` for `bbox`."""
    if values.dtype == pl.Struct:
        fields = (field.alias(f"{values.name}_{field.name}") for field in values.struct.unnest())
        return [text for field in fields for text in _text_columns(field)]
    if isinstance(values.dtype, pl.List | pl.Array) and values.dtype.inner.is_numeric():
        lists = values.cast(pl.List(pl.Float64))
        if lists.list.len().is_in([0, len(BOX)]).all():
            values = lists.cast(pl.List(pl.String)).list.join(" ")
    if values.dtype.is_nested() or values.dtype in (pl.Binary, pl.Duration, pl.Null):
        return [pl.repeat(None, len(values), eager=True).alias(values.name)]
    text = values.alias("text").cast(pl.String).str.strip_chars().replace("", None)
    if values.dtype.is_numeric():  # As `number_text` does, so that 1.998 has one reading.
        text = text.str.replace(r"\.0$", "").str.replace(r"\.\d{3}$", "${0}0")
    return [text.alias(values.name)]


def _class_names(file: Path) -> dict[str, list[str]]:
    """Returns the names that the `datasets` library stores for each ClassLabel column."""
    stored = json.loads((pq.read_schema(file).metadata or {}).get(b"huggingface", "{}"))
    features = stored.get("info", {}).get("features", {})
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("names")
    }


def _read_file(file: Path, columns_setting: str) -> tuple[TextTable, pl.Series]:
    """Returns a file's cells and its photos' paths. Photos that it holds are unpacked once."""
    parquet = pq.ParquetFile(file)
    headers, count = parquet.schema_arrow.names, parquet.metadata.num_rows
    header = find_header(headers, image_keys(columns_setting))
    if header is None:
        raise CarjaxError(f"{file} has only the columns {headers}. It lacks {WANTED}.")
    scan = pl.scan_parquet(file, glob=False)
    if scan.collect_schema()[header] not in (pl.Struct, pl.Binary):
        table = as_text(file, scan.collect(), _class_names(file))
        return table, listed_photos(table, columns_setting)
    key = fingerprint(str(file.resolve()), file_stamp(file), header)
    folder = cache_folder("parquet") / f"{file.stem}-{key}"
    create_once(folder, lambda draft: _unpack(file, parquet, header, draft))
    images = pl.Series(header, [f"{folder}/row-{n}" for n in range(count)], pl.String)
    frame = pl.DataFrame([images, *scan.drop(header).collect()])
    return as_text(file, frame, _class_names(file)), images


def _unpack(file: Path, parquet: pq.ParquetFile, header: str, folder: Path) -> None:
    """Writes each photo to a file, since Parquet cannot be read one row at a time."""
    folder.mkdir()
    batches = parquet.iter_batches(batch_size=64, columns=[header])
    cells = (cell for batch in batches for cell in batch[header].to_pylist())
    with progress_bar(f"Unpacking {file.name}", parquet.metadata.num_rows, "photo") as bar:
        for n, cell in enumerate(cells):
            content = cell.get("bytes") if isinstance(cell, dict) else cell
            if isinstance(content, bytes):  # Any other row is reported as a missing photo.
                (folder / f"row-{n}").write_bytes(content)
            bar.update()
