"""The CompCars surveillance set: front views, with a color and the id of the web set's model."""

from pathlib import Path

import polars as pl
from ml_collections import ConfigDict

from carjax.data.sources import compcars
from carjax.data.sources.custom import read_custom
from carjax.data.sources.layout import cell_text, read_mat
from carjax.data.table import TEST, TRAIN, Dataset, examples
from carjax.errors import CarjaxError

NAMES_FILE = "sv_make_model_name.mat"
OFFICIAL_SPLITS = {(31_148, 13_333): "official"}
# Numbered from 0. The set's -1 means that the color could not be told.
COLORS = (
    *("black", "white", "red", "yellow", "blue"),
    *("green", "purple", "brown", "champagne", "silver"),
)


def read_surveillance(root: Path, settings: ConfigDict) -> Dataset:
    """Reads the surveillance set, with its own training and test lists."""
    names_file = compcars.locate(root, NAMES_FILE, "sv_data")
    root = names_file.parent
    lists = {
        split: compcars.read_list(root / f"{split}_surveillance.txt", r"\d+/[^/\s]+")
        for split in (TRAIN, TEST)
    }
    table = compcars.by_split(lists).with_columns(
        image=pl.lit(f"{root / 'image'}/") + pl.col("path"),
        sv_id=pl.col("path").str.split("/").list.first().cast(pl.Int64),
        viewpoint=pl.lit("front"),
    )
    models = _read_models(names_file)
    if unnamed := set(table["sv_id"]) - set(models["sv_id"]):
        raise CarjaxError(f"{names_file} has no name for model {min(unnamed)}.")
    table = table.join(models, "sv_id", maintain_order="left")
    if (colors_file := root / "color_list.mat").exists():
        table = table.join(_read_colors(colors_file), "path", "left", maintain_order="left")
    table = examples(table.drop("path").with_columns(class_rank="sv_id").drop("sv_id"))
    split_name = compcars.name_split(lists, OFFICIAL_SPLITS)
    return Dataset("compcars_surveillance", root, table, split_name=split_name)


def read_colors(root: Path, settings: ConfigDict) -> Dataset:
    """Reads color labels: the surveillance set's, or those of the user's folders or table."""
    if root.is_dir() and compcars.search(root, NAMES_FILE):
        return read_surveillance(root, settings)
    return read_custom(root, settings)


def _read_models(names_file: Path) -> pl.DataFrame:
    """Returns each model's names. They are the web set's if that is there, so classes match."""
    rows = [
        # Two names end in a stray quotation mark that the web set's lack.
        (sv_id, cell_text(make), (cell_text(model) or "").rstrip("\u2019"), int(web_id.item()))
        for sv_id, (make, model, web_id) in enumerate(read_mat(names_file, "sv_make_model_name"), 1)
    ]
    models = pl.DataFrame(rows, ["sv_id", "make", "model", "class_rank"], orient="row")
    web_names = compcars.search(names_file.parent, compcars.NAMES_FILE)
    if web_names is None:
        return models
    web_root = web_names.parents[1]
    folders = [
        (int(folder.parent.name), int(folder.name), str(folder))
        for folder in web_root.glob("image/*/*/")
        if (folder.parent.name + folder.name).isdigit()
    ]
    schema = {"make_id": pl.Int64, "class_rank": pl.Int64, "image": pl.String}
    web = compcars.with_names(pl.DataFrame(folders, schema, orient="row"), web_root)
    return models.update(web.drop("image"), on="class_rank")


def _read_colors(path: Path) -> pl.DataFrame:
    """Returns the color of each photo, by its path."""
    names = dict(enumerate(COLORS))
    rows = [
        (cell_text(photo), names.get(int(n.item()))) for photo, n in read_mat(path, "color_list")
    ]
    return pl.DataFrame(rows, {"path": pl.String, "color": pl.String}, orient="row").unique("path")
