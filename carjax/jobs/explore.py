"""For notebooks: a config's photos as a table, and any photos as a sheet."""

from collections.abc import Iterable
from itertools import chain, islice, repeat

import polars as pl
from ml_collections import ConfigDict
from PIL import ImageOps

from carjax.config.checks import checked
from carjax.data.loading import load_dataset, with_splits
from carjax.errors import CarjaxError
from carjax.inference.inputs import Photos, each_photo, upright
from carjax.progress import show_progress
from carjax.report.pictures import SIDE, jpeg
from carjax.report.sheet import Card, Sheet

MOST_SHOWN = 500


def load_table(config: ConfigDict | str) -> pl.DataFrame:
    """A row for each readable photo, with its labels and the split that a run would give it."""
    settings = checked(config).data
    show_progress()
    return with_splits(load_dataset(settings), settings).table


def show(photos: Photos, captions: Iterable[object] = (), title: str = "") -> Sheet:
    listed = list(islice(each_photo(photos), MOST_SHOWN + 1))
    if len(listed) > MOST_SHOWN:
        raise CarjaxError(f"A sheet shows at most {MOST_SHOWN} photos.")
    cards = [
        Card([jpeg(ImageOps.contain(upright(photo), (2 * SIDE, 2 * SIDE)))], str(caption))
        for photo, caption in zip(listed, chain(captions, repeat("")), strict=False)
    ]
    return Sheet(title, "", cards)
