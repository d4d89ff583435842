import csv
import shutil

import polars as pl
import pytest
from conftest import small

from carjax import CarjaxError, audit
from carjax.data.loading import load_dataset
from carjax.data.sources import read_source


def read(root, name="compcars", **changes):
    changes = {f"data.{field}": value for field, value in {"root": root, **changes}.items()}
    return read_source(small(name, changes).data)


@pytest.fixture(scope="module")
def full(real):
    return read(real / "compcars_full")


@pytest.fixture
def copy(sample, tmp_path):
    return shutil.copytree(
        sample / "data", tmp_path / "data", ignore=shutil.ignore_patterns("part")
    )


def test_the_real_lists_give_the_published_counts(full):
    assert full.split_name == "official 70/30"
    assert list(full.split_sizes().values()) == [36_456, 15_627, 11_129, 20_570]
    counts = [
        (rows["make"].n_unique(), rows.select("make", "model").n_unique())
        for rows in map(full.rows, ("train", "verification_train", "verification_test"))
    ]
    assert counts == [(75, 431), (54, 111), (156, 1145)]
    assert full.pairs.group_by("difficulty", "same").len()["len"].to_list() == [10_000] * 6


def test_real_boxes_viewpoints_and_years_equal_the_label_dump(full, real):
    with (real / "compcars_full/all_labels.csv").open() as file:
        dump = {row["path"]: row for row in csv.DictReader(file)}
    views = {
        "1": "front",
        "2": "rear",
        "3": "side",
        "4": "front-side",
        "5": "rear-side",
        "-1": None,
    }
    for row in full.table.gather_every(7).iter_rows(named=True):
        expected = dump[path := row["image"].rpartition("/image/")[2]]
        assert [row["x1"] + 1, row["y1"] + 1, row["x2"], row["y2"]] == [
            int(expected[e]) for e in ("x1", "y1", "x2", "y2")
        ]
        assert row["viewpoint"] == views[expected["viewpoint"]]
        assert row["year"] == {"unknown": None, "5008": None}.get(year := path.split("/")[2], year)


def test_real_pairs_agree_with_their_models_and_unknown_attributes_are_masked(full):
    models = full.table["class_rank"]
    assert (
        (models[full.pairs["first"]] == models[full.pairs["second"]]) == full.pairs["same"]
    ).all()
    part_one = full.rows("train").unique("class_rank")
    assert part_one.select("max_speed", "displacement", "doors", "seats", "type").null_count().row(
        0
    ) == (9, 8, 8, 8, 8)
    assert set(part_one["seats"].drop_nulls()) == {"2", "4", "5", ">5"}


def test_the_real_surveillance_set_maps_onto_web_models(full, real):
    cameras = read(real / "compcars_full/data", "compcars_surveillance")
    assert (cameras.split_name, cameras.split_sizes()) == (
        "official",
        {"train": 31_148, "test": 13_333},
    )
    colors = dict(cameras.table["color"].value_counts().iter_rows())
    assert (colors["black"], colors["silver"], colors[None]) == (14_911, 12_569, 40)
    models = set(cameras.table.select("make", "model").rows())
    shared = [
        len(models & set(full.rows(s).select("make", "model").rows()))
        for s in ("train", "verification_train", "verification_test")
    ]
    assert (len(models), shared) == (281, [181, 17, 81])


def test_the_audit_finds_the_real_empty_boxes(real):
    report = audit(small(changes={"data.root": real / "compcars_full"}), read_photos=False)
    empty = next(
        problem["items"] for problem in report["problems"] if problem["kind"] == "empty_box"
    )
    for known in ("0ce0e13164259e", "4a8aea315e31d3", "bd475158bff797"):
        assert any(known in photo for photo in empty)


@pytest.mark.parametrize("place", ["..", ".", "data", "data/image", "sv_data"])
def test_the_root_may_be_above_or_below(sample, place, tmp_path):
    (tmp_path / "download").symlink_to(sample)
    root = tmp_path if place == ".." else sample / place
    assert read(root).split_sizes()["train"] == 320


def test_the_sample_has_close_ups_and_cameras(sample):
    assert read(None, "compcars_parts").table["part"].n_unique() == 8
    cameras = read(None, "compcars_surveillance")
    assert cameras.synthetic
    assert cameras.table["color"].null_count() == 1


def test_a_wrong_root_is_never_the_sample(copy, tmp_path):
    (tmp_path / "empty").mkdir()
    for root, message in (
        (tmp_path / "absent", "does not exist"),
        (tmp_path / "empty", "no CompCars"),
        ("", "empty"),
    ):
        with pytest.raises(CarjaxError, match=message):
            read(root)


def test_packed_archives_get_the_command_that_unpacks_them(tmp_path):
    (tmp_path / "data.zip").touch()
    with pytest.raises(CarjaxError, match=r"zip -F data\.zip"):
        read(tmp_path)


def test_other_lists_are_read_as_windows_saves_them(copy, tmp_path):
    lines = (copy / "train_test_split/classification/train.txt").read_text().split()
    (tmp_path / "lists").mkdir()
    for split, part in (("train", lines[:70]), ("test", lines[70:100])):
        text = "\ufeff" + "\r\n".join(part).replace("/", "\\") + "\r\n\r\n"
        (tmp_path / f"lists/classification_{split}.txt").write_bytes(text.encode())
    sizes = read(copy, split_lists=tmp_path / "lists").split_sizes()
    assert (sizes["train"], sizes["test"]) == (70, 30)


def test_what_is_optional_may_be_absent(copy):
    (copy / "misc/attributes.txt").unlink()
    shutil.rmtree(copy / "train_test_split/verification")
    dataset = read(copy)
    assert dataset.split_sizes() == {"train": 320, "test": 80}
    assert "max_speed" not in dataset.table.columns


def test_bad_photos_are_named_and_leave_with_their_pairs(copy):
    listed = read(copy)
    missing, damaged = (
        listed.rows("train")["image"][0],
        listed.rows("verification_test")["image"][0],
    )
    (copy / missing).unlink()
    (copy / damaged).write_bytes((copy / damaged).read_bytes()[:2000])
    label = listed.rows("test")["image"][0].replace("/image/", "/label/").replace(".jpg", ".txt")
    (copy / label).write_bytes(b"1\r\n1\n131 1 134 -14\n")
    dataset = load_dataset(small(changes={"data.root": copy}).data)
    assert set(dataset.unreadable) == {missing, damaged}
    assert len(dataset.table) == len(listed.table) - 2
    assert len(dataset.pairs) < len(listed.pairs)
    assert (
        dataset.table.filter(pl.col("x1").is_null())["image"].to_list()
        == list(dataset.empty_boxes)
        != []
    )
    shutil.rmtree(copy / "image/1")
    with pytest.raises(CarjaxError, match="cannot be read"):
        load_dataset(small(changes={"data.root": copy}).data)


def test_a_copy_without_the_verification_lists_has_no_pairs(sample, tmp_path):
    for part in ("image", "label", "misc", "train_test_split/classification"):
        (tmp_path / part).parent.mkdir(exist_ok=True)
        (tmp_path / part).symlink_to(sample / "data" / part)
    dataset = load_dataset(small("compcars", {"data.root": tmp_path}).data)
    assert (list(dataset.split_sizes()), len(dataset.pairs)) == (["train", "test"], 0)
