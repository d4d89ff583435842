"""Detection for a model that was trained on whole photos or on ready-made crops.

Such a model is at its best on a whole photo of one car, and needs crops only in a wider scene.
"""

import sys
from typing import Any

import numpy as np

from carjax.inference.answers import Classifier
from carjax.inference.inputs import Scene
from carjax.models.boxes import area, intersection_area
from carjax.models.saved import SavedModel

# A car that covers this fraction of its photo is what the photo shows.
FILLS_THE_PHOTO = 0.5
# The whole photo can stand for a smaller car only if that is this many times the next one's size.
DOMINANCE = 3
# In a photo that one car fills, another counts only if less than this lies in that car's box.
INSIDE = 0.5


def was_trained_on_them(model: SavedModel) -> bool:
    return model.trained_on.get("whole_photos", model.trained_on.get("crop") == "none")


def dependencies(model: SavedModel) -> Any:
    """Returns what the choice of view depends on, for a `cache_key`."""
    if not was_trained_on_them(model):
        return None
    return sys.modules[__name__], model.variables._replace(backbone={}), model.unfamiliar_below


def views(scene: Scene) -> np.ndarray:
    """Returns the regions to embed: the cars' boxes, and the whole photo where it may be better."""
    whole, areas = np.array([[0, 0, *scene.photo.size]], float), area(scene.boxes)
    if len(areas) and areas[0] >= FILLS_THE_PHOTO * area(whole)[0]:
        kept = intersection_area(scene.boxes, scene.boxes[0]) < INSIDE * areas
        kept[0] = True
        scene.boxes, scene.scores = scene.boxes[kept], scene.scores[kept]
        return np.concatenate([whole, scene.boxes[1:]])
    is_dominant = len(areas) < 2 or areas[0] >= DOMINANCE * areas[1]
    return np.concatenate([whole, scene.boxes]) if is_dominant else scene.boxes


def choose(scene: Scene, classifier: Classifier, model: SavedModel, views: np.ndarray) -> None:
    """Where `views` added the whole photo, keeps it or the largest car's crop, not both."""
    if len(views) == len(scene.boxes):
        return
    scores = classifier.max_logits(scene.features[:2])
    if len(scene.boxes):
        scene.features = np.delete(scene.features, 1 if scores[0] >= scores[1] else 0, axis=0)
    elif model.unfamiliar_below is not None and scores[0] >= model.unfamiliar_below:
        # The detector misses some tight crops, which the model itself knows.
        scene.boxes, scene.scores = views, None
    else:
        scene.features = scene.features[:0]
