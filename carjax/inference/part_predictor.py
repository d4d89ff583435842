"""A part-based run at work: its own detectors find one object in each photo, and its parts."""

from functools import cached_property

import numpy as np

from carjax.errors import CarjaxError
from carjax.inference.inputs import Scene
from carjax.inference.monochrome import is_monochrome
from carjax.inference.predictor import Predictor
from carjax.models.forward import Batched, on_cpu
from carjax.models.saved import SavedModel
from carjax.parts.model import PartModel
from carjax.parts.selective_search import selective_search


class PartPredictor(Predictor):
    """Detection and embedding are one pass here, over the whole photo."""

    def __init__(self, model: SavedModel, color_model: SavedModel | None, closed_set: bool) -> None:
        super().__init__(model, color_model, closed_set=closed_set)
        self.parts, weights = PartModel.from_saved(model)
        stages = self.parts.backbone.for_inference(model.variables.backbone)
        describe = Batched(
            lambda params, batch: self.parts.describe(*params, *batch), 1 if on_cpu() else 16
        )
        self._describe = describe.bind((stages, weights))

    @cached_property
    def feature_count(self) -> int:
        return self.parts.feature_count()

    def _locate(self, scenes: list[Scene], detect: bool) -> None:
        searched = [detect and scene.boxes is None for scene in scenes]
        super()._locate(scenes, detect=False)
        rows = []
        for scene, searches in zip(scenes, searched, strict=True):
            if scene.error or scene.boxes is None or not len(scene.boxes):
                continue
            if len(scene.boxes) > 1:
                raise CarjaxError("A part-based model takes one box for each photo.")
            with scene.noting_errors():
                box = scene.boxes[0] / (scene.photo.size * 2) * (np.nan if searches else 1)
                crop = scene.photo.crop(self.parts.backbone.cropper(0))
                scene.is_monochrome = self._answers_color and is_monochrome(scene.photo, crop)
                rows.append((scene, crop, box))
        if not rows:
            return
        found, pixels, given = zip(*rows, strict=True)
        learned = self.parts.proposals == "learned"
        proposals = None if learned else np.stack(list(map(selective_search, pixels)))
        (boxes, scores), features = self._describe((np.stack(pixels), proposals, np.stack(given)))
        for n, scene in enumerate(found):
            in_pixels = (boxes[n].astype(float) * (scene.photo.size * 2)).round(1)
            scene.boxes, scene.features = in_pixels[:1], self.parts.weighted(features[n : n + 1])
            scene.scores = scores[n, :1] if np.isnan(given[n]).any() else None
            parts = zip(
                self.parts.names, in_pixels[1:].tolist(), scores[n, 1:].tolist(), strict=True
            )
            scene.details["parts"] = [
                {"name": name, "box": box, "score": round(score, 4)}
                for name, box, score in parts
                if not np.isnan(score)
            ]

    def _embed(
        self,
        scenes: list[Scene],
        detect: bool,
        largest_only: bool = False,
        min_size: float = 0,
        every_car: bool = True,
        cascade: bool = False,
    ) -> None:
        self._locate(scenes, detect)
        for scene in scenes:
            scene.drop_small_cars(min_size)
