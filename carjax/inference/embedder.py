"""Streams photos through one or more backbones, in constant memory."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from carjax.data.images import Cropper
from carjax.data.pipeline import padded_batches
from carjax.devices import batches_at_once, photos_a_device, run_batches
from carjax.inference.inputs import Cars, Photos, each_photo, find_cars
from carjax.models.backbone import Backbone, Weights
from carjax.models.detector import Detector
from carjax.threads import map_ahead

# Photos with no car wait for a batch to fill too, but no more of them than this.
MOST_WAITING = 256
ROUNDS = 8  # Of batches, between two waits for the device. Detection is slow, and takes one.
NO_CAR = "no car was found. If all of the photo is the car, turn detection off"


@dataclass(frozen=True, eq=False)
class Embedder:
    backbone: Backbone
    weights: Weights
    margin: float

    @property
    def cropper(self) -> Cropper:
        return self.backbone.cropper(self.margin)

    @cached_property
    def key(self) -> str:
        return self.backbone.prefix_key(self.weights, self.margin)

    def __call__(self, crops: Sequence[np.ndarray]) -> np.ndarray:
        """Every batch is padded to one size, so a photo's answer does not depend on its company."""
        places, _ = padded_batches(len(crops), photos_a_device())
        batches = (np.stack([crops[n] for n in batch]) for batch in places)
        return np.concatenate(list(run_batches(self._apply, batches)))[: len(crops)]

    @cached_property
    def _apply(self) -> Any:
        return partial(
            self.backbone.jitted, jax.device_put(self.backbone.for_inference(self.weights))
        )


def embed_cars(
    photos: Photos,
    embedders: Sequence[Embedder],
    detector: Detector | None,
    most: int | None = None,
) -> Iterator[tuple[Cars, list[tuple[np.ndarray, ...]]]]:
    """Each photo's cars in order, and for each car a list of every embedder's features."""
    croppers = [embedder.cropper for embedder in embedders]
    find = partial(find_cars, croppers=croppers, detector=detector, most=most)
    size = photos_a_device() * batches_at_once() * (1 if detector else ROUNDS)
    waiting: deque[Cars] = deque()
    crops: list[tuple[np.ndarray, ...]] = []
    ready: deque[tuple[np.ndarray, ...]] = deque()

    def drain(wholly: bool) -> Iterator[tuple[Cars, list]]:
        while len(crops) >= size or (wholly and crops):
            views = zip(*crops[:size], strict=True)
            ready.extend(
                zip(*(embed(v) for embed, v in zip(embedders, views, strict=True)), strict=True)
            )
            del crops[:size]
        while waiting and len(waiting[0].boxes) <= len(ready):
            cars = waiting.popleft()
            yield cars, [ready.popleft() for _ in cars.boxes]

    for cars in map_ahead(find, each_photo(photos), ahead=2 if detector else 2 * size):
        waiting.append(cars)
        crops.extend(zip(*cars.crops, strict=True))
        yield from drain(wholly=len(waiting) > MOST_WAITING + size)
    yield from drain(wholly=True)


def embed_largest(
    photos: Photos, embedder: Embedder, detector: Detector | None
) -> Iterator[tuple[str | None, np.ndarray | str]]:
    """Each photo's path, and its largest car's features or the reason why there are none."""
    for cars, features in embed_cars(photos, [embedder], detector, most=1):
        yield cars.image, features[0][0] if features else cars.error or NO_CAR
