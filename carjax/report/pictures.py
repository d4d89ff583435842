"""Thumbnails of a run's photos, saved with the run so that its report needs no data."""

import io
import logging
from collections.abc import Callable
from pathlib import Path

import polars as pl
from PIL import Image

from carjax.data.images import Cropper, UnreadablePhoto
from carjax.data.photo import Photo
from carjax.data.table import BOX
from carjax.report.predictions import FOLDER, SavedPredictions
from carjax.storage import atomic_write

log = logging.getLogger(__name__)

SIDE, QUALITY = 240, 80


def jpeg(picture: Image.Image) -> bytes:
    picture.save(content := io.BytesIO(), "JPEG", quality=QUALITY)
    return content.getvalue()


class Pictures:
    def __init__(self, run: Path, tested: SavedPredictions, root: Path | None) -> None:
        self.tested, self._file = tested, run / FOLDER / "pictures.parquet"
        self._root = root or Path(tested.about["root"])
        stored = pl.read_parquet(self._file, glob=False).rows() if self._file.exists() else []
        self.kept: dict[str, bytes] = dict(stored)
        self.missing = 0

    def of(self, row: int) -> bytes:
        return self.made(f"photo {row}", lambda: self.crop(row))

    def made(self, name: str, make: Callable[[], Image.Image]) -> bytes:
        """Returns the JPEG that is stored under `name`, calling `make` first if there is none."""
        if name not in self.kept:
            try:
                self.kept[name] = jpeg(make())
            except UnreadablePhoto:
                if not self.missing:
                    log.warning(
                        "Photos are missing from %s. --root says where they are.", self._root
                    )
                self.missing += 1
                return jpeg(Image.new("RGB", (SIDE, SIDE), "lightgray"))
        return self.kept[name]

    def source(self, row: int) -> tuple[Photo, tuple[float, ...] | None]:
        """Returns the photo and its car's box."""
        image, *box = self.tested.photos.select("image", *BOX).row(row)
        return Photo.open(self._root / image), None if box[0] is None else tuple(box)

    def crop(self, row: int, side: int = SIDE) -> Image.Image:
        """Returns the crop that the network saw, at its original aspect ratio."""
        photo, box = self.source(row)
        cropper = Cropper(side, self.tested.about["margin"], "bicubic")
        x1, y1, x2, y2 = cropper.region(box, *photo.size)
        scale = side / max(x2 - x1, y2 - y1)
        size = max(round(scale * (x2 - x1)), 1), max(round(scale * (y2 - y1)), 1)
        return Image.fromarray(photo.crop(cropper, box)).resize(size)

    def save(self) -> None:
        schema = {"name": pl.String, "jpeg": pl.Binary}
        with atomic_write(self._file) as draft:
            pl.DataFrame(list(self.kept.items()), schema, orient="row").write_parquet(draft)
