"""A part-based run at work: its own detectors find one object in each photo, and its parts."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from carjax.inference.inputs import Cars, Photo, Photos, each_photo, find_cars, upright
from carjax.inference.recognizer import Recognizer
from carjax.inference.saved import SavedModel
from carjax.models.backbone import COMPILER_OPTIONS
from carjax.parts.finder import PartFinder
from carjax.parts.selective_search import selective_search
from carjax.threads import core_count, map_ahead


class PartRecognizer(Recognizer):
    def __init__(self, models: Sequence[SavedModel], finder: PartFinder) -> None:
        super().__init__(models, detector="")
        self.finder = finder

    def stream(self, photos: Photos, detect: bool = True) -> Iterator[dict[str, Any]]:
        return map_ahead(partial(self._record, detect=detect), each_photo(photos), core_count())

    def stream_features(self, photos: Photos, detect: bool = True) -> Iterator[tuple[Any, Any]]:
        find = partial(self._find, detect=detect)
        for found, _, features in map_ahead(find, each_photo(photos), core_count()):
            yield found.image, found.error or features

    def feature_count(self) -> int:
        return self.finder.feature_count()

    def _record(self, photo: Photo, detect: bool) -> dict[str, Any]:
        found, car, features = self._find(photo, detect)
        if found.error:
            return {"image": found.image, "error": found.error}
        (answer, _), *others = self._answerers
        car |= answer(features)
        for answer, place in others:
            embedder = self.embedders[place]
            car |= answer(embedder([embedder.cropper.from_image(upright(photo), car["box"])])[0])
        return {"image": found.image, "cars": [car]}

    def _find(self, photo: Photo, detect: bool) -> tuple[Cars, dict[str, Any], Any]:
        found = find_cars(photo, [self.finder.backbone.cropper(0)], None)
        if found.error:
            return found, {}, None
        pixels, extent = found.crops[0][0], np.tile(found.boxes[0][2:], 2)
        proposals = None if self.finder.proposals == "learned" else selective_search(pixels)[None]
        box = np.full((1, 4), np.nan) if detect else np.array([[0.0, 0, 1, 1]])
        (boxes, scores), features = jax.device_get(self._describe(pixels[None], proposals, box))
        regions = [
            {"name": name, "box": (shares * extent).round(1).tolist(), "score": round(score, 4)}
            for name, shares, score in zip(
                self.finder.kinds, boxes[0], scores[0].tolist(), strict=True
            )
            if not np.isnan(score)
        ]
        score = {"detection_score": regions[0]["score"]} if detect else {}
        car = {"box": regions[0]["box"], **score, "parts": regions[1:]}
        return found, car, self.finder.weighted(features[0])

    @cached_property
    def _describe(self) -> Any:
        stages = self.finder.backbone.for_inference(self.model.variables.backbone)
        describe = jax.jit(self.finder.describe, compiler_options=COMPILER_OPTIONS)
        return partial(describe, *jax.device_put((stages, self.model.parts)))
