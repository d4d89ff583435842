"""A loaded model: three batched stages (detect, embed, classify), and the calls built on them."""

import threading
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from carjax.config.defaults import DEFAULT_DETECTOR
from carjax.data.photo import Photo, PhotoLike, is_photo
from carjax.errors import CarjaxError
from carjax.inference import whole_photos
from carjax.inference.answers import Classifier
from carjax.inference.embedder import Embedder
from carjax.inference.groups import map_groups
from carjax.inference.inputs import NO_CAR, Photos, Scene, clip_boxes, each_scene
from carjax.inference.monochrome import is_monochrome
from carjax.inference.search import Gallery
from carjax.models.boxes import area
from carjax.models.detector import Detections, Detector
from carjax.models.network import unit_length
from carjax.models.saved import SavedModel
from carjax.verification.verifier import Verifier


class Predictor:
    """`photos` may be one photo, a folder, or a list or stream of either.

    With `detect=False`, each whole photo is taken as the car. With `boxes`, those are the cars:
    x1, y1, x2, y2 in pixels, as [car, 4] for one photo, or as a list of such for several.
    """

    def __init__(
        self,
        model: SavedModel,
        color_model: SavedModel | None = None,
        detector: str = DEFAULT_DETECTOR,
        precision: str | None = None,
        closed_set: bool = False,
    ) -> None:
        self.model, self.embedder = model, Embedder.of(model)
        self.classifier = Classifier(model, closed_set)
        self._detector_settings = detector, "float32" if precision == "float32" else "auto"
        self._lock = threading.Lock()
        self._color = Predictor(color_model) if color_model else None
        # A color run on the same frozen backbone needs no forward pass of its own.
        self._color_shares_features = bool(
            self._color and not model.parts and self._color.embedder.key == self.embedder.key
        )
        self._answers_color = "color" in self.classifier.heads or self._color is not None

    def detect(self, photos: Photos, wide: bool = False) -> Any:
        """Returns one photo's `Detections`, which has `boxes` and `scores`, or a list of them.

        `wide` skips the detector's coarse pass, which is for close-ups of a car.
        """

        def run(scenes: list[Scene]) -> None:
            for scene in scenes:
                scene.is_wide = wide
            self._locate(scenes, detect=True)

        found = []
        for scene in map_groups(run, each_scene(photos), detect=True):
            scene.raise_error()
            found.append(Detections(scene.boxes, scene.scores))
        return found[0] if is_photo(photos) else found

    def embed(self, photos: Photos, detect: bool = True, boxes: Any = None) -> np.ndarray:
        """Returns the backbone's features: a row for each photo's largest car, or for each box."""
        rows: list[np.ndarray] = []
        for scene in self.stream_features(photos, detect, boxes):
            scene.raise_error()
            rows.extend(scene.features)
        return np.array(rows) if rows else np.empty((0, self.feature_count), np.float32)

    def classify(self, features: Any, probabilities: bool = False) -> list[dict[str, Any]]:
        """Returns the answers for each row of features, as `predict` gives them for a car."""
        features = np.array(features, np.float32, ndmin=2)
        if features.shape[1:] != (self.feature_count,) or not np.isfinite(features).all():
            raise CarjaxError(
                f"classify takes finite rows of {self.feature_count} features, as `embed` gives."
            )
        return self._classify(features, probabilities)

    def predict(
        self,
        photos: Photos,
        detect: bool = True,
        *,
        boxes: Any = None,
        features: bool = False,
        probabilities: bool = False,
        largest: bool = False,
        min_size: float = 0,
    ) -> Any:
        """Returns `{"image": ..., "cars": [...]}` for one photo, or a list of such for several.

        One bad photo raises. Among several, it gives `{"image": ..., "error": ...}`.

        Args:
          features: adds each car's `features`.
          probabilities: adds each car's `probabilities`, in the order of `class_names`.
          largest: keeps only each photo's largest car.
          min_size: leaves out cars whose box is narrower or lower than this many pixels.
        """
        records = list(
            self.stream(
                photos,
                detect,
                boxes=boxes,
                features=features,
                probabilities=probabilities,
                largest=largest,
                min_size=min_size,
            )
        )
        if not is_photo(photos):
            return records
        Scene(photos, error=records[0].get("error")).raise_error()
        return records[0]

    def stream(
        self,
        photos: Photos,
        detect: bool = True,
        *,
        boxes: Any = None,
        features: bool = False,
        probabilities: bool = False,
        largest: bool = False,
        min_size: float = 0,
    ) -> Iterator[dict[str, Any]]:
        """As `predict`, but yields a record at a time, in constant memory."""

        def run(scenes: list[Scene]) -> None:
            every_car = features or probabilities or self._color is not None
            self._embed(scenes, detect, largest, min_size, every_car, cascade=not features)
            self._answer([scene for scene in scenes if not scene.error], features, probabilities)

        for scene in map_groups(run, each_scene(photos, boxes), detect and boxes is None):
            yield {"image": scene.name} | (
                {"error": scene.error} if scene.error else {"cars": scene.cars}
            )

    def stream_features(
        self, photos: Photos, detect: bool = True, boxes: Any = None
    ) -> Iterator[Scene]:
        """As `embed`, but yields each photo's `features`, or its `error`, and raises none."""

        def run(scenes: list[Scene]) -> None:
            self._embed(scenes, detect, largest_only=boxes is None)

        for scene in map_groups(run, each_scene(photos, boxes), detect and boxes is None):
            if boxes is None and not len(scene.features):
                scene.error = scene.error or NO_CAR
            yield scene

    def verify(
        self,
        first: PhotoLike,
        second: PhotoLike,
        detect: bool = True,
        false_accept_rate: float | None = None,
    ) -> dict[str, Any]:
        """Tells whether the largest cars of two photos are of one model."""
        threshold = self.verifier.calibrator.threshold_at(false_accept_rate)
        if not (is_photo(first) and is_photo(second)):
            raise CarjaxError("verify compares two photos. For a folder, use search.")
        return self.verify_features(self.embed([first, second], detect), threshold)

    def verify_features(self, pair: np.ndarray, threshold: float) -> dict[str, Any]:
        """As `verify`, given [2, feature] and the log-likelihood ratio that decides."""
        projected = self.verifier.project(unit_length(pair))
        return self.verifier.verdict(float(self.verifier.compact.score(*projected)), threshold)

    def gallery(self, photos: Photos, detect: bool = True) -> Gallery:
        """Indexes files for `search`. Only new or changed ones are embedded."""
        verifier, located = self.verifier, None
        if detect:
            located = self.detector.key, whole_photos.dependencies(self.model)
        dependencies = self.embedder.key, located
        return Gallery.index(
            photos, lambda p: self.stream_features(p, detect), verifier, dependencies
        )

    def search(
        self,
        photo: PhotoLike,
        gallery: Gallery | Photos,
        detect: bool = True,
        top: int = 10,
        false_accept_rate: float | None = None,
    ) -> list[dict[str, Any]]:
        """Returns the gallery's photos that most likely show the same model, the best first."""
        threshold = self.verifier.calibrator.threshold_at(false_accept_rate)
        if top < 1 or not is_photo(photo):
            raise CarjaxError("search takes one photo, and a top of at least 1.")
        features = self.embed(photo, detect)
        gallery = gallery if isinstance(gallery, Gallery) else self.gallery(gallery, detect)
        return self.search_features(features, gallery, top, threshold)

    def search_features(
        self, features: np.ndarray, gallery: Gallery, top: int, threshold: float
    ) -> list[dict[str, Any]]:
        """As `search`, given [1, feature] and the log-likelihood ratio that decides."""
        matches = gallery.best(self.verifier.project(unit_length(features))[0], top)
        return [{"image": image} | self.verifier.verdict(llr, threshold) for image, llr in matches]

    @property
    def heads(self) -> list[Any]:
        """The model's heads, and then any color run's."""
        return [*self.classifier.heads.values(), *(self._color.heads if self._color else ())]

    @property
    def class_names(self) -> dict[str, list[str]]:
        """For each answer that is a class, the names of all its classes in order."""
        return self.classifier.class_names | (self._color.class_names if self._color else {})

    @cached_property
    def feature_count(self) -> int:
        return self.embedder.backbone.feature_count(self.embedder.weights)

    @property
    def verifier(self) -> Verifier:
        if self.model.verifier is None:
            raise CarjaxError(f"This model has no verifier: {self.model.why_no_verifier}.")
        return self.model.verifier

    @cached_property
    def detector(self) -> Detector:
        return Detector(*self._detector_settings)

    def _locate(self, scenes: list[Scene], detect: bool) -> None:
        """Opens each photo and gives it boxes: the caller's, the detector's, or the whole photo."""
        unlocated, pixels = [], []
        for scene in scenes:
            with scene.noting_errors():
                scene.photo = photo = Photo.open(scene.given)
                if scene.boxes is not None:
                    scene.boxes = clip_boxes(scene.boxes, photo.size)
                elif detect:
                    pixels.append(Detector.resize(photo, coarse=not scene.is_wide))
                    unlocated.append(scene)
                else:
                    scene.boxes = np.array([[0, 0, *photo.size]])
        if unlocated:
            with self._lock:  # So that only one thread loads the detector.
                detector = self.detector
            found = detector([scene.photo for scene in unlocated], pixels)
            for scene, (boxes, scores) in zip(unlocated, found, strict=True):
                scene.boxes, scene.scores = boxes.astype(float).round(1), scores

    def _embed(
        self,
        scenes: list[Scene],
        detect: bool,
        largest_only: bool = False,
        min_size: float = 0,
        every_car: bool = True,
        cascade: bool = False,
    ) -> None:
        """Gives each photo its cars' boxes and features. Without `every_car`, only the nameable.

        With `cascade`, the features serve only for answers, and the model may make coarse ones.
        """
        self._locate(scenes, detect)
        views = []
        for scene in scenes:
            had_cars = not scene.error and len(scene.boxes) > 0
            scene.drop_small_cars(min_size)
            if not scene.error:
                if largest_only and scene.scores is None:  # The detector's come largest first.
                    scene.boxes = scene.boxes[np.argsort(-area(scene.boxes))]
                detected = scene.scores is not None and whole_photos.was_trained_on_them(self.model)
                detected &= len(scene.boxes) > 0 or not had_cars  # A dropped car must stay so.
                boxes = whole_photos.views(scene) if detected else scene.boxes
                if not (every_car or largest_only):
                    scene.set_aside_last_cars(self.classifier.is_too_small)
                views.append((scene, boxes[: len(boxes) - len(scene.unnamed)], detected))
        self._embed_boxes(
            [
                (scene, boxes[: 1 + detected] if largest_only else boxes)
                for scene, boxes, detected in views
            ],
            cascade,
        )
        for scene, boxes, detected in views:
            if detected and not scene.error:
                whole_photos.choose(scene, self.classifier, self.model, boxes)
                scene.drop_small_cars(min_size)
            if largest_only:
                scene.boxes, scene.features = scene.boxes[:1], scene.features[:1]

    def _embed_boxes(self, views: list[tuple[Scene, Any]], cascade: bool) -> None:
        """Sets each scene's features to those of the boxes beside it, all in one batched pass."""
        crops: list[np.ndarray] = []
        spans = []
        for scene, boxes in views:
            with scene.noting_errors():
                own = [scene.photo.crop(self.embedder.cropper, box) for box in boxes]
                spans.append((scene, slice(len(crops), len(crops) + len(own))))
                crops += own
                if own and self._answers_color:
                    scene.is_monochrome = is_monochrome(scene.photo, own[0])
            if self._color is None or self._color_shares_features:
                scene.photo = None  # The next photo then reuses its memory, which is faster.
        features = self._features(np.stack(crops), cascade) if crops else np.empty((0, 0), "f4")
        for scene, span in spans:
            scene.features = features[span]

    def _features(self, crops: np.ndarray, cascade: bool) -> np.ndarray:
        threshold = self.model.cascade if cascade else 0
        with self._lock:  # So that only one thread prepares the weights.
            first, full = self.embedder.cascade if threshold else (self.embedder.forward, None)
        features = first(crops)
        if full is not None:
            doubts = self.classifier.is_doubtful(features, threshold)
            if self._color and self._color_shares_features:
                doubts |= self._color.classifier.is_doubtful(features, threshold)
            if doubts.any():
                features[doubts] = full(crops[doubts])
        return features

    def _answer(self, scenes: list[Scene], features: bool, probabilities: bool) -> None:
        """Fills in each scene's cars, with one batched pass of the heads."""
        scenes = [scene for scene in scenes if len(scene.features)]
        if not scenes:
            return
        rows = np.concatenate([scene.features for scene in scenes])
        answers = self._classify(rows, probabilities)
        if self._color and not self._color_shares_features:
            copies = [Scene(scene.photo, scene.boxes) for scene in scenes]
            self._color._embed(copies, detect=False)
            colors = self._color._classify(
                np.concatenate([c.features for c in copies]), probabilities
            )
            answers = list(map(_merged, answers, colors))
        remaining = iter(answers)
        for scene in scenes:
            for n, (box, row) in enumerate(zip(scene.boxes, scene.features, strict=True)):
                car = scene.located(n) | scene.details | next(remaining)
                car |= {"features": row} if features else {}
                if self.classifier.is_too_small(box):
                    car["level"] = None
                if scene.is_monochrome:
                    car.pop("color", None)
                    car.get("probabilities", {}).pop("color", None)
                scene.cars.append(car)
            scene.cars += [car | self.classifier.no_answers() for car in scene.unnamed]

    def _classify(self, features: np.ndarray, probabilities: bool) -> list[dict[str, Any]]:
        cars = self.classifier(features, probabilities)
        if self._color and self._color_shares_features:
            return list(map(_merged, cars, self._color.classifier(features, probabilities)))
        return cars


def _merged(car: dict[str, Any], color: dict[str, Any]) -> dict[str, Any]:
    if "probabilities" in color:
        color["probabilities"] = car.get("probabilities", {}) | color["probabilities"]
    return car | color
