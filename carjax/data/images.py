"""The one path from a photo to a network's pixels. Its source is part of the cache's key."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from carjax.errors import CarjaxError

MAX_PIXELS = 220_000_000  # The largest phone cameras take 200 million.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF")
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)

# Pillow's own limit is lower than a phone's photos. `opened` applies ours.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

Box = tuple[float, float, float, float]


class UnreadablePhoto(CarjaxError):
    pass


@contextmanager
def opened(content: bytes) -> Iterator[Image.Image]:
    """Reads the header only. A failure to decode inside the block is an `UnreadablePhoto` too."""
    try:
        photo = Image.open(io.BytesIO(content), formats=FORMATS)
        if photo.width * photo.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield photo
    except Image.DecompressionBombError as error:
        raise UnreadablePhoto(f"larger than the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise UnreadablePhoto(f"not an image in one of {', '.join(FORMATS)}") from error
    except (OSError, SyntaxError, ValueError, RuntimeError) as error:
        raise UnreadablePhoto(f"a damaged image ({error})") from error


def upright_size(photo: Image.Image) -> tuple[int, int]:
    sideways = photo.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS_ORIENTATIONS
    return (photo.height, photo.width) if sideways else photo.size


def upright_rgb(photo: Image.Image) -> Image.Image:
    if photo.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        photo = ImageOps.exif_transpose(photo)
    if photo.mode.startswith("I"):  # Pillow would clip 16 bits to 8, where they need scaling.
        photo = Image.fromarray((np.asarray(photo).clip(0, 65535) >> 8).astype(np.uint8))
    if photo.has_transparency_data:
        white = Image.new("RGBA", photo.size, "white")
        photo = Image.alpha_composite(white, photo.convert("RGBA"))
    return photo if photo.mode == "RGB" else photo.convert("RGB")


@dataclass(frozen=True)
class Cropper:
    """Widens a box by `margin` of its size on each side, and squashes it to a square."""

    size: int
    margin: float
    interpolation: str

    def region(self, box: Sequence[float] | None, width: int, height: int) -> Box:
        if box is None:
            return 0, 0, width, height
        x1, y1, x2, y2 = box
        across, down = self.margin * (x2 - x1), self.margin * (y2 - y1)
        return (
            max(x1 - across, 0),
            max(y1 - down, 0),
            min(x2 + across, width),
            min(y2 + down, height),
        )

    def from_bytes(self, content: bytes, box: Sequence[float] | None = None) -> np.ndarray:
        with opened(content) as photo:
            x1, y1, x2, y2 = region = self.region(box, *upright_size(photo))
            # A JPEG decodes much faster at a half, a quarter or an eighth of its size.
            width, surplus = photo.width, max(min(x2 - x1, y2 - y1) / self.size, 1)
            needed = math.ceil(width / surplus), math.ceil(photo.height / surplus)
            _, extent = photo.draft(None, needed) or (None, (0, 0, width, photo.height))
            return self._squash(upright_rgb(photo), region, extent[2] / width)

    def from_image(self, photo: Image.Image, box: Sequence[float] | None = None) -> np.ndarray:
        photo = upright_rgb(photo)
        return self._squash(photo, self.region(box, *photo.size), 1)

    def _squash(self, photo: Image.Image, region: Box, scale: float) -> np.ndarray:
        x1, y1, x2, y2 = (edge * scale for edge in region)
        resample = Image.Resampling[self.interpolation.upper()]
        return np.asarray(photo.resize((self.size, self.size), resample, (x1, y1, x2, y2)))
