import os
import shutil
from dataclasses import replace

import jax
import numpy as np
import polars as pl
import pytest
from conftest import small

from carjax import feature_store, trace_cache
from carjax.data.crops import Crops
from carjax.data.loading import load_dataset
from carjax.feature_store import FeatureStore, keys_of
from carjax.models.families import resnet
from carjax.models.features import cached_features
from carjax.models.forward import Batched
from carjax.models.pretrained import load_backbone


@pytest.fixture
def embed(photos, tmp_path, monkeypatch):
    """Gives three photos' features, and how many photos were decoded for them."""
    monkeypatch.setenv("CARJAX_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cars/a").mkdir(parents=True)
    for n in range(3):
        (tmp_path / f"cars/a/{n}.jpg").write_bytes(photos[n].read_bytes().ljust(50_000))
    decoded, crop = set(), Crops._crop
    monkeypatch.setattr(Crops, "_crop", lambda self, row: decoded.add(row) or crop(self, row))
    tiny, weights = load_backbone("tiny")

    def embed(weights=weights, margin=0.1, x1=40.0, root="cars", **backbone):
        decoded.clear()
        table = load_dataset(small("custom", {"data.root": tmp_path / root}).data).table
        table = table.with_columns(x1=pl.lit(x1), y1=40.0, x2=200.0, y2=200.0)
        features = cached_features(replace(tiny, **backbone), weights, margin, table, small())
        return features.features, len(decoded)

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


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-10],
        lambda content: content[:600] + bytes(100) + content[700:],
    ],
)
def test_a_damaged_chunk_is_computed_again(embed, tmp_path, damage):
    before, _ = embed()
    (chunk,) = tmp_path.glob("cache/features/*/*")
    chunk.write_bytes(damage(chunk.read_bytes()))
    after, computed = embed()
    assert computed == 3
    np.testing.assert_array_equal(after, before)


def test_eviction_deletes_nothing_of_the_users(tmp_path, monkeypatch):
    monkeypatch.setenv("CARJAX_CACHE", str(tmp_path))
    monkeypatch.setenv("CARJAX_CACHE_GB", "0.00001")
    (folder := tmp_path / "features/x").mkdir(parents=True)
    mine = [folder / name for name in ("notes.txt", f"{'a' * 32}.npy", "b.npz", ".c.partial")]
    for file in mine:
        file.write_bytes(bytes(20_000))
        os.utime(file, (1e9, 1e9))
    for n in range(5):
        FeatureStore("x").gather(keys_of([n]), (1000,), lambda _: [np.ones((1, 1000))])
    assert all(file.exists() for file in mine)
    assert len(list(folder.iterdir())) == len(mine) + 2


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
        assert 0.5e6 < sum(file.stat().st_size for file in tmp_path.rglob("*.npz")) < 1.02e6


def test_a_traced_function_is_reused_until_the_code_changes_or_it_is_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("CARJAX_CACHE", str(tmp_path))
    monkeypatch.setattr(trace_cache, "enabled", True)
    traced = []

    def scale(params, rows):
        traced.append(rows.shape)
        return params["factor"] * rows

    def traces(network="network", width=3):
        traced.clear()
        rows = np.ones((2, width), np.float32)
        forward = Batched(scale, network=network).bind({"factor": np.float32(2)})
        np.testing.assert_array_equal(forward(rows), 2 * rows)
        return len(traced)

    assert [traces(), traces(), traces("another"), traces(width=4)] == [1, 0, 1, 1]
    for path in (tmp_path / "traced").iterdir():
        path.write_bytes(path.read_bytes()[:-20] + bytes(20))
    assert [traces(), traces()] == [1, 0]
    monkeypatch.setattr(trace_cache, "source_hash", lambda: "edited")
    assert [traces(), traces()] == [1, 0]
    assert len(list((tmp_path / "traced").iterdir())) == 3
