import json
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow_datasets as tfds
from conftest import small
from stanford_files import NAMES, write_devkit

from carjax import CarjaxError
from carjax.data.crops import Crops
from carjax.data.files import read_photo
from carjax.data.images import Cropper
from carjax.data.loading import load_dataset
from carjax.data.records import all_records
from carjax.data.sources import parquet
from carjax.storage import cache_folder


def load(root, name="stanford_cars"):
    return load_dataset(small(name, {"data.root": root}).data)


def write_parquet(path, photos, labels, names):
    images = [{"bytes": photo.read_bytes(), "path": "../../escape.jpg"} for photo in photos]
    described = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    table = pa.table(
        {"image": images, "label": labels}, metadata={"huggingface": json.dumps(described)}
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=2)


def test_the_stanford_config_reads_the_hubs_layout(photos, tmp_path, monkeypatch):
    write_parquet(tmp_path / "data/train-00000-of-00001.parquet", photos[:3], [2, 0, 1], NAMES)
    write_parquet(tmp_path / "data/test-00000-of-00001.parquet", photos[3:5], [1, -1], NAMES)
    write_parquet(tmp_path / "data/motion_blur-00000-of-00001.parquet", photos[:1], [0], NAMES)
    asked = []
    monkeypatch.setattr(
        parquet.hub, "snapshot_download", lambda name, **_: asked.append(name) or tmp_path
    )
    table = load_dataset(small("stanford_cars").data).table
    assert asked == ["tanganke/stanford_cars"]
    assert table.select("split", "make", "class_rank").rows() == [
        ("test", "Ram", 2),
        ("test", None, None),
        ("train", "Acura", 3),
        ("train", "Land Rover", 1),
        ("train", "Ram", 2),
    ]
    assert read_photo(table["image"][4]) == photos[2].read_bytes()


def test_any_parquet_image_set_is_a_source(photos, tmp_path):
    write_parquet(tmp_path / "cars.parquet", photos[:3], ["van", "coupe", "van"], [])
    assert load(tmp_path / "cars.parquet", "custom").table["model"].to_list() == [
        "van",
        "coupe",
        "van",
    ]
    (tmp_path / "cars.parquet").write_bytes(b"not parquet")
    with pytest.raises(CarjaxError, match="damaged"):
        load(tmp_path, "custom")


@pytest.mark.parametrize("name", ["compcars", "stanford_cars"])
def test_a_prepared_set_equals_its_folder(name, sample, photos, tmp_path, cli):
    root = sample
    if name == "stanford_cars":
        write_devkit(root := tmp_path / "devkit", photos)
    status, _, errors = cli(
        "prepare", "--config", name, f"--config.data.root={root}", "--output", tmp_path / "tfds"
    )
    assert status == 0, errors
    folder, prepared = load(root, name), load(tmp_path / "tfds", name)
    assert prepared.summary() == folder.summary()
    crops = [
        Crops(d.table, Cropper(16, 0.1, "bilinear")).load(np.arange(9)) for d in (folder, prepared)
    ]
    np.testing.assert_array_equal(*crops)
    source = tfds.builder_from_directory(prepared.root).as_data_source(split="train")
    assert source[0]["image"].shape == (240, 320, 3)
    assert "tensorflow" not in sys.modules


def test_another_builders_set_is_read_from_either_kind_of_shard(photos, tmp_path):
    class Foreign(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            label, box = tfds.features.ClassLabel(names=["van", "bus"]), tfds.features.BBoxFeature()
            features = {"image": tfds.features.Image(), "label": label, "bbox": box}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for n in range(4):
                box = tfds.features.BBox(0.25, 0.5, 0.75, 1.0)
                yield n, {"image": photos[n].read_bytes(), "label": n % 2, "bbox": box}

    builder = Foreign(data_dir=tmp_path / "a", file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    dataset = load(tmp_path / "a", "custom")
    assert dataset.table.select("x1", "y1", "x2", "y2").unique().rows() == [(160, 60, 320, 180)]
    labelled = {
        read_photo(image): model for image, model in dataset.table.select("image", "model").rows()
    }
    assert [labelled[photo.read_bytes()] for photo in photos[:4]] == ["van", "bus"] * 2

    from tensorboardX.record_writer import RecordWriter

    copy = shutil.copytree(dataset.root, tmp_path / "b")
    (shard,) = copy.glob("*.array_record-*")
    writer = RecordWriter(str(shard).replace(".array_record", ".tfrecord"))
    for _, record in all_records(shard):
        writer.write(record)
    writer.close()
    info = copy / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    assert load(copy, "custom").content_hash() == dataset.content_hash()

    for cached in cache_folder("shards").glob("*.parquet"):
        cached.write_bytes(b"")
    assert load(copy, "custom").content_hash() == dataset.content_hash()

    (packed,) = copy.glob("*.tfrecord-*")
    packed.write_bytes(packed.read_bytes()[:-9])
    shard.write_bytes(shard.read_bytes()[:99])
    for kind in ("tfrecord", "array_record"):
        info.write_text(info.read_text().replace("tfrecord", kind))
        with pytest.raises(CarjaxError, match="damaged"):
            load(copy, "custom")
