import polars as pl
import pytest
from user_files import load, read, write_photos, write_table

from carjax import CarjaxError
from carjax.data.sources.car_names import parse_labels
from carjax.data.table import BOX, LEVELS


def folders(root, *names):
    """Three photos in each folder."""
    return write_photos(root, *(f"{name}/{n}.jpg" for name in names for n in range(3)))


def classes(root, **data):
    rows = read(root, **data).table.select("split", *LEVELS).unique().rows()
    return " ".join(sorted("/".join(cell or "" for cell in row).rstrip("/") for row in rows))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("A4 X5 A4/edited", "train//A4 train//X5"),
        ("A4 X5 A4/edited X5/edited", "train//A4 train//X5"),
        ("A4 X5 Ka A4/edited/old A4/raw", "train//A4 train//Ka train//X5"),
        ("A4 X5 A4/test", "train//A4 train//X5"),
        ("A4/images X5/images", "train//A4 train//X5"),
        ("Audi/A4 Audi/A6 Audi/A4/edited", "train/Audi/A4 train/Audi/A6"),
        ("Audi/A4 Audi/A6 BMW", "train/Audi/A4 train/Audi/A6 train/BMW"),
        ("Audi/A4/2012 Audi/A6 BMW/X5", "train/Audi/A4/2012 train/Audi/A6 train/BMW/X5"),
        ("A4/2012 A4/2013 X5/unknown", "train//A4/2012 train//A4/2013 train//X5"),
        ("2012/Audi/A4 2013/BMW/X5", "train/Audi/A4/2012 train/BMW/X5/2013"),
        ("photos/A4 photos/X5", "train//A4 train//X5"),
        ("v2/train/A4 v2/train/X5 v2/test/A4 docs", "test//A4 train train//A4 train//X5"),
        ("A4/train A4/val X5/train", "train//A4 train//X5 val//A4"),
        ("seg_train/A4 seg_train/X5 seg_test/A4", "test//A4 train//A4 train//X5"),
        ("bus car train", "train//bus train//car train//train"),
        ("train/bus train/train test/train", "test//train train//bus train//train"),
        ("kia_rio_2002 de_tomaso_p_1971", "train/de tomaso/p/1971 train/kia/rio/2002"),
        ("2019_Kia_Rio land-rover-lr2-2012", "train/Kia/Rio/2019 train/land rover/lr2/2012"),
        ("kia_rio_2002 peugeot_2008", "train//kia_rio_2002 train//peugeot_2008"),
    ],
)
def test_folder_layouts(tmp_path, names, expected):
    assert classes(folders(tmp_path, *names.split())) == expected


def test_levels_can_be_named_and_are_stated(tmp_path):
    root = folders(tmp_path, "set/train/red/Audi A4 2012/car 1", "set/test/blue/Kia Rio 2002/car-2")
    dataset = read(root, columns="1=color,level 2=class,3=vehicle_id")
    assert dataset.reading == {
        "test/": "split test",
        "train/": "split train",
        "set/": "ignored",
        "level 1": "color",
        "level 2": "make, model, year",
        "level 3": "vehicle_id",
    }
    assert dataset.table.select("color", "model", "vehicle_id").row(0) == ("blue", "Rio", "CAR2")
    assert classes(root, folders="color/model") == "test//Kia Rio 2002 train//Audi A4 2012"
    assert classes(root, columns="1=color,3=ignore") == "test/Kia/Rio/2002 train/Audi/A4/2012"
    with pytest.raises(CarjaxError, match="'level 4', which is not one of"):
        read(root, columns="4=make")


def test_folders_of_two_depths_are_refused_until_named(tmp_path):
    root = folders(tmp_path, "Audi/A4", "Audi/A6", "BMW", "Ford", "Kia")
    with pytest.raises(CarjaxError, match=r"data\.folders to class if .* make/model"):
        read(root)
    assert classes(root, folders="make") == "train/Audi train/BMW train/Ford train/Kia"


def test_one_folder_above_full_names_is_refused_until_named(tmp_path):
    root = folders(tmp_path, "vmmr/kia_rio_2002", "vmmr/audi_a4_2012")
    with pytest.raises(CarjaxError, match="may be a make"):
        read(root)
    assert classes(root, folders="ignore/class") == "train/audi/a4/2012 train/kia/rio/2002"


def test_carjaxs_own_output_is_no_data(tmp_path):
    root = folders(tmp_path, "A4", "X5", "runs/first/figures")
    (root / "runs/first/.carjax").touch()
    pl.DataFrame({"image": ["a.jpg"]}).write_parquet(root / "runs/first/train.parquet")
    (root / "answers.csv").write_text("image,model,model_probability\nA4/0.jpg,X5,0.6")
    (root / "suspects.csv").write_text("image,label,exclude\nA4/0.jpg,A4,")
    (root / "prices.csv").write_text("model,price\nA4,1")
    assert classes(root) == "train//A4 train//X5"
    with pytest.raises(CarjaxError, match="no Stanford Cars"):
        read(root, config="stanford_cars")


def test_a_folder_with_one_table_is_that_table(tmp_path):
    file = write_table(tmp_path, "model", "A4", "X5")
    assert read(tmp_path).table.equals(read(file).table)
    (tmp_path / "shots").mkdir()
    for photo in tmp_path.glob("*.jpg"):
        photo.rename(tmp_path / "shots" / photo.name)
    assert load(tmp_path).table["image"][1] == f"{tmp_path}/shots/1.jpg"
    (tmp_path / "older.csv").write_text(file.read_text())
    with pytest.raises(CarjaxError, match="more than one table"):
        read(tmp_path)


