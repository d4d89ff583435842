"""The pass over a clip: detect on some frames, track, and name each track from its best views."""

import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from carjax.data.images import Cropper
from carjax.data.photo import Photo
from carjax.inference.groups import group_size
from carjax.inference.predictor import Predictor
from carjax.models.boxes import area
from carjax.models.forward import on_cpu
from carjax.models.network import unit_length
from carjax.progress import progress_bar
from carjax.threads import map_ahead
from carjax.video.annotation import Annotations
from carjax.video.decoding import Clip, Frame, UnreadableVideo
from carjax.video.observations import Observation, observe
from carjax.video.tracking import Track, Tracker

FLOW_FRAMES = 2  # Flow spans this many frames, since some videos show each picture twice.
MAX_VIEWS = 3
# A further view must be nearly as good as the best, and have half of the backbone's resolution.
VIEW_QUALITY, VIEW_RESOLUTION = 0.7, 0.5
# A track is a vehicle once its detections' scores, weighted by their clearness, add up to this.
CONFIRMED, LEAST_WEIGHT = 0.9, 0.2
FRAME_BYTES = 50_000_000  # About what a frame of 4K takes.


class View(NamedTuple):
    quality: float
    seen: Observation
    crop: np.ndarray


@dataclass
class Vehicle:
    """What is kept of a track, whatever its length."""

    key: int
    first: Observation
    last: Observation
    number: int | None = None  # Given once it is confirmed.
    evidence: float = 0
    views: list[View] = field(default_factory=list)  # The best first.

    def add(self, seen: Observation, photo: Photo, cropper: Cropper) -> None:
        self.last = seen
        self.evidence += seen.score * max(seen.clearness, LEAST_WEIGHT)
        quality = seen.score * seen.clearness * area(seen.box) ** 0.5
        if len(self.views) < MAX_VIEWS or quality > self.views[-1].quality:
            views = [*self.views, View(quality, seen, photo.crop(cropper, seen.box))]
            self.views = sorted(views, key=lambda view: -view.quality)[:MAX_VIEWS]

    def good_crops(self) -> list[np.ndarray]:
        best, *others = self.views
        return [best.crop] + [
            view.crop
            for view in others
            if view.quality >= VIEW_QUALITY * best.quality
            and view.seen.side >= VIEW_RESOLUTION * len(view.crop)
        ]

    def describe(self) -> dict[str, Any]:
        best = self.views[0].seen
        return {
            "track": self.number,
            "first_frame": self.first.frame,
            "last_frame": self.last.frame,
            "first_time": round(self.first.time, 3),
            "last_time": round(self.last.time, 3),
            "best_frame": best.frame,
            "best_time": round(best.time, 3),
            "box": best.box.round(1).tolist(),
            "detection_score": round(best.score, 4),
        }


def vehicle_records(
    predictor: Predictor, path: Path, drawn: Path | None, detect_every: float
) -> Iterator[dict[str, Any]]:
    """Yields each vehicle's record, then writes any annotated video, and then yields any error."""
    try:
        clip = Clip(path)
    except UnreadableVideo as error:
        yield {"error": str(error)}
        return
    with closing(Annotations()) as annotations:
        vehicles = _follow(predictor, clip, detect_every, annotations if drawn else None)
        for group in batched(vehicles, group_size(detect=False)):
            named = [v for v in group if not predictor.classifier.is_too_small(v.views[0].seen.box)]
            answers = dict(zip([v.key for v in named], _name(predictor, named), strict=True))
            for vehicle in group:
                record = vehicle.describe() | answers.get(vehicle.key, {"level": None})
                if drawn:
                    annotations.add_record(vehicle.key, record)
                    record["drawn"] = str(drawn)
                yield record
        try:
            if drawn:
                annotations.write(clip, drawn)
        except av.FFmpegError as error:  # Such as for the absurd times of a damaged file.
            clip.error = f"a video that cannot be drawn as MP4 ({error.strerror})"
    if clip.error:
        yield {"error": clip.error}


def _follow(
    predictor: Predictor, clip: Clip, detect_every: float, annotations: Annotations | None
) -> Iterator[Vehicle]:
    """Yields each confirmed vehicle as its track ends."""
    tracker, keys, numbers = Tracker(), itertools.count(), itertools.count(1)
    vehicles: dict[Track, Vehicle] = {}
    for frame, photo, observations in _observations(predictor, clip, detect_every):
        ended = [vehicles.pop(track) for track in tracker.advance(frame.time, photo.size)]
        yield from (vehicle for vehicle in ended if vehicle.number)
        for seen, track in zip(observations, tracker.assign(observations), strict=True):
            if track not in vehicles:
                vehicles[track] = Vehicle(next(keys), seen, seen)
            vehicle = vehicles[track]
            if annotations:
                annotations.add_step(vehicle.key, vehicle.last, seen)
            vehicle.add(seen, photo, predictor.embedder.cropper)
            if vehicle.number is None and vehicle.evidence >= CONFIRMED:
                vehicle.number = next(numbers)
    yield from (vehicle for vehicle in vehicles.values() if vehicle.number)


def _observations(
    predictor: Predictor, clip: Clip, detect_every: float
) -> Iterator[tuple[Frame, Photo, list[Observation]]]:
    """Runs the detector ahead in threads, and yields what it finds in each sampled frame."""

    def detect(group: tuple[tuple[Frame, Frame | None], ...]) -> list[Any]:
        pixels = [frame.rgb() for frame, _ in group]
        photos = list(map(Photo.open, pixels))
        found = predictor.detect(photos, wide=True)
        return [
            (frame, photos[n], observe(frame, earlier, pixels[n], found[n]))
            for n, (frame, earlier) in enumerate(group)
        ]

    size = 1 if on_cpu() else group_size(detect=True)
    groups = batched(_sample(clip, detect_every), size)
    with progress_bar("Tracking", clip.frame_count, "frame") as bar:
        for group in map_ahead(detect, groups, result_bytes=size * FRAME_BYTES):
            yield from group
            bar.update(group[-1][0].number + 1 - bar.n)


def _sample(clip: Clip, interval: float) -> Iterator[tuple[Frame, Frame | None]]:
    """Yields a frame in each `interval`, and the last one, each with an earlier one for flow."""
    recent: deque[Frame] = deque(maxlen=FLOW_FRAMES + 1)
    sampled = None
    for frame in clip:
        if frame.stored.is_corrupt:  # The decoder's guess at it smears vehicles into new ones.
            continue
        recent.append(frame)
        if sampled is None or frame.time - sampled.time >= interval - 0.5 / clip.rate:
            sampled = frame
            yield frame, recent[0] if len(recent) > 1 else None
    if recent and recent[-1] is not sampled:
        yield recent[-1], recent[0]


def _name(predictor: Predictor, vehicles: list[Vehicle]) -> list[dict[str, Any]]:
    """Returns each vehicle's answers, from the mean of its views' unit-length features."""
    if not (crops := [vehicle.good_crops() for vehicle in vehicles]):
        return []
    records = iter(predictor.predict(crops, detect=False, features=True))
    views = [[next(records)["cars"][0] for _ in own] for own in crops]
    means = [unit_length(np.array([view["features"] for view in own])).mean(0) for own in views]
    cars = predictor.classify(means)
    for car, (best, *_) in zip(cars, views, strict=True):
        # Features alone cannot tell that a picture is gray, or run another backbone for the color.
        pooled_color = car.pop("color", None)
        if best.get("color"):
            car["color"] = pooled_color or best["color"]
    return cars
