"""`carjax audit`: a look at the data before any training."""

import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from ml_collections import ConfigDict
from PIL import Image

from carjax.config.checks import checked
from carjax.data.audit import audit_report
from carjax.data.crops import Crops
from carjax.data.images import Cropper
from carjax.data.loading import load_dataset
from carjax.data.splits import class_columns
from carjax.data.table import TRAIN, VAL, Dataset
from carjax.errors import CarjaxError
from carjax.progress import show_progress
from carjax.report.grid import ImageGrid, Tile
from carjax.report.page import write_page
from carjax.report.pictures import jpeg
from carjax.report.tables import write_csv
from carjax.storage import write_bytes

SHOWN, THUMBNAIL_SIZE = 240, 192


def audit(
    config: ConfigDict | str,
    labels: bool = False,
    workdir: str | os.PathLike[str] | None = None,
    read_photos: bool = True,
) -> dict[str, Any]:
    """Returns a data set's counts and problems. `labels` also ranks likely label errors."""
    config = checked(config)
    show_progress()
    dataset = load_dataset(config.data, read_photos or labels, strict=False)
    report = audit_report(dataset.listed or dataset, dataset if dataset.listed else None)
    if labels:
        report["suspects"] = _write_suspects(dataset, config, workdir)
    return report


def _write_suspects(
    dataset: Dataset, config: ConfigDict, workdir: str | os.PathLike[str] | None
) -> dict[str, str]:
    # Imported here, so that a plain audit does not wait for the network's libraries.
    from carjax.jobs.label_errors import rank_suspects
    from carjax.jobs.run_folder import default_workdir
    from carjax.jobs.setup import earlier_model, starting_backbone
    from carjax.models.features import cached_features

    folder = Path(workdir or default_workdir(config, "audit")).expanduser().absolute()
    # A person may have marked an earlier table, so each audit takes a name that is still free.
    files = (folder / f"suspects{f'-{n}' if n > 1 else ''}.csv" for n in itertools.count(1))
    file = next(f for f in files if not f.exists() and not f.with_suffix(".html").exists())
    table = dataset.rows(TRAIN, VAL)
    table = table.filter(pl.any_horizontal(pl.col(class_columns(table)).is_not_null()))
    if table.is_empty():
        raise CarjaxError("There are no labelled training photos whose labels could be checked.")
    backbone, weights = starting_backbone(config, earlier_model(config))
    features = cached_features(backbone, weights, config.data.margin, table, config)
    ranked = rank_suspects(table, features.features, config.seed)
    crops = Crops(table, Cropper(THUMBNAIL_SIZE, config.data.margin, "bicubic"))
    thumbnails = crops.load(ranked["row"].head(SHOWN).to_numpy())
    ranked = ranked.drop("row").with_columns(pl.col("image").str.strip_prefix(f"{dataset.root}/"))
    if not folder.exists():  # So that it is never read as data.
        write_bytes(folder / ".carjax", b"")
    write_csv(file, ranked.with_columns(exclude=None))
    tiles = list(map(_tile, thumbnails, ranked.iter_rows(named=True)))
    grid = ImageGrid(
        "The most doubtful", f"{len(tiles)} of {len(ranked):,} training photos.", tiles
    )
    write_page(file.with_suffix(".html"), "suspects.html", grid=grid, table=file.name)
    return {"table": str(file), "contact_sheet": str(file.with_suffix(".html"))}


def _tile(pixels: np.ndarray, suspect: dict[str, Any]) -> Tile:
    label, suggested = suspect["label"], suspect["suggested"]
    reason = suspect["reason"] + f"; nearest to {suggested}" * (suggested != label)
    heading = f"{suspect['rank']}. {label}"
    return Tile([jpeg(Image.fromarray(pixels))], heading, [reason, suspect["image"]])
