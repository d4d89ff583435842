import shutil

import polars as pl
import pytest
from conftest import small
from stanford_files import NAMES, write_devkit

import carjax
from carjax import CarjaxError
from carjax.data.sources import read_source
from carjax.data.taxonomy import Taxonomy, class_name

LAYOUTS = {
    "devkit": (
        ["devkit", "cars_test_annos_withlabels.mat"],
        ["cars_train/cars_train", "cars_test/cars_test"],
    ),
    "merged": (["cars_annos.mat"], ["car_ims"]),
    "folders": (
        ["kaggle_by_classes_folder"],
        ["car_data/car_data/train", "car_data/car_data/test"],
    ),
}


def read(root):
    return read_source(small("stanford_cars", {"data.root": root}).data)


def lay_out(root, real, annotations, folders):
    for name in annotations:
        (root / name).symlink_to(real / "annotations/stanford_cars" / name)
    for name in folders:
        (root / name).mkdir(parents=True)
    return root


def test_all_real_layouts_hold_the_same_rows_in_the_official_order(real, tmp_path):
    official = (
        (real / "annotations/stanford_cars/kaggle_by_classes_folder/names.csv")
        .read_text()
        .splitlines()
    )
    contents = []
    for name, layout in LAYOUTS.items():
        (tmp_path / name).mkdir()
        dataset = read(lay_out(tmp_path / name, real, *layout))
        taxonomy = Taxonomy.from_table(dataset.table)
        assert dataset.split_name == "official"
        assert list(map(class_name, taxonomy.leaves)) == official
        assert [len(classes) for classes in taxonomy.classes.values()] == [49, 189, 196]
        contents.append(
            sorted(
                dataset.table.drop(
                    "id", "image", "viewpoint", "part", "color", "digest", "group"
                ).rows()
            )
        )
    assert contents[0] == contents[1] == contents[2]


@pytest.mark.parametrize(("annotations", "photos"), [("merged", "devkit"), ("devkit", "merged")])
def test_one_releases_labels_with_the_others_photos_are_refused(
    real, tmp_path, annotations, photos
):
    with pytest.raises(CarjaxError, match="mixes two releases"):
        read(lay_out(tmp_path, real, LAYOUTS[annotations][0], LAYOUTS[photos][1]))


def test_class_folders_must_agree_with_their_table(photos, tmp_path):
    (tmp_path / "names.csv").write_text("name\r\n" + "\r\n".join(NAMES))
    for split in ("train", "test"):
        (tmp_path / f"anno_{split}.csv").write_text(
            "file;x1;y1;x2;y2;class\n00001.jpg;1;2;30;40;2\n"
        )
        (folder := tmp_path / split / NAMES[1].replace("/", "-")).mkdir(parents=True)
        shutil.copy(photos[0], folder / "00001.jpg")
    row = read(tmp_path).table.row(0, named=True)
    assert (row["make"], row["model"], row["x1"], row["y2"]) == (
        "Ram",
        "C/V Cargo Van Minivan",
        0,
        40,
    )
    folder.rename(folder.with_name(NAMES[0]))
    with pytest.raises(CarjaxError, match="different releases"):
        read(tmp_path)


def test_without_test_labels_a_run_writes_a_submission_and_no_accuracy(photos, tmp_path):
    write_devkit(tmp_path / "cars", photos, test_labels=False)
    (tmp_path / "cars/cars_test/00002.jpg").unlink()
    config = small("stanford_cars", {"data.root": tmp_path / "cars", "train.epochs": 10})
    run = carjax.train(config, tmp_path / "run")
    assert not [name for name in run.metrics if name.startswith("test/")]
    lines = (run.workdir / "submission.txt").read_text().split()
    answers = pl.read_csv(run.workdir / "predictions.csv")["predicted_make"]
    assert [NAMES[int(line) - 1][:3] for line in lines[:2] + lines[3:]] == [
        make[:3] for make in answers
    ]
