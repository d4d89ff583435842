"""Image sets in Parquet files, on the Hugging Face Hub or in a folder."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub as hub
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from carjax.data.sources.spelling import tidy_hierarchy
from carjax.data.sources.stanford import CLASS_NAME, stanford_dataset
from carjax.data.table import LEVELS, SPLIT_WORDS, TRAIN, Dataset, examples
from carjax.errors import CarjaxError
from carjax.progress import progress_bar
from carjax.storage import cache_folder, create_once, file_stamp, fingerprint

log = logging.getLogger(__name__)

HUB_PREFIX = "hf://"
LABEL_COLUMNS = ("label", *LEVELS, "color")
STANFORD_CLASSES = 196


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
    if root.is_file():
        return [root] if root.suffix == ".parquet" else []
    return sorted(file for depth in range(3) for file in root.glob("*/" * depth + "[!.]*.parquet"))


def read_parquet(root: Path) -> Dataset:
    files = parquet_files(root)
    splits = {file: _split_of(file) for file in files}
    if not any(splits.values()):
        splits = dict.fromkeys(files, TRAIN)
    if skipped := [file.name for file in files if not splits[file]]:
        log.info("Not reading %s: no training, validation or test split.", ", ".join(skipped))
    files = [file for file in files if splits[file]]
    try:
        frames = [_read_file(file).with_columns(split=pl.lit(splits[file])) for file in files]
        rows, names = pl.concat(frames, how="diagonal_relaxed"), _class_names(files[0])
    except (OSError, pa.ArrowInvalid) as error:
        raise CarjaxError(f"A Parquet file under {root} is damaged: {error}") from error
    return labelled_dataset("parquet", root, rows, names)


def labelled_dataset(name: str, root: Path, rows: pl.DataFrame, names: Sequence[str]) -> Dataset:
    """A set whose `label` column holds class names, or numbers from 0 with -1 for unknown."""
    if "label" not in rows.columns or "model" in rows.columns:
        return Dataset(name, root, tidy_hierarchy(examples(rows.drop("label", strict=False))))
    if rows["label"].dtype.is_integer():
        rank: pl.Expr = pl.when(pl.col("label") >= 0).then(pl.col("label").cast(pl.Int64) + 1)
        names = names or [str(n) for n in range(rows.select(rank.max()).item() or 0)]
    else:
        names = rows["label"].cast(pl.String).drop_nulls().unique().sort().to_list()
        ranks = {label: n for n, label in enumerate(names, 1)}
        rank = pl.col("label").cast(pl.String).replace_strict(ranks, default=None)
    rows = rows.with_columns(class_rank=rank).drop("label")
    if all(map(CLASS_NAME.fullmatch, names)) and not {*LEVELS} & {*rows.columns}:
        cars = stanford_dataset(root, rows, names)
        return cars if len(names) == STANFORD_CLASSES else Dataset(name, root, cars.table)
    if (rows["class_rank"] > len(names)).any():
        raise CarjaxError(f"{root} names {len(names)} classes, but has higher labels.")
    model = pl.col("class_rank").replace_strict(dict(enumerate(names, 1)), default=None)
    return Dataset(name, root, examples(rows.with_columns(model=model)))


def _split_of(file: Path) -> str | None:
    words = [*re.split(r"[-_.]", file.name.lower()), file.parent.name.lower()]
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)


def _class_names(file: Path) -> list[str]:
    """The names that the `datasets` library stores beside a ClassLabel column."""
    stored = json.loads((pq.read_schema(file).metadata or {}).get(b"huggingface", "{}"))
    return stored.get("info", {}).get("features", {}).get("label", {}).get("names", [])


def _read_file(file: Path) -> pl.DataFrame:
    """The labels, and the photos as files: Parquet cannot be read one row at a time."""
    parquet = pq.ParquetFile(file)
    columns = parquet.schema_arrow.names
    labels = [name for name in LABEL_COLUMNS if name in columns]
    if "image" not in columns:
        raise CarjaxError(f"{file} has no `image` column, only {', '.join(columns)}.")
    key = fingerprint(str(file.resolve()), file_stamp(file))
    folder, count = cache_folder("parquet") / f"{file.stem}-{key}", parquet.metadata.num_rows
    create_once(folder, lambda draft: _unpack(file, parquet, draft))
    images = pl.Series("image", [f"{folder}/row-{n}" for n in range(count)], pl.String)
    return pl.DataFrame(
        [images, *(pl.read_parquet(file, columns=labels, glob=False) if labels else ())]
    )


def _unpack(file: Path, parquet: pq.ParquetFile, folder: Path) -> None:
    folder.mkdir()
    batches = parquet.iter_batches(batch_size=64, columns=["image"])
    cells = (cell for batch in batches for cell in batch["image"].to_pylist())
    with progress_bar(f"Unpacking {file.name}", parquet.metadata.num_rows, "photo") as bar:
        for n, cell in enumerate(cells):
            content = cell.get("bytes") if isinstance(cell, dict) else cell
            if isinstance(content, bytes):  # Any other row is reported as a missing photo.
                (folder / f"row-{n}").write_bytes(content)
            bar.update()
