"""TensorFlow Datasets builders, which pack a data set into a few ArrayRecord shards."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
import tensorflow_datasets as tfds
from ml_collections import ConfigDict

from carjax.data.files import read_photo
from carjax.data.loading import load_dataset
from carjax.data.table import LEVELS, Dataset
from carjax.data.taxonomy import Taxonomy, class_name
from carjax.errors import CarjaxError


class Cars(tfds.core.GeneratorBasedBuilder):
    """Builds any data set. An example is a photo's bytes, a label or -1, and its row as JSON."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, *, dataset: Dataset, data_dir: Path) -> None:
        self._dataset, self._table = dataset, dataset.table.drop("digest", "group")
        self._taxonomy = Taxonomy.from_table(dataset.table)
        self._deepest = next((v for v in LEVELS[::-1] if v in self._taxonomy.classes), None)
        super().__init__(data_dir=data_dir, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        classes = self._taxonomy.classes.get(self._deepest or "", [])
        features = {
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(names=map(class_name, classes)),
            "row": tfds.features.Text(),
        }
        metadata = {
            "name": self._dataset.name,
            "split_name": self._dataset.split_name,
            "synthetic": self._dataset.synthetic,
            "unreadable": dict(self._dataset.unreadable),
            "listed_test_ids": self._dataset.listed_test_ids,
            "pairs": self._dataset.pairs.rows(),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
            metadata=tfds.core.MetadataDict(carjax=metadata),
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Iterator[tuple[int, dict]]]:
        labels = self._taxonomy.encode(self._table).get(self._deepest or "", -1)
        splits = self._table.with_columns(_label=labels).partition_by("split", as_dict=True)
        return {split: self._generate_examples(rows) for (split,), rows in splits.items()}

    def _generate_examples(self, rows: pl.DataFrame) -> Iterator[tuple[int, dict]]:
        for row in rows.iter_rows(named=True):
            example = {"image": read_photo(row.pop("image")), "label": row.pop("_label")}
            yield row["id"], example | {"row": json.dumps(row)}


class Compcars(Cars):
    """The CompCars web set. Its verification pairs are in the metadata, by the examples' ids."""


class StanfordCars(Cars):
    """Stanford Cars-196, with labels in the official order."""


def prepare(settings: ConfigDict, folder: Path) -> Path:
    """Writes the shards under `folder`, and returns the folder to give as `data.root`."""
    validated = load_dataset(settings)
    listed = validated.listed or validated
    if len(listed.parts):
        raise CarjaxError("Shards do not hold part boxes. Train on the folder as it is.")
    readable = listed.table.filter(pl.col("id").is_in(validated.table["id"].implode()))
    dataset = replace(listed.with_table(readable), unreadable=validated.unreadable)
    kind = {"compcars": Compcars, "stanford_cars": StanfordCars}.get(dataset.name, Cars)
    builder = kind(dataset=dataset, data_dir=folder.absolute())
    if builder.is_prepared():
        raise CarjaxError(f"{builder.data_dir} is prepared already. Choose another --output.")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return Path(builder.data_dir)
