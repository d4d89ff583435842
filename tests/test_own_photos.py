import shutil

import polars as pl
import pytest
from conftest import small

import carjax
from carjax import CarjaxError
from carjax.data.loading import load_dataset
from carjax.data.sources import read_source
from carjax.data.splits import with_splits
from carjax.data.taxonomy import Taxonomy, class_name

CLEAN = """image,make,model,year,x1,y1,x2,y2,displacement,split
cars/a.jpg,Audi,A4,2012,1,2,30,40,1.8,train
cars/b.jpg,Audi,C/V,,,,,,2.0,test
cars/é.jpg,Citroën,2CV,1970,5,6,70,80,0.6,train
cars/d.jpg,Audi,A4,2013,1,2,30,40,,train
"""
AS_PEOPLE_SAVE_IT = {
    "semicolons and decimal commas": CLEAN.replace(",", ";")
    .replace("1.8", "1,8")
    .replace("2.0", "2,0"),
    "tabs": CLEAN.replace(",", "\t"),
    "a mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac lines": CLEAN.replace("\n", "\r"),
    "header case and spaces": CLEAN.replace("image,make,model", " Image , MAKE,Model ").replace(
        "displacement", "Displacement (l)"
    ),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,,,,,,\n"),
    "a title": "My cars, by image\nsep=,\n\n" + CLEAN,
    "years as floats": CLEAN.replace("2012", "2012.0"),
    "Windows paths": CLEAN.replace("cars/", "cars\\"),
    "a Windows drive": CLEAN.replace("cars/", "C:\\Users\\me\\cars\\"),
    "spelling": CLEAN.replace("Audi,A4,2013", "audi ,a4,2013").replace("test", "Test"),
    "quotes after spaces": CLEAN.replace(",Audi,", ', "Audi",'),
    "words for unknown": CLEAN.replace("C/V,,", "C/V,N/A,"),
    "an index and an empty column": "".join(
        f"{n or ''},{line},\n" for n, line in enumerate(CLEAN.splitlines())
    ),
    "a repeated header": CLEAN + CLEAN.splitlines()[0],
    "an implied make": CLEAN.replace("Audi,A4,2013", ",A4,2013"),
}


def read(root, **changes):
    return read_source(small("custom", {"data.root": root} | changes).data).table


def read_text(folder, text, encoding="utf-8"):
    (folder / "cars").mkdir(exist_ok=True)
    (folder / "cars/a.jpg").touch()
    (folder / "table.csv").write_bytes(text.encode(encoding))
    return read(folder / "table.csv")


def test_a_clean_table(tmp_path):
    rows = read_text(tmp_path, CLEAN).select(
        "image", "make", "model", "year", "y2", "displacement", "split"
    )
    assert rows.row(0) == (f"{tmp_path}/cars/a.jpg", "Audi", "A4", "2012", 40, 1.8, "train")
    assert rows.row(1)[2:] == ("C/V", None, None, 2.0, "test")


@pytest.mark.parametrize("variant", AS_PEOPLE_SAVE_IT)
def test_a_table_as_people_save_it_reads_like_the_clean_one(tmp_path, variant):
    assert read_text(tmp_path, AS_PEOPLE_SAVE_IT[variant]).equals(read_text(tmp_path, CLEAN))


def test_unicode_text_is_read_and_a_code_page_is_named(tmp_path):
    assert read_text(tmp_path, CLEAN, "utf-16").equals(read_text(tmp_path, CLEAN))
    with pytest.raises(CarjaxError, match="CSV UTF-8"):
        read_text(tmp_path, CLEAN, "cp1252")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.8", '"1,800"', "line 2: '1,800'.*thousands"),
        ("1.8", "1,8", "line 2: 11 cells"),
        ("0.6", "small", "line 4: 'small'.*not a number"),
        ("test", "exam", "line 3: 'exam'.*train, val, test"),
        ("5,6,70", "5,,70", "line 4.*edge missing"),
        ("cars/b.jpg", "", "line 3.*names no photo"),
        ("cars/d.jpg", "Total", "line 5: 'Total'.*names no photo"),
        ("30,40,1.8", '1.300,40,"1,8"', "line 2: '1.300'.*thousands"),
        ("image", "thing", "`image` column"),
        ("year", "Make", "two columns called make"),
        ("Citroën", '"Citroën', "quotation mark"),
    ],
)
def test_an_unclear_table_is_refused_by_line_and_value(tmp_path, old, new, message):
    with pytest.raises(CarjaxError, match=message):
        read_text(tmp_path, CLEAN.replace(old, new))


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def test_numbered_folders_are_in_numeric_order(tmp_path):
    table = read(touch(tmp_path, "10/a.jpg", "2/a.JPEG", "1/a.png", "1/.DS_Store"))
    assert list(map(class_name, Taxonomy.from_table(table).leaves)) == ["1", "2", "10"]


def test_nested_folders_with_splits_and_missing_levels(tmp_path):
    table = read(
        touch(
            tmp_path, "Test/audi/A4/unknown/a.jpg", "train/Audi/A4/2012/a.jpg", "train/Audi/b.jpg"
        )
    )
    assert table.select("split", "make", "model", "year").rows() == [
        ("test", "Audi", "A4", None),
        ("train", "Audi", "A4", "2012"),
        ("train", "Audi", None, None),
    ]


def test_a_seeded_split_keeps_copies_on_one_side(photos, tmp_path):
    for n, photo in enumerate(photos[:60]):
        (folder := tmp_path / str(n % 3)).mkdir(exist_ok=True)
        for copy in "ab":
            shutil.copy(photo, folder / f"{n}{copy}.jpg")
    settings = small("custom", {"data.root": tmp_path}).data
    dataset = with_splits(load_dataset(settings), settings)
    assert dataset.split_sizes() == {"train": 84, "val": 12, "test": 24}
    assert dataset.table.group_by("digest").agg(pl.n_unique("split"))["split"].max() == 1
    assert dataset.table.equals(with_splits(load_dataset(settings), settings).table)


def test_twenty_photos_of_three_models_train_with_further_columns(photos, tmp_path):
    lines = [
        f"{photos[n % 3 * 200 + n]},=M{n % 3},{1.5 + n % 3},{'ABB'[n % 3]},note {n}"
        for n in range(20)
    ]
    (tmp_path / "cars.csv").write_text("\n".join(["image,model,price,fuel,notes", *lines]))
    run = carjax.train(small("custom", {"data.root": tmp_path / "cars.csv"}), tmp_path / "run")
    assert {"test/model/top1", "attributes/price/mae", "attributes/fuel/accuracy"} <= set(
        run.metrics
    )
    assert not [name for name in run.metrics if "notes" in name or "make" in name]
    assert pl.read_csv(run.workdir / "predictions.csv")["model"].str.starts_with("'=M").all()
    with pytest.raises(CarjaxError, match="no verifier: it needs 4 models"):
        carjax.load(run).verify(photos[0], photos[1], detect=False)
