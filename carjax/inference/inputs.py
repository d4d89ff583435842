"""Turns what a user calls photos (paths, folders, PIL images, arrays) into crops of cars."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from carjax.data.files import find_photos, read_photo
from carjax.data.images import Cropper, UnreadablePhoto, opened, upright_rgb, upright_size
from carjax.errors import CarjaxError
from carjax.models.detector import Detector

Photo = str | os.PathLike[str] | Image.Image | np.ndarray
Photos = Photo | Iterable[Photo]


@dataclass(frozen=True)
class Cars:
    """The cars of one photo, the largest first. `crops` has a list for each cropper."""

    image: str | None
    boxes: list[list[float]] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)  # The detector's, if it was used.
    crops: list[list[np.ndarray]] = field(default_factory=list)
    error: str | None = None


def is_one_photo(photos: Photos) -> bool:
    if isinstance(photos, str | os.PathLike):
        return not Path(photos).expanduser().is_dir()
    return isinstance(photos, Image.Image) or (isinstance(photos, np.ndarray) and photos.ndim < 4)


def each_photo(photos: Photos) -> Iterator[Photo]:
    if is_one_photo(photos):
        yield photos  # type: ignore[misc]
    elif isinstance(photos, str | os.PathLike):
        found = find_photos(Path(photos).expanduser())
        if (first := next(found, None)) is None:
            raise CarjaxError(f"There are no photos in {photos}.")
        yield first
        yield from found
    elif isinstance(photos, Iterable) and not isinstance(photos, bytes):
        for photo in photos:
            yield from each_photo(photo)
    else:
        raise CarjaxError(
            f"A photo is a path, a PIL image or an array, not {type(photos).__name__}."
        )


def upright(photo: Photo) -> Image.Image:
    if isinstance(photo, str | os.PathLike):
        with opened(read_photo(os.path.expanduser(photo))) as image:  # noqa: PTH111
            image.load()
            return upright_rgb(image)
    try:
        return upright_rgb(photo if isinstance(photo, Image.Image) else _from_array(photo))
    except OSError as error:
        raise UnreadablePhoto(f"a damaged image ({error})") from error


def find_cars(
    photo: Photo, croppers: Sequence[Cropper], detector: Detector | None, most: int | None = None
) -> Cars:
    """Without a detector, the whole photo is the car. A bad photo gives an error, and no raise."""
    name = os.fspath(photo) if isinstance(photo, str | os.PathLike) else None
    try:
        # A file is decoded for each crop just as in training, so that the answers are the same.
        source = upright(photo) if name is None else read_photo(os.path.expanduser(name))  # noqa: PTH111
        if detector:
            found, confidences = detector.find(
                upright(photo if isinstance(source, bytes) else source)
            )
            boxes, scores = found[:most].round(1).tolist(), confidences[:most].tolist()
        else:
            boxes, scores = [[0, 0, *_size(source)]], []
        crops = [[_crop(cropper, source, box) for box in boxes] for cropper in croppers]
    except UnreadablePhoto as fault:
        return Cars(name, error=str(fault))
    return Cars(name, boxes, scores, crops)


def _size(source: bytes | Image.Image) -> tuple[int, int]:
    if isinstance(source, Image.Image):
        return source.size
    with opened(source) as image:
        return upright_size(image)


def _crop(cropper: Cropper, source: bytes | Image.Image, box: list[float]) -> np.ndarray:
    if isinstance(source, Image.Image):
        return cropper.from_image(source, box)
    return cropper.from_bytes(source, box)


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
