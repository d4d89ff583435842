"""Finds the boxes of a drawn car's parts, and writes them in COCO's format."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from carjax.synthetic.body import GLASS
from carjax.synthetic.mesh import PAINT, Color, Layer, Mesh
from carjax.synthetic.render import SUPERSAMPLING, Camera
from carjax.synthetic.trim import HEADLIGHT, TAILLIGHT

Boxes = dict[str, list[float]]

BUMPER_HEIGHT = 0.21
# A face that is turned further away than this cosine shows too little to count.
MIN_FACING_COSINE = 0.15


def part_boxes(car: Mesh, camera: Camera) -> Boxes:
    """Returns x1, y1, x2, y2 for each part that faces the camera."""
    to_eye = camera.eye - car.centers
    facing = np.vecdot(car.normals, to_eye) > MIN_FACING_COSINE * np.linalg.norm(to_eye, axis=1)
    pixels, boxes = camera.project(car.points) / SUPERSAMPLING, {}
    for name, faces in _faces_of_parts(car).items():
        hidden_by_cabin = name == "hood" and camera.eye[0] < 0
        if len(seen := pixels[np.repeat(faces & facing, car.sizes)]) and not hidden_by_cabin:
            boxes[name] = np.concatenate([seen.min(0), seen.max(0)]).round(1).tolist()
    return boxes


def _faces_of_parts(car: Mesh) -> dict[str, np.ndarray]:
    """Returns a mask [face] for each part."""

    def colored(color: Color) -> np.ndarray:
        return (car.colors == color).all(1)

    (x, y, _), (forward, _, upward) = car.centers.T, car.normals.T
    body, heights = car.layers == Layer.BODY, car.points[:, 2]
    floor = np.minimum.reduceat(heights, car.starts)[colored(PAINT)].min()
    low = body & (np.maximum.reduceat(heights, car.starts) < floor + BUMPER_HEIGHT)
    parts = {"hood": body & colored(PAINT) & (upward > 0.5) & (x > x[colored(GLASS)].max())}
    for end, ahead, lamp in (("front", 1, HEADLIGHT), ("back", -1, TAILLIGHT)):
        parts[f"{end}_bumper"] = low & (ahead * forward > 0.99)
        parts[f"{end}_glass"] = colored(GLASS) & (ahead * forward > 0.3)
        parts[f"{end}_left_light"] = colored(lamp) & (y > 0.1)
        parts[f"{end}_right_light"] = colored(lamp) & (y < -0.1)
    return parts


@dataclass
class CocoFile:
    """Collects photos and their boxes, and writes them as COCO JSON."""

    images: list[dict[str, Any]] = field(default_factory=list)
    annotations: list[dict[str, Any]] = field(default_factory=list)
    categories: dict[str, int] = field(default_factory=dict)

    def add(self, image: dict[str, Any], boxes: Boxes) -> None:
        self.images.append({"id": len(self.images), **image})
        for name, (x1, y1, x2, y2) in boxes.items():
            category = self.categories.setdefault(name, len(self.categories))
            places = {"id": len(self.annotations), "image_id": len(self.images) - 1}
            bbox = [x1, y1, round(x2 - x1, 1), round(y2 - y1, 1)]
            self.annotations.append(places | {"category_id": category, "bbox": bbox})

    def write(self, path: Path) -> None:
        categories = [{"id": number, "name": name} for name, number in self.categories.items()]
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(vars(self) | {"categories": categories}), "utf-8")
