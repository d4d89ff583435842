import json
import shutil

import numpy as np
import polars as pl
import pytest
from conftest import small

from carjax import CarjaxError
from carjax.data.loading import load_dataset
from carjax.data.table import examples
from carjax.jobs.label_errors import rank_suspects

TABLE = """image,make,model,year,x1,y1,x2,y2,split
0.jpg,A,x,2012,,,,,train
copy.jpg,A,y,2012,,,,,test
1.jpg,A,x,,5,5,5,5,train
2.jpg,<b>B,z,2012,900,900,990,990,train
=3.jpg,<b>B,z,2012,,,,,train
absent.jpg,A,x,2012,,,,,train
broken.jpg,A,x,2012,,,,,test
"""


@pytest.fixture
def table(photos, tmp_path):
    for name, n in {"0": 0, "copy": 0, "1": 1, "2": 300, "=3": 301}.items():
        shutil.copy(photos[n], tmp_path / f"{name}.jpg")
    (tmp_path / "broken.jpg").write_text("x")
    (tmp_path / "cars.csv").write_text(TABLE)
    return tmp_path / "cars.csv"


def test_every_planted_problem_is_named(table, cli):
    command = ["audit", "--config", "custom", f"--config.data.root={table}"]
    report = json.loads(cli(*command, "--json")[1].replace(f"{table.parent}/", ""))
    assert (report["splits"], report["makes"], report["models"]) == ({"train": 5, "test": 2}, 2, 2)
    found = [(problem["kind"], problem["items"]) for problem in report["problems"]]
    assert found[1][1][0].startswith("broken.jpg: not an image")
    assert [found[0], *found[2:8]] == [
        ("missing", ["absent.jpg"]),
        ("duplicate_across_splits", [["0.jpg", "copy.jpg"]]),
        ("conflicting_labels", [["0.jpg", "copy.jpg"]]),
        ("empty_box", ["1.jpg", "2.jpg"]),
        ("unknown_year", ["1.jpg"]),
        ("absent_class", ["A y"]),
        ("absent_class", ["<b>B z"]),
    ]
    assert "absent.jpg" in cli(*command)[1]


def test_marked_suspects_are_excluded_and_a_marked_table_is_never_overwritten(table, cli, tmp_path):
    command = [
        "audit",
        "--config",
        "custom:backbone=tiny",
        f"--config.data.root={table}",
        "--labels",
    ]
    assert cli(*command, "--workdir", tmp_path / "audit")[0] == 0
    sheet = (tmp_path / "audit/suspects.html").read_text()
    assert (sheet.count("<img"), "<b>B" in sheet) == (4, False)
    suspects = pl.read_csv(marked := tmp_path / "audit/suspects.csv")
    mark = pl.when(pl.col("image") == "'=3.jpg").then(pl.lit("Yes"))
    suspects.with_columns(exclude=mark).write_csv(marked, separator=";")
    cli(*command, "--workdir", tmp_path / "audit")
    settings = small("custom", {"data.root": table, "data.exclude": marked}).data
    assert [image.rpartition("/")[2] for image in load_dataset(settings).table["image"]] == [
        "0.jpg",
        "copy.jpg",
        "1.jpg",
        "2.jpg",
    ]
    marked.write_text("image\nother.jpg\n")
    with pytest.raises(CarjaxError, match="not in this data set"):
        load_dataset(settings)


def test_wrong_labels_and_strangers_rank_first():
    rng = np.random.default_rng(0)
    classes = np.arange(600) % 20
    features = rng.normal(size=(20, 128))[classes] + 0.7 * rng.normal(size=(600, 128))
    labels = np.where(np.arange(600) < 10, classes + 1, classes)
    features[10:15] = rng.normal(size=(5, 128))
    table = examples(pl.DataFrame({"model": labels, "digest": np.arange(600)}))
    ranked = rank_suspects(table, features.astype(np.float32), 0).head(15).sort("row")
    assert ranked["row"].to_list() == list(range(15))
    assert ranked["suggested"][:10].to_list() == list(map(str, classes[:10]))
    assert ranked["reason"][10:].str.contains("not a car").all()
