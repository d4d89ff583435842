"""A loaded model: predict, verify, search and embed, on paths, PIL images or arrays."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from carjax.errors import CarjaxError
from carjax.inference.answers import Answerer
from carjax.inference.embedder import Embedder, embed_cars, embed_largest
from carjax.inference.gallery import Gallery
from carjax.inference.inputs import Photo, Photos, is_one_photo
from carjax.inference.saved import SavedModel
from carjax.inference.verifier import Verifier
from carjax.models.detector import Detector


class Recognizer:
    """With `detect=False`, each method takes the whole photo as the car."""

    def __init__(self, models: Sequence[SavedModel], detector: str, exact: bool = False) -> None:
        self.model = models[0]
        self._detector_settings = detector, "float32" if exact else "auto"
        self.embedders: list[Embedder] = []
        self._answerers = [(Answerer(model), self._embedder_for(model)) for model in models]

    def predict(self, photos: Photos, detect: bool = True) -> Any:
        """For one photo, `{"image": ..., "cars": [...]}`. For several or a folder, a list of them.

        One bad photo raises. Among several, it gives `{"image": ..., "error": ...}`.
        """
        records = list(self.stream(photos, detect))
        if not is_one_photo(photos):
            return records
        if "error" in records[0]:
            raise CarjaxError(f"{records[0]['image'] or 'The photo'}: {records[0]['error']}")
        return records[0]

    def stream(self, photos: Photos, detect: bool = True) -> Iterator[dict[str, Any]]:
        """As `predict`, a record at a time, in constant memory."""
        for cars, features in embed_cars(photos, self.embedders, self.detector(detect)):
            if cars.error:
                yield {"image": cars.image, "error": cars.error}
                continue
            described: list[dict[str, Any]] = [{"box": box} for box in cars.boxes]
            for car, score in zip(described, cars.scores, strict=False):
                car["detection_score"] = round(score, 4)
            for car, by_embedder in zip(described, features, strict=True):
                for answer, place in self._answerers:
                    car |= answer(by_embedder[place])
            yield {"image": cars.image, "cars": described}

    def answer_names(self) -> list[str]:
        """The keys that a car can have answers under, attributes included."""
        return list(dict.fromkeys(name for answer, _ in self._answerers for name in answer.names()))

    def part_names(self) -> list[str]:
        return list(self.model.finder.names) if self.model.finder else []

    def embed(self, photos: Photos, detect: bool = True) -> np.ndarray:
        """The backbone's pooled features of each photo's largest car, a row a photo."""
        rows = []
        for image, found in self.stream_features(photos, detect):
            if isinstance(found, str):
                raise CarjaxError(f"{image or 'The photo'}: {found}")
            rows.append(found)
        return np.array(rows)

    def stream_features(self, photos: Photos, detect: bool = True) -> Iterator[tuple[Any, Any]]:
        """Each photo's path, and its features or the reason why there are none."""
        return embed_largest(photos, self.embedders[0], self.detector(detect))

    def feature_count(self) -> int:
        return self.model.network.backbone.feature_count(self.model.variables.backbone)

    def verify(
        self,
        first: Photo,
        second: Photo,
        detect: bool = True,
        false_accept_rate: float | None = None,
    ) -> dict[str, Any]:
        """Whether the largest cars of two photos are of one model."""
        threshold = self.matcher.decision.threshold_at(false_accept_rate)
        if not (is_one_photo(first) and is_one_photo(second)):
            raise CarjaxError("verify compares two photos. For a folder, use search.")
        projected = self.matcher.project(self.embed([first, second], detect))
        return self.matcher.judge(self.matcher.score(*projected), threshold)

    def gallery(self, photos: Photos, detect: bool = True) -> Gallery:
        """Indexes files for `search`, embedding only the new or changed ones."""
        matcher = self.matcher  # A model without a verifier is refused before any photo is read.
        return Gallery.index(photos, self.embedders[0], self.detector(detect), matcher)

    def search(
        self,
        photo: Photo,
        gallery: Gallery | Photos,
        detect: bool = True,
        top: int = 10,
        false_accept_rate: float | None = None,
    ) -> list[dict[str, Any]]:
        """The gallery's photos that are likeliest to show the same model, the best first."""
        threshold = self.matcher.decision.threshold_at(false_accept_rate)
        if top < 1 or not is_one_photo(photo):
            raise CarjaxError("search takes one photo, and a top of at least 1.")
        query = self.matcher.project(self.embed(photo, detect))[0]
        gallery = gallery if isinstance(gallery, Gallery) else self.gallery(gallery, detect)
        return [
            {"image": image} | self.matcher.judge(llr, threshold)
            for image, llr in gallery.best(query, top)
        ]

    @cached_property
    def matcher(self) -> Verifier:
        return Verifier.of(self.model)

    def detector(self, detect: bool) -> Detector | None:
        return self._detector if detect else None

    @cached_property
    def _detector(self) -> Detector:
        return Detector(*self._detector_settings)

    def _embedder_for(self, model: SavedModel) -> int:
        """Models that share a backbone share its forward pass."""
        new = Embedder(model.network.backbone, model.variables.backbone, model.margin)
        for place, embedder in enumerate(self.embedders):
            if embedder.key == new.key:
                return place
        self.embedders.append(new)
        return len(self.embedders) - 1
