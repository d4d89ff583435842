"""One photo, however a caller gives it: a path, bytes, a file object, a PIL image or an array.

The source of this module is part of the feature cache's key.
"""

import math
import os
import threading
from functools import cached_property
from typing import Any, Self

import numpy as np
from PIL import ExifTags, Image

from carjax.data.files import read_photo
from carjax.data.images import (
    FORMATS,
    Box,
    Cropper,
    UnreadablePhoto,
    decoding_errors,
    from_array,
    open_image,
    to_srgb,
)

PhotoLike = Any
REDUCTIONS = (8, 4, 2, 1)  # A JPEG decodes much faster at an eighth, a quarter or half its size.
# What turns a photo upright, for each EXIF orientation. From 5 on, width and height swap.
TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_seek_lock = threading.Lock()  # A caller may give one file object twice, which two threads read.


def is_photo(given: PhotoLike) -> bool:
    """Tells one photo from a folder, a batch or any other collection of photos."""
    if isinstance(given, str | os.PathLike):
        return not os.path.isdir(os.path.expanduser(given))  # noqa: PTH111, PTH112
    if isinstance(given, Photo | Image.Image | bytes | bytearray | memoryview):
        return True
    if _is_array(given):  # One of a single dimension is a column of paths.
        return np.ndim(given) in (2, 3)
    return hasattr(given, "read")


class Photo:
    """Decodes a photo when its pixels are needed, and only once for each reduction of its size.

    Sizes and boxes are those of the upright photo. Any failure is an `UnreadablePhoto`.
    """

    def __init__(self, source: bytes | Image.Image) -> None:
        self._stored: Any = open_image(source) if isinstance(source, bytes) else source
        is_jpeg = isinstance(source, bytes) and self._stored.format in ("JPEG", "MPO")
        self._jpeg: Any = source if is_jpeg else None
        with decoding_errors():
            if self._stored is source:  # The caller may go on to close its file.
                self._stored.load()
            orientation = self._stored.getexif().get(ExifTags.Base.Orientation, 1)
        if self._stored.format == "TIFF":  # Pillow turns these upright itself.
            orientation = 1
        self._transpose = TRANSPOSES.get(orientation)
        self._stored_size = width, height = self._stored.size
        self.size = (height, width) if orientation in (5, 6, 7, 8) else (width, height)
        self._reduced: dict[int, Image.Image] = {}
        self._lock = threading.Lock()

    @classmethod
    def open(cls, given: PhotoLike) -> Self:
        if isinstance(given, cls):
            return given
        if isinstance(given, str | os.PathLike):
            return cls(read_photo(os.path.expanduser(given)))  # noqa: PTH111
        if isinstance(given, bytes | bytearray | memoryview):
            return cls(bytes(given))
        if isinstance(given, Image.Image):
            return cls(_file_behind(given) or given)
        if _is_array(given):
            try:
                array = np.asarray(given)
            except (TypeError, RuntimeError) as error:
                raise UnreadablePhoto(f"an array that NumPy cannot read ({error})") from error
            return cls(from_array(array))
        if hasattr(given, "read"):
            return cls(_read_file(given))
        kinds = "a path, bytes, a file object, a PIL image or an array"
        raise UnreadablePhoto(f"of type {type(given).__name__}, not {kinds}")

    def image(self) -> Image.Image:
        """Returns the whole photo at its full size, upright and in sRGB. Copy it to draw on it."""
        return self._at_reduction(1)

    def resized(self, width: int, height: int) -> np.ndarray:
        """Returns the whole photo as uint8 [height, width, 3], as a detector takes it."""
        return self._resample((0, 0, *self.size), width, height, Image.Resampling.BILINEAR)

    def crop(self, cropper: Cropper, box: Any = None) -> np.ndarray:
        """Returns a backbone's input, uint8 [size, size, 3]. No box means the whole photo."""
        resample = Image.Resampling[cropper.interpolation.upper()]
        return self._resample(cropper.region(box, *self.size), cropper.size, cropper.size, resample)

    def _resample(self, region: Box, width: int, height: int, resample: int) -> np.ndarray:
        """Resizes a region, from the smallest reduction that leaves it enough pixels."""
        x1, y1, x2, y2 = region
        surplus = max(min((x2 - x1) / width, (y2 - y1) / height), 1)
        most = min(side // math.ceil(side / surplus) for side in self.size)
        reduction = next(reduction for reduction in REDUCTIONS if reduction <= most)
        box = x1 / reduction, y1 / reduction, x2 / reduction, y2 / reduction
        return np.asarray(self._at_reduction(reduction).resize((width, height), resample, box))

    def _at_reduction(self, reduction: int) -> Image.Image:
        with self._lock, decoding_errors():
            if reduction not in self._reduced:
                image = self._decode(reduction)
                if self._transpose is not None:
                    image = image.transpose(self._transpose)
                    image.info = {}  # Or its orientation would be applied again.
                self._reduced[reduction] = image
            return self._reduced[reduction]

    def _decode(self, reduction: int) -> Image.Image:
        """Returns the photo in sRGB at 1 / `reduction` of its size, not yet upright."""
        if self._jpeg:
            # An opened JPEG can be set to a size only once.
            image = open_image(self._jpeg) if self._stored.decoderconfig else self._stored
            width, height = self._stored_size
            if image.draft(None, (width // reduction, height // reduction)):
                return to_srgb(image)
        # Averaging blocks of pixels is what a JPEG decoder does, so other sources agree with it.
        return self._full_size.reduce(reduction) if reduction > 1 else self._full_size

    @cached_property
    def _full_size(self) -> Image.Image:
        return to_srgb(self._stored)


def _is_array(given: PhotoLike) -> bool:
    return hasattr(given, "__array__") or hasattr(given, "__array_interface__")


def _file_behind(image: Any) -> bytes | None:
    """Returns the file of an image that is as `Image.open` left it, to decode it like a path."""
    if not getattr(image, "tile", None):  # Its pixels are in memory, and may have been edited.
        return None
    if image.fp is None:
        raise UnreadablePhoto("a PIL image whose file was closed before it was loaded")
    untouched = not image.decoderconfig and image.tell() == 0  # By `draft` and by `seek`.
    return _read_file(image.fp) if untouched and image.format in (*FORMATS, "MPO") else None


def _read_file(file: Any) -> bytes:
    """Reads a file object from its start, as Pillow does, or a stream from where it is."""
    try:
        if hasattr(file, "seekable") and file.seekable():
            with _seek_lock:
                file.seek(0)
                content = file.read()
        else:
            content = file.read()
    except UnicodeDecodeError:
        content = None
    except (OSError, ValueError) as error:
        raise UnreadablePhoto(f"not readable ({error})") from error
    if not isinstance(content, bytes):
        raise UnreadablePhoto('a file that was opened as text. Open it with mode "rb"')
    return content
