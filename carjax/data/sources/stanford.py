"""Stanford Cars-196 (Krause, Stark, Deng and Fei-Fei 2013), in each layout that circulates."""

from pathlib import Path

import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.data.files import find_photos
from carjax.data.sources.headers import header_key
from carjax.data.sources.layout import NotThere, cell_text, find, read_mat, read_text
from carjax.data.sources.names import split_name
from carjax.data.sources.spreadsheet import columns_of, read_rows
from carjax.data.table import BOX, LEVELS, TEST, TRAIN, Dataset, examples
from carjax.errors import CarjaxError

NAME = "stanford_cars"
OFFICIAL_SIZES = {TRAIN: 8_144, TEST: 8_041}
CLASS_COUNT = 196
MIXED_RELEASES = (
    "{root} mixes two releases of Stanford Cars, which number their photos differently, so the"
    " labels would be wrong. cars_annos.mat goes with car_ims/; the devkit's cars_train_annos.mat"
    " goes with cars_train/ and cars_test/. Get the half that is missing."
)


def read_stanford(root: Path, settings: ConfigDict) -> Dataset:
    """Reads whichever layout lies under `root`. `class_rank` is the official class, from 1."""
    devkit, devkit_photos = find(root, "cars_train_annos.mat"), _photo_folder(root, "cars_train")
    merged, merged_photos = find(root, "cars_annos.mat"), _photo_folder(root, "car_ims")
    if devkit and devkit_photos:
        rows, names = _read_devkit(root, devkit, devkit_photos)
    elif merged and merged_photos:
        rows, names = _read_merged(merged, merged_photos)
    elif annotations := find(root, "anno_train.csv"):
        rows, names = _read_class_folders(root, annotations)
    elif (devkit or merged) and (devkit_photos or merged_photos):
        raise CarjaxError(MIXED_RELEASES.format(root=root))
    else:
        raise NotThere(
            f"There is no Stanford Cars under {root}. Expected cars_train/ with the devkit,"
            " car_ims/ with cars_annos.mat, or class folders with anno_train.csv and names.csv."
        )
    if strays := set(rows["class_rank"].drop_nulls()) - set(range(1, len(names) + 1)):
        raise CarjaxError(f"{root} names {len(names)} classes, but has a class {min(strays)}.")
    classes = pl.DataFrame(
        [(rank, *split_name(name)) for rank, name in enumerate(names, 1)],
        {"class_rank": pl.Int64, **dict.fromkeys(LEVELS, pl.String)},
        orient="row",
    )
    rows = rows.with_columns(pl.col("x1", "y1") - 1)  # The annotations count pixels from 1.
    table = examples(rows.join(classes, "class_rank", "left", maintain_order="left"))
    return Dataset(NAME, root, table, split_name=name_split(table))


def name_split(table: pl.DataFrame) -> str:
    """Returns "official" if a table has as many training and test photos as the authors' split."""
    sizes = dict(table["split"].value_counts().iter_rows())
    return "official" if sizes == OFFICIAL_SIZES else "unofficial"


def _photo_folder(root: Path, name: str) -> Path | None:
    """Returns the folder of photos called `name`, if there is one."""
    folder = find(root, f"{name}/")
    # Kaggle nests each folder inside another of the same name.
    return folder / name if folder and (folder / name).is_dir() else folder


def _read_devkit(root: Path, train_file: Path, photos: Path) -> tuple[pl.DataFrame, list[str]]:
    """Returns the rows and class names of the devkit, whose test set may have no labels."""
    train = _read_annotations(train_file, photos, "fname").with_columns(split=pl.lit(TRAIN))
    names = _read_names(train_file.with_name("cars_meta.mat"))
    test_file = find(root, "cars_test_annos_withlabels*.mat") or find(root, "cars_test_annos.mat")
    if test_file is None:
        return train, names
    test_photos = _photo_folder(root, "cars_test") or photos.with_name("cars_test")
    test = _read_annotations(test_file, test_photos, "fname").with_columns(split=pl.lit(TEST))
    return pl.concat([train, test], how="diagonal"), names


def _read_merged(file: Path, photos: Path) -> tuple[pl.DataFrame, list[str]]:
    """Returns the rows and class names of the release with one folder for all photos."""
    rows = _read_annotations(file, photos, "relative_im_path")
    split = pl.col("test").replace_strict({0: TRAIN, 1: TEST})
    return rows.with_columns(split=split).drop("test"), _read_names(file)


def _read_annotations(file: Path, photos: Path, name_field: str) -> pl.DataFrame:
    """Reads each photo's path, box, and any class and test flag from a MATLAB file."""
    records = read_mat(file, "annotations").ravel()
    if name_field not in records.dtype.names:
        raise CarjaxError(MIXED_RELEASES.format(root=file.parent))
    columns = {f"bbox_{edge}": edge for edge in BOX} | {"class": "class_rank", "test": "test"}
    return pl.DataFrame(
        {"image": [f"{photos}/{cell.item().rpartition('/')[2]}" for cell in records[name_field]]}
        | {
            # Each cell has its own narrow integer type, in which sums would wrap.
            column: np.array([cell.item() for cell in records[field]], np.int64)
            for field, column in columns.items()
            if field in records.dtype.names
        }
    )


def _read_names(file: Path) -> list[str]:
    return [cell_text(cell) or "" for cell in read_mat(file, "class_names").ravel()]


def _read_class_folders(root: Path, train_file: Path) -> tuple[pl.DataFrame, list[str]]:
    """Returns the rows and class names of Kaggle's layout.

    The numbers in its tables give the classes, and the folders must agree with them.
    """
    lines = read_text(train_file.with_name("names.csv")).splitlines()
    names = [name for line in lines if all(split_name(name := line.strip(' \t",;')))]
    frames = []
    for split in (TRAIN, TEST):
        file = train_file.with_name(f"anno_{split}.csv")
        folder = find(root, f"{split}/") or find(root, f"{split.title()}/")
        if folder is None:
            raise CarjaxError(f"{root} has {file.name}, but no {split}/ folder of photos.")
        rows = _read_kaggle_rows(file)
        found = {Path(photo).name: photo for photo in find_photos(folder)}
        for name, rank in rows.select("image", "class_rank").iter_rows():
            label = names[rank - 1] if 0 < rank <= len(names) else f"class {rank}"
            photo = Path(found.setdefault(name, f"{folder}/{label.replace('/', '-')}/{name}"))
            if photo.parent != folder and header_key(photo.parent.name) != header_key(label):
                raise CarjaxError(
                    f"{file} says that {photo} is a {label}. The table and the photos are from"
                    " different releases, or the photo was moved."
                )
        frames.append(rows.with_columns(pl.col("image").replace_strict(found), split=pl.lit(split)))
    return pl.concat(frames), names


def _read_kaggle_rows(file: Path) -> pl.DataFrame:
    """Reads a table with no header, whose rows are a photo, a box and a class."""

    def is_photo(cell: str) -> bool:
        return cell.lower().endswith(".jpg")

    table = read_rows(file, is_photo, "a row that starts with a .jpg file")[0]
    photos, *columns = columns_of(table).values()
    if len(columns) < len(BOX) + 1:
        raise CarjaxError(f"{file} should have a photo, a box and a class in each row.")
    rows = [photos.text.alias("image")]
    for name, column in zip((*BOX, "class_rank"), columns, strict=False):
        numbers = column.numbers()
        column.refuse((numbers % 1 != 0).fill_null(True), "is not a whole number")
        rows.append(numbers.cast(pl.Int64).alias(name))
    return pl.DataFrame(rows).drop_nulls("image")
