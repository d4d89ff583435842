import io

import numpy as np
import polars as pl
import pytest
from conftest import REPOSITORY
from PIL import Image, ImageDraw, ImageOps

from carjax.data import duplicates, validation
from carjax.data.audit import audit_report
from carjax.data.duplicates import cluster_copies, group_rows, make_thumbnail
from carjax.data.files import find_photos
from carjax.data.photo import Photo
from carjax.data.table import Dataset, examples
from carjax.data.validation import validate_images


def scene(seed, size=(240, 180)):
    noise = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)


def clusters_of(photos):
    return cluster_copies([make_thumbnail(Photo.open(photo)) for photo in photos])


def with_car(background, x, color="red"):
    frame = background.copy()
    ImageDraw.Draw(frame).rectangle((x, 90, x + 30, 110), color)
    frame.save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


@pytest.fixture
def dataset(tmp_path):
    """Photo n has the copies n.jpg, n.webp and n.png, and photo 4 has none."""
    for n in range(4):
        scene(n).save(tmp_path / f"{n}.jpg", quality=40)
        scene(n).resize((101, 77)).save(tmp_path / f"{n}.webp")
        ImageOps.mirror(scene(n)).save(tmp_path / f"{n}.png")
    scene(4).save(tmp_path / "4.jpg")
    table = pl.DataFrame({"image": find_photos(tmp_path)}).with_columns(split=pl.lit("train"))
    return Dataset("cars", tmp_path, examples(table))


def test_copies_share_a_group_and_audit_lists_them(dataset):
    split = pl.when(pl.col("id") == 0).then(pl.lit("test")).otherwise("split")
    checked = validate_images(dataset.with_table(dataset.table.with_columns(split=split)), 2)
    table = checked.table
    assert table["group"].rle().struct["len"].to_list() == [3, 3, 3, 3, 1]
    assert table["group"].n_unique() == 5
    assert table["group"][-1] == table["digest"][-1]
    problems = {p["kind"]: p["items"] for p in audit_report(checked, checked)["problems"]}
    sets = table["image"][:12].reshape((4, 3)).to_list()
    assert (problems["duplicate_across_splits"], problems["duplicate"]) == (sets[:1], sets[1:])


def test_a_users_columns_are_untouched_whatever_their_names(dataset):
    names = [*validation.METADATA, "cluster", "component", "row", "fault", "^.*$"]
    own = pl.DataFrame({name: range(13) for name in names if name not in dataset.table.columns})
    table = validate_images(dataset.with_table(dataset.table.hstack(own)), 1).table
    assert table[:, -own.width :].equals(own)
    assert table["group"].n_unique() == 5


def test_identities_and_copies_join_rows_transitively():
    table = pl.DataFrame(
        {
            "digest": list("abcdefgh"),
            "plate": ["AB12 CDE", "ab12-cde", None, None, "", " ", None, "7"],
            "listing": [None, None, 7, 7, None, None, None, 8],
        }
    )
    groups = group_rows(table, pl.Series([0, 1, 1, 2, 3, 4, 5, 6]))
    assert groups.to_list() == ["a+", "a+", "a+", "a+", "e", "f", "g", "h"]


def test_the_cache_is_used_until_it_is_damaged_or_a_photo_changes(dataset, monkeypatch):
    monkeypatch.setenv("CARJAX_CACHE", str(cache := dataset.root / "cache"))
    expected = validate_images(dataset, 1).table
    with monkeypatch.context() as patch:
        patch.delattr(validation, "read_photo")
        patch.delattr(duplicates, "cluster_copies")
        assert validate_images(dataset, 1).table.equals(expected)
    for damage in (lambda content: b"", lambda content: content[:99] + bytes(40) + content[139:]):
        for file in (cache / "photos").glob("[!.]*"):
            file.write_bytes(damage(file.read_bytes()))
        assert validate_images(dataset, 1).table.equals(expected)
    scene(0).save(dataset.root / "4.jpg")
    assert validate_images(dataset, 1).table["group"].n_unique() == 4


def test_a_data_set_with_no_readable_photo_is_reported(tmp_path):
    table = examples(pl.DataFrame({"image": [str(tmp_path / "a.jpg")], "vin": ["1"]}))
    checked = validate_images(Dataset("cars", tmp_path, table), 1)
    assert (len(checked.table), list(checked.unreadable.values())) == (0, ["missing"])


def test_other_cars_before_one_background_are_not_copies():
    for background in (scene(0), Image.new("RGB", (240, 180), "white")):
        colors = ("red", "green", "gray")
        frames = [with_car(background, x, color) for x in range(0, 100, 10) for color in colors]
        assert len(set(clusters_of(frames))) == len(frames)


def test_a_slow_video_is_not_chained_into_one_group():
    frames = [with_car(scene(0), x) for x in range(200)]
    assert np.bincount(clusters_of(frames)).max() < len(frames) / 10


def test_the_drawn_sample_has_no_large_group(photos):
    assert np.bincount(clusters_of(photos)).max() <= 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["car_park", "colors", "highway"])
def test_distinct_real_photos_stay_apart(real, name):
    assert np.bincount(clusters_of(find_photos(real / name))).max() == 1


@pytest.mark.slow
def test_recall_wrong_joins_and_growth_on_stanford_cars(real, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY)
    from benchmarks.duplicates import accuracy, growth, thumbnails_of

    paths = list(find_photos(real / "stanford_cars/cars_test"))
    thumbnails = thumbnails_of(paths)
    recalls, wrong = accuracy(paths, thumbnails)
    assert np.mean(list(recalls.values())) >= 0.95
    assert wrong < 0.005
    # Ten times the photos would take a hundred times as long in a quadratic search.
    for kind, (few, many) in growth(thumbnails).items():
        assert many < 20 * max(few, 0.05), kind
