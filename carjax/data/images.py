"""Opens image files, and converts any image or array to 8-bit sRGB.

The source of this module is part of the feature cache's key.
"""

import functools
import io
import re
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from carjax.errors import CarjaxError

MAX_PIXELS = 220_000_000  # The largest phone cameras take 200 million.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF")
HDR_TRANSFER_FUNCTIONS = (16, 18)  # PQ and HLG, as ITU-T H.273 numbers them.
# Each value that may stand for white, and how bright a photo must be somewhere to be read on that
# scale. A darker one may be on another scale, such as 14 bits stored in 16.
WHITE_LEVELS = {1: 0, 255: 16, 65535: 2**14}
OVERSHOOT = 0.25  # Bicubic and Lanczos resizing leave floats up to this far outside their range.

# Pillow's own limit is lower than a phone's photos. `open_image` applies ours.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

Box = tuple[float, float, float, float]


class UnreadablePhoto(CarjaxError):
    """The message completes the sentence "The photo is ..."."""


@dataclass(frozen=True)
class Cropper:
    """How a backbone's input is cut: a box plus a margin, resized to `size` x `size`."""

    size: int
    margin: float
    interpolation: str

    def region(self, box: Sequence[float] | None, width: int, height: int) -> Box:
        """Widens a box by `margin` times its size on each side, and clips it to the photo."""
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


@contextmanager
def decoding_errors() -> Iterator[None]:
    """Raises whatever Pillow says of a bad file as an `UnreadablePhoto`."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise UnreadablePhoto(f"larger than the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise UnreadablePhoto(f"not an image in one of {', '.join(FORMATS)}, HEIC") from error
    except (OSError, SyntaxError, ValueError, RuntimeError, EOFError, struct.error) as error:
        raise UnreadablePhoto(f"a damaged image ({str(error).strip()})") from error


def open_image(content: bytes) -> Image.Image:
    """Opens an image file, and checks its header. The pixels are decoded when they are used."""
    formats: tuple[str, ...] = FORMATS
    if content[4:8] == b"ftyp":  # The container of both AVIF and HEIC.
        import pillow_heif  # Here, since it takes 50 ms.

        pillow_heif.register_heif_opener()
        formats = ("AVIF", "HEIF")
    with decoding_errors():
        image = Image.open(io.BytesIO(content), formats=formats)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if image.format != "JPEG":
            _refuse_what_pillow_misreads(image)
    return image


def _refuse_what_pillow_misreads(image: Image.Image) -> None:
    # Most RAW files are TIFFs whose first image is marked as a preview.
    tags = getattr(image, "tag_v2", {})
    if ExifTags.Base.DNGVersion in tags or tags.get(ExifTags.Base.NewSubfileType) == 1:
        raise UnreadablePhoto("a camera's RAW file, which must first be exported as a JPEG")
    if image.info.get("nclx_profile", {}).get("transfer_characteristics") in HDR_TRANSFER_FUNCTIONS:
        raise UnreadablePhoto("in high dynamic range, and must first be exported as a JPEG")
    # Of 16-bit color, Pillow keeps only the upper 8 bits.
    is_16_bit = re.search(r"RGB[AX]?;16[BLN]", str(getattr(image, "tile", "")))
    if is_16_bit and np.asarray(image)[..., :3].max() < WHITE_LEVELS[65535] >> 8:
        raise UnreadablePhoto("of 16 bits, but so dark that it may hold fewer. Save it with 8 bits")


def to_srgb(image: Image.Image) -> Image.Image:
    """Converts an image of any mode and color profile to 8-bit sRGB. Transparency becomes white."""
    image.load()
    profile = image.info.get("icc_profile")
    profile_mode = {"P": "RGB", "CMYK": "CMYK"}.get(image.mode) or Image.getmodebase(image.mode)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these, where they need scaling.
        image = from_array(np.asarray(image))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if isinstance(profile, bytes) and (transform := _srgb_transform(profile, profile_mode)):
        return transform.apply(image.convert(profile_mode))
    return image if image.mode == "RGB" else image.convert("RGB")


@functools.lru_cache(maxsize=64)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Builds the transform from an ICC profile to sRGB, or returns None if there is none to do."""
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None  # Browsers too ignore a profile that is damaged, or is for another mode.
    # Every vendor has its own sRGB profile, so they are known by their effect, not by their name.
    levels = np.arange(0, 256, 17, dtype=np.uint8)
    colors = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)
    chart = Image.fromarray(colors).convert(mode)
    change = np.asarray(transform.apply(chart), int) - np.asarray(chart.convert("RGB"))
    return transform if np.abs(change).mean() > 1 else None


def from_array(array: np.ndarray) -> Image.Image:
    """Makes an 8-bit image of [height, width] or [height, width, 1, 3 or 4 channels] values."""
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in (3, 4))):
        raise UnreadablePhoto(f"an array of shape {array.shape}, not height x width x channels")
    if array.dtype == np.uint8:
        return Image.fromarray(array)
    if not np.can_cast(array.dtype, np.float64):
        raise UnreadablePhoto(f"an array of {array.dtype}, not of real numbers")
    overshoot = 0 if array.dtype.kind in "iu" else OVERSHOOT
    values = array.astype(np.float32)
    lowest, highest = values.min(), values.max()
    for white, darkest in WHITE_LEVELS.items():
        if -overshoot * white <= lowest and darkest <= highest <= (1 + overshoot) * white:
            return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    raise UnreadablePhoto(
        f"in an unclear range, with values from {lowest:g} to {highest:g}."
        " Give it as uint8, or as floats from 0 to 1"
    )
