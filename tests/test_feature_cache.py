import os
import shutil
from dataclasses import replace

import jax
import numpy as np
import polars as pl
import pytest
from conftest import small

from carjax import feature_store
from carjax.data.loading import load_dataset
from carjax.data.pipeline import Photos
from carjax.devices import Devices
from carjax.evaluators.loop import Passes
from carjax.feature_store import FeatureStore, keys_of
from carjax.models.families import resnet
from carjax.models.pretrained import load_backbone
from carjax.training.feature_cache import cached_features


@pytest.fixture
def embed(photos, tmp_path, monkeypatch):
    """Gives three photos' features, and how many photos were decoded for them."""
    monkeypatch.setenv("CARJAX_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cars/a").mkdir(parents=True)
    for n in range(3):
        (tmp_path / f"cars/a/{n}.jpg").write_bytes(photos[n].read_bytes().ljust(50_000))
    decoded, crop = set(), Photos._crop
    monkeypatch.setattr(Photos, "_crop", lambda self, row: decoded.add(row) or crop(self, row))
    tiny, weights = load_backbone("tiny")

    def embed(weights=weights, margin=0.1, x1=40.0, root="cars", **backbone):
        decoded.clear()
        table = load_dataset(small("custom", {"data.root": tmp_path / root}).data).table
        table = table.with_columns(x1=pl.lit(x1), y1=40.0, x2=200.0, y2=200.0)
        passes = Passes(Devices.dividing(), 2)
        features = cached_features(replace(tiny, **backbone), weights, margin, table, passes)
        return features[np.arange(3)], len(decoded)

    embed.weights = weights
    return embed


def test_a_second_pass_and_a_moved_folder_compute_nothing(embed, tmp_path):
    first, computed = embed()
    shutil.copytree(tmp_path / "cars", tmp_path / "moved")
    again, recomputed = embed(root="moved")
    assert (computed, recomputed) == (3, 0)
    np.testing.assert_array_equal(first, again)


def test_a_photo_changed_at_the_same_size_and_date_is_computed_again(embed, photos, tmp_path):
    before, _ = embed()
    status = (path := tmp_path / "cars/a/1.jpg").stat()
    path.write_bytes(photos[400].read_bytes().ljust(50_000))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after, computed = embed()
    assert computed == 1
    assert (before != after).any(1).tolist() == [False, True, False]


def test_no_other_change_hits_a_stale_entry(embed, monkeypatch):
    before, _ = embed()
    other_weights = jax.tree.map(lambda array: array * 1.01, embed.weights)
    changes = {
        "margin": 0.2,
        "x1": 50.0,
        "image_size": 40,
        "interpolation": "bicubic",
        "precision": "bfloat16",
    }
    for name, value in (changes | {"ellipse": True, "weights": other_weights}).items():
        after, computed = embed(**{name: value})
        assert (name, computed, np.array_equal(before, after)) == (name, 3, False)
    monkeypatch.setattr(resnet, "mean_pool", lambda x: x.max((1, 2)))
    assert embed()[1] == 3


def test_a_damaged_chunk_is_computed_again(embed, tmp_path):
    before, _ = embed()
    (chunk,) = tmp_path.glob("cache/features/*/*.npy")
    chunk.write_bytes(chunk.read_bytes()[:-10])
    np.testing.assert_array_equal(embed()[0], before)


def test_features_past_the_cap_and_past_memory_are_still_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("CARJAX_CACHE", str(tmp_path))
    monkeypatch.setenv("CARJAX_CACHE_GB", "0.001")
    monkeypatch.setattr(feature_store, "IN_MEMORY_BYTES", 1000)
    expected = np.random.default_rng(0).random((4000, 200), np.float32)
    for _ in range(2):
        rows = FeatureStore("x").gather(
            keys_of(range(4000)), (200,), lambda at: np.array_split(expected[at], 50)
        )
        assert isinstance(rows, np.memmap)
        np.testing.assert_array_equal(rows, expected)
        assert 0.5e6 < sum(file.stat().st_size for file in tmp_path.rglob("*.npy")) < 1.01e6
