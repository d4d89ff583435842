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
from carjax.data.images import Cropper
from carjax.data.loading import checked_dataset, listed_dataset
from carjax.data.pipeline import Photos
from carjax.data.splits import class_columns
from carjax.data.table import TRAIN, VAL, Dataset
from carjax.errors import CarjaxError
from carjax.progress import show_progress
from carjax.report.page import write_page
from carjax.report.pictures import jpeg
from carjax.report.sheet import Card, Sheet
from carjax.report.tables import write_csv

ON_THE_SHEET, THUMBNAIL_SIZE = 240, 192


def audit(
    config: ConfigDict | str,
    labels: bool = False,
    workdir: str | os.PathLike[str] | None = None,
    read_photos: bool = True,
) -> dict[str, Any]:
    """Counts and problems. With `labels`, it also writes likely label errors to `workdir`."""
    config = checked(config)
    show_progress()
    dataset = listed_dataset(config.data)
    screened = checked_dataset(dataset, config.data) if read_photos or labels else None
    report = audit_report(dataset, screened)
    if labels and screened:
        report["suspects"] = _write_suspects(screened, config, workdir)
    return report


def _write_suspects(
    dataset: Dataset, config: ConfigDict, workdir: str | os.PathLike[str] | None
) -> dict[str, str]:
    # Imported here, so that a plain audit does not wait for the network's libraries.
    from carjax.devices import Devices
    from carjax.evaluators.loop import Passes
    from carjax.jobs.label_errors import rank_suspects
    from carjax.jobs.run_folder import default_workdir
    from carjax.jobs.train import earlier_model, starting_backbone
    from carjax.training.feature_cache import cached_features

    folder = Path(workdir or default_workdir(config, "audit")).expanduser().absolute()
    # A person may have marked an earlier table, so each audit takes a name that is still free.
    names = (f"suspects{f'-{n}' if n > 1 else ''}.csv" for n in itertools.count(1))
    file = next(folder / name for name in names if not (folder / name).exists())
    table = dataset.rows(TRAIN, VAL)
    table = table.filter(pl.any_horizontal(pl.col(class_columns(table)).is_not_null()))
    if table.is_empty():
        raise CarjaxError("There are no labelled training photos whose labels could be checked.")
    backbone, weights = starting_backbone(config, earlier_model(config))
    passes = Passes.for_config(config, Devices.dividing())
    features = cached_features(backbone, weights, config.data.margin, table, passes)
    ranked = rank_suspects(table, features[np.arange(len(table))], config.seed)
    crops = Photos(table, Cropper(THUMBNAIL_SIZE, config.data.margin, "bicubic"))
    thumbnails = crops[ranked["row"].head(ON_THE_SHEET).to_numpy()]
    ranked = ranked.drop("row").with_columns(pl.col("image").str.strip_prefix(f"{dataset.root}/"))
    write_csv(file, ranked.with_columns(exclude=None))
    cards = list(map(_card, thumbnails, ranked.iter_rows(named=True)))
    sheet = Sheet("The most doubtful", f"{len(cards)} of {len(ranked):,} training photos.", cards)
    write_page(file.with_suffix(".html"), "suspects.html", sheet=sheet, table=file.name)
    return {"table": str(file), "contact_sheet": str(file.with_suffix(".html"))}


def _card(pixels: np.ndarray, suspect: dict[str, Any]) -> Card:
    label, suggested = suspect["label"], suspect["suggested"]
    reason = suspect["reason"] + f"; nearest to {suggested}" * (suggested != label)
    heading = f"{suspect['rank']}. {label}"
    return Card([jpeg(Image.fromarray(pixels))], heading, [reason, suspect["image"]])
