"""Turns what a caller gives as photos and boxes into a stream of single photos."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from carjax.data.files import find_photos
from carjax.data.images import UnreadablePhoto
from carjax.data.photo import PhotoLike, is_photo
from carjax.errors import CarjaxError

# One photo, a folder, or any nesting of these in lists or streams.
Photos = Any
NO_CAR = "no car was found. If all of the photo is the car, turn detection off"


@dataclass
class Scene:
    """One photo on its way through the stages. Each array has a row a car, the largest first."""

    given: PhotoLike
    boxes: Any = None
    photo: Any = None  # The opened `Photo`, while its pixels are needed.
    details: dict[str, Any] = field(default_factory=dict)  # Further keys for its cars.
    scores: Any = None  # The detector's, if it found the boxes.
    features: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float32))
    cars: list[dict[str, Any]] = field(default_factory=list)
    unnamed: list[dict[str, Any]] = field(default_factory=list)  # Cars that are not embedded.
    is_wide: bool = False  # Whether the detector's coarse pass is known to be too coarse.
    is_monochrome: bool = False
    error: str | None = None

    @property
    def name(self) -> str | None:
        return os.fspath(self.given) if isinstance(self.given, str | os.PathLike) else None

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """Records why the photo cannot be used, so that the others in its batch go on."""
        try:
            yield
        except UnreadablePhoto as error:
            self.error = str(error)

    def drop_small_cars(self, min_size: float) -> None:
        """Leaves out the cars whose box is narrower or lower than `min_size` pixels."""
        if min_size and not self.error:
            kept = (self.boxes[:, 2:] - self.boxes[:, :2]).min(1) >= min_size
            self.boxes = self.boxes[kept]
            self.scores = None if self.scores is None else self.scores[kept]
            self.features = self.features[kept] if len(self.features) else self.features

    def located(self, n: int) -> dict[str, Any]:
        """Returns a car's `box`, and any `detection_score`."""
        score = {} if self.scores is None else {"detection_score": round(float(self.scores[n]), 4)}
        return {"box": self.boxes[n].tolist()} | score

    def set_aside_last_cars(self, is_too_small: Callable[[np.ndarray], bool]) -> None:
        """Moves the small cars at the end to `unnamed`, but never the largest car."""
        while self.scores is not None and len(self.boxes) > 1 and is_too_small(self.boxes[-1]):
            self.unnamed.insert(0, self.located(-1))
            self.boxes, self.scores = self.boxes[:-1], self.scores[:-1]

    def raise_error(self) -> None:
        if self.error:
            raise CarjaxError(f"{self.name or 'The photo'}: {self.error}")


def each_photo(photos: Photos) -> Iterator[PhotoLike]:
    """Yields single photos. A folder gives its files in sorted order, with its subfolders'."""
    if is_photo(photos):
        yield photos
    elif isinstance(photos, str | os.PathLike):
        found = find_photos(Path(photos).expanduser())
        if (first := next(found, None)) is None:
            raise CarjaxError(f"There are no photos in {photos}.")
        yield first
        yield from found
    elif isinstance(photos, Iterable):
        for photo in photos:
            yield from each_photo(photo)
    else:
        raise CarjaxError(
            "A photo is a path, bytes, a file object, a PIL image or an array, not"
            f" {type(photos).__name__}."
        )


def each_scene(photos: Photos, boxes: Any = None) -> Iterator[Scene]:
    """Pairs photos with the caller's boxes: one photo's [car, 4], or a list of such for several."""
    if boxes is None:
        yield from map(Scene, each_photo(photos))
        return
    missing = object()
    each = [boxes] if is_photo(photos) else boxes
    for photo, own in itertools.zip_longest(each_photo(photos), each, fillvalue=missing):
        if photo is missing or own is missing:
            raise CarjaxError("With several photos, `boxes` has one list of boxes for each photo.")
        yield Scene(photo, None if own is None else _as_boxes(own))


def clip_boxes(boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Clips a caller's boxes to their photo, and refuses any that cannot be pixel corners."""
    clipped = boxes.clip(0, size * 2)
    for box in boxes[(clipped[:, 2:] - clipped[:, :2]).min(1, initial=np.inf) <= 1]:
        raise UnreadablePhoto(
            f"the box {box.tolist()} covers nothing of its {size[0]} x {size[1]} pixels. Boxes are"
            " x1, y1, x2, y2, in pixels"
        )
    return clipped


def _as_boxes(given: Any) -> np.ndarray:
    try:
        boxes = np.array(given, float, ndmin=2)
    except (TypeError, ValueError):
        boxes = np.full((1, 1), np.nan)
    if boxes.size and (boxes.shape[1:] != (4,) or not np.isfinite(boxes).all()):
        raise CarjaxError(f"A box is x1, y1, x2, y2 in pixels, unlike {given!r:.80}.")
    return boxes.reshape(-1, 4)
