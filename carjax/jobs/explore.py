"""For notebooks: a config's photos as a table, and any photos as an image grid."""

from collections.abc import Iterable
from itertools import chain, islice, repeat

import polars as pl
from ml_collections import ConfigDict
from PIL import ImageOps

from carjax.config.checks import checked
from carjax.data.loading import load_dataset
from carjax.data.photo import Photo
from carjax.data.splits import with_splits
from carjax.errors import CarjaxError
from carjax.inference.inputs import Photos, each_photo
from carjax.progress import show_progress
from carjax.report.grid import ImageGrid, Tile
from carjax.report.pictures import SIDE, jpeg

MAX_SHOWN = 500


def load_table(config: ConfigDict | str) -> pl.DataFrame:
    """Returns a row for each readable photo, with its labels and its split in a run."""
    config = checked(config)
    show_progress()
    return with_splits(load_dataset(config.data), config.data, config.seed).table


def show(photos: Photos, captions: Iterable[object] = (), title: str = "") -> ImageGrid:
    """Returns an image grid, which shows itself in a notebook."""
    listed = list(islice(each_photo(photos), MAX_SHOWN + 1))
    if len(listed) > MAX_SHOWN:
        raise CarjaxError(f"A grid shows at most {MAX_SHOWN} photos.")
    tiles = [
        Tile(
            [jpeg(ImageOps.contain(Photo.open(photo).image(), (2 * SIDE, 2 * SIDE)))], str(caption)
        )
        for photo, caption in zip(listed, chain(captions, repeat("")), strict=False)
    ]
    return ImageGrid(title, "", tiles)