def test_a_table_beside_class_folders_needs_a_choice(tmp_path):
    root = folders(tmp_path, "monday", "tuesday")
    (root / "labels.csv").write_text("image,model\nmonday/0.jpg,A4")
    with pytest.raises(CarjaxError, match=r"also labels in .*labels\.csv"):
        read(root)
    assert classes(root, folders="class") == "train//monday train//tuesday"


@pytest.mark.parametrize(
    "tables",
    [
        {"train.csv": "0.jpg,A4", "test.csv": "0.jpg,X5", "submission.csv": "0.jpg,Ka"},
        {"train/metadata.csv": "0.jpg,A4", "test/metadata.csv": "0.jpg,X5"},
        {"labels.csv": "train/0.jpg,A4\ntest/0.jpg,X5"},
    ],
)
def test_splits_from_the_names_of_tables_or_of_the_photos_folders(tmp_path, tables):
    root = folders(tmp_path, "train", "test")
    for name, rows in tables.items():
        (root / name).write_text(f"file_name,label\n{rows}")
    assert set(read(root).table.select("image", "split", "model").rows()) == {
        (f"{root}/train/0.jpg", "train", "A4"),
        (f"{root}/test/0.jpg", "test", "X5"),
    }


@pytest.mark.parametrize(
    ("layout", "file", "names"),
    [
        ("{split}/{kind}", "data.yaml", "names: [van, 'no']"),
        ("{kind}/{split}", "cars.yml", "names:\n  0: van\n  1: no"),
        ("{split}/{kind}", "classes.txt", "van\nno\n"),
        ("{kind}/{split}x", "data.yaml", "names: [van, no]\nval: images/validx"),
    ],
)
def test_a_yolo_export_gives_a_row_a_box(tmp_path, layout, file, names):
    labels = {
        ("train", "a"): "0 0.45 0.5 0.6 0.5\n\n1 0.15 0.25 0.75 0.5 0.5 0.75\n",
        ("train", "empty"): "",
        ("valid", "b"): "1 0.45 0.5 0.6 0.5 0.9\r\n",
    }
    for (split, name), text in labels.items():
        write_photos(tmp_path / layout.format(split=split, kind="images"), f"{name}.jpg", "no.jpg")
        (folder := tmp_path / layout.format(split=split, kind="labels")).mkdir(0o777, True, True)
        (folder / f"{name}.txt").write_text(text)
    (tmp_path / file).write_text(names)
    table = load(tmp_path if file != "cars.yml" else tmp_path / file).table
    assert table.select("split", "model").rows() == [
        ("train", "van"),
        ("train", "no"),
        ("val", "no"),
    ]
    assert table.select(BOX).rows() == [pytest.approx((96, 120, 480, 360))] * 3
    (folder / "b.txt").write_text("2 0.5 0.5 0.1 0.1")
    with pytest.raises(CarjaxError, match=r"b\.txt, line 1: .* not one of the 2 classes"):
        read(tmp_path)


def test_yolo_labels_in_class_folders_need_a_choice(tmp_path):
    root = folders(tmp_path, "A4", "X5")
    (root / "A4/0.txt").write_text("0 0.5 0.5 0.2 0.2")
    (root / "A4/classes.txt").write_text("car")
    assert classes(root) == "train//A4 train//X5"
    (root / "A4/classes.txt").rename(root / "classes.txt")
    with pytest.raises(CarjaxError, match=r"also labels in .*classes\.txt"):
        read(root)
    assert classes(root / "classes.txt") == "train//car"


def test_real_layouts(real):
    highway = read(real / "highway").table
    lines = [line for f in real.glob("highway/*/labels/*") for line in f.read_text().splitlines()]
    assert len(highway) == len(lines)
    assert set(highway.select("split", "model").rows()) == {
        ("train", "Vehicle"),
        ("val", "Vehicle"),
    }
    assert read(real / "scenes").table.equals(read(real / "scenes/labels.csv").table)
    models = set(read(real / "car_park").table["model"])
    assert models == {folder.name for folder in (real / "car_park").iterdir()}


@pytest.mark.parametrize(
    "text",
    [
        "Make,Model Name\nDe Tomaso,Pantera\nTesla,Model 3\n",
        "De Tomaso Pantera\nTesla,Model,3\n",
        "Here they are:\n```csv\nmake,model\nDe Tomaso,Pantera\nTesla,Model 3\n```\nEnjoy!",
        "```\n- De Tomaso Pantera\n- Tesla Model 3\n```",
        "| Make | Model |\n| --- | :-- |\n| De Tomaso | Pantera |\n| Tesla | Model 3 |",
        "My list\n\nModels\nDe Tomaso Pantera\nTesla Model 3",
    ],
)
def test_a_list_of_labels(tmp_path, text):
    (tmp_path / "labels.txt").write_text(text)
    expected = [("De Tomaso", "Pantera", None), ("Tesla", "Model 3", None)]
    assert parse_labels(tmp_path / "labels.txt", ["Tesla"]) == expected


def test_a_make_column_is_not_split_again_and_an_unclear_header_is_refused(tmp_path):
    (file := tmp_path / "labels.csv").write_text("make,model\nMy Own Make,One\nAudi,A4")
    assert parse_labels(file, [])[0] == ("My Own Make", "One", None)
    file.write_text("tractor\nModel\nbus")
    with pytest.raises(CarjaxError, match="line 2: 'Model' may be a header"):
        parse_labels(file, [])
