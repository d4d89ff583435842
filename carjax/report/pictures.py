"""Small pictures of a run's photos, kept with the run so that its report outlives the data."""

import io
import logging
from collections.abc import Callable
from pathlib import Path

import polars as pl
from PIL import Image

from carjax.data.files import read_photo
from carjax.data.images import Cropper, UnreadablePhoto, opened, upright_rgb
from carjax.data.table import BOX
from carjax.report.evidence import FOLDER, Evidence
from carjax.storage import atomic_write

log = logging.getLogger(__name__)

SIDE, QUALITY = 240, 80


def jpeg(picture: Image.Image) -> bytes:
    picture.save(content := io.BytesIO(), "JPEG", quality=QUALITY)
    return content.getvalue()


class Pictures:
    def __init__(self, run: Path, evidence: Evidence, root: Path | None) -> None:
        self._evidence, self._file = evidence, run / FOLDER / "pictures.parquet"
        self._root = root or Path(evidence.about["root"])
        stored = pl.read_parquet(self._file, glob=False).rows() if self._file.exists() else []
        self.kept: dict[str, bytes] = dict(stored)
        self.missing = 0

    def of(self, row: int) -> bytes:
        return self.made(f"photo {row}", lambda: self.crop(row))

    def made(self, name: str, make: Callable[[], Image.Image]) -> bytes:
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

    def source(self, row: int) -> tuple[bytes, tuple[float, ...] | None]:
        """The photo's file and its car's box."""
        image, *box = self._evidence.photos.select("image", *BOX).row(row)
        return read_photo(str(self._root / image)), None if box[0] is None else tuple(box)

    def crop(self, row: int, side: int = SIDE) -> Image.Image:
        """What the network saw, in its true proportions."""
        content, box = self.source(row)
        with opened(content) as photo:
            photo = upright_rgb(photo)
            cropper = Cropper(side, self._evidence.about["margin"], "bicubic")
            x1, y1, x2, y2 = region = cropper.region(box, *photo.size)
            scale = side / max(x2 - x1, y2 - y1)
            size = max(round(scale * (x2 - x1)), 1), max(round(scale * (y2 - y1)), 1)
            return photo.resize(size, box=region, reducing_gap=2)

    def save(self) -> None:
        schema = {"name": pl.String, "jpeg": pl.Binary}
        with atomic_write(self._file) as draft:
            pl.DataFrame(list(self.kept.items()), schema, orient="row").write_parquet(draft)
