"""One photo, however a caller gives it: a path, bytes, a file object, a PIL image or an array."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from PIL import Image

from carjax.data.files import read_photo
from carjax.data.images import Cropper, UnreadablePhoto, opened, upright_rgb, upright_size

PhotoLike = Any


def is_photo(given: PhotoLike) -> bool:
    """Tells one photo from a folder, a batch or any other collection of photos."""
    if isinstance(given, str | os.PathLike):
        return not os.path.isdir(os.path.expanduser(given))  # noqa: PTH111, PTH112
    return isinstance(given, Photo | Image.Image) or (
        isinstance(given, np.ndarray) and given.ndim < 4
    )


@dataclass(frozen=True, eq=False)
class Photo:
    """Sizes and boxes are those of the upright photo. Any failure is an `UnreadablePhoto`."""

    source: bytes | Image.Image

    @classmethod
    def open(cls, given: PhotoLike) -> Self:
        if isinstance(given, cls):
            return given
        if isinstance(given, str | os.PathLike):
            return cls(read_photo(os.path.expanduser(given)))  # noqa: PTH111
        try:
            return cls(upright_rgb(given if isinstance(given, Image.Image) else _from_array(given)))
        except OSError as error:
            raise UnreadablePhoto(f"a damaged image ({error})") from error

    @cached_property
    def size(self) -> tuple[int, int]:
        """The width and the height."""
        if isinstance(self.source, Image.Image):
            return self.source.size
        with opened(self.source) as image:
            return upright_size(image)

    def image(self) -> Image.Image:
        """Returns the whole photo at its full size, upright and in sRGB."""
        if isinstance(self.source, Image.Image):
            return self.source
        with opened(self.source) as image:
            image.load()
            return upright_rgb(image)

    def resized(self, width: int, height: int) -> np.ndarray:
        """Returns the whole photo as uint8 [height, width, 3], as a detector takes it."""
        return np.asarray(self.image().resize((width, height), Image.Resampling.BILINEAR, None, 3))

    def crop(self, cropper: Cropper, box: Any = None) -> np.ndarray:
        """Returns a backbone's input, uint8 [size, size, 3]. No box means the whole photo."""
        if isinstance(self.source, Image.Image):
            return cropper.from_image(self.source, box)
        return cropper.from_bytes(self.source, box)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in (3, 4))):
        raise UnreadablePhoto(f"an array of shape {array.shape}, not height x width x channels")
    if array.dtype == np.uint16:
        array = array >> 8
    elif array.dtype.kind == "f" and array.max() <= 1:
        array = array * 255
    if not 0 <= array.min() <= array.max() <= 255:
        raise UnreadablePhoto("an array whose values are not from 0 to 255, nor from 0 to 1")
    return Image.fromarray(array.round().astype(np.uint8))
