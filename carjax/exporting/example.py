"""python example.py PHOTO...: names the cars in photos, with the ONNX files in this folder.

It needs only: pip install onnxruntime numpy pillow
"""

import functools
import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

FOLDER = Path(__file__).parent
WHOLE = np.array([0.0, 0, 1, 1])  # Boxes are x1, y1, x2, y2, in fractions of the photo.


@functools.cache
def read(file: str) -> dict:
    return json.loads((FOLDER / file).read_bytes())


@functools.cache
def session(file: str) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(FOLDER / file)


def run(file: str, **inputs: np.ndarray) -> dict[str, np.ndarray]:
    names = [output.name for output in session(file).get_outputs()]
    return dict(zip(names, session(file).run(names, inputs), strict=True))


def area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)


def resize(photo: Image.Image, box: np.ndarray, size: tuple, interpolation: str) -> np.ndarray:
    """Resizes a region as carjax does, which first shrinks a large photo by 2, 4 or 8."""
    surplus = max(((box[2:] - box[:2]) * photo.size / size).min(), 1)
    most = min(side // np.ceil(side / surplus) for side in photo.size)
    factor = max(n for n in (1, 2, 4, 8) if n <= most)
    region = tuple(box * (photo.size * 2) / factor)
    return np.asarray(
        photo.reduce(factor).resize(size, Image.Resampling[interpolation.upper()], region)
    )


def detect(photo: Image.Image) -> np.ndarray:
    """Returns the cars' boxes, the largest first."""
    if not (rule := read("export.json")["detector"]):
        return WHOLE[None]
    file, (height, width) = min(
        rule["shapes"].items(),
        key=lambda item: abs(np.log(item[1][1] / item[1][0] * photo.height / photo.width)),
    )
    outputs = run(file, pixels=resize(photo, WHOLE, (width, height), "bilinear")[None])
    boxes, scores = outputs["boxes"][0], outputs["scores"][0]
    is_tight = area(boxes) >= rule["tight_crop_area"]
    is_car = scores >= np.where(is_tight, rule["tight_crop_score"], rule["min_score"])
    kept = np.empty((0, 4))
    for box in boxes[is_car][np.argsort(-scores[is_car])]:
        shared = area(np.hstack([kept[:, :2].clip(min=box[:2]), kept[:, 2:].clip(max=box[2:])]))
        is_nested = shared >= rule["nested_fraction"] * np.minimum(area(kept), area(box))
        limit = np.where(is_nested, rule["nested_iou"], rule["same_iou"])
        if area(box) > 0 and (shared < limit * (area(kept) + area(box) - shared)).all():
            kept = np.vstack([kept, box])
    return kept[np.argsort(-area(kept))]


def crop(photo: Image.Image, box: np.ndarray) -> np.ndarray:
    """Returns the model's input for a box."""
    rule = read("export.json")["crop"]
    margin = rule["margin"] * (box[2:] - box[:2])
    region = np.hstack([box[:2] - margin, box[2:] + margin]).clip(0, 1)
    if rule["whole_photo_from"] and area(box) >= rule["whole_photo_from"]:
        region = WHOLE
    return resize(photo, region, (rule["size"],) * 2, rule["interpolation"])


def predict(path: str) -> list[dict]:
    """Returns each car's box in pixels, and its answers with their probabilities."""
    photo, cars = ImageOps.exif_transpose(Image.open(path)).convert("RGB"), []
    for box in detect(photo):
        outputs = run("model.onnx", pixels=crop(photo, box)[None])
        car = {"box": (box * (photo.size * 2)).round(1).tolist()}
        for name, labels in read("labels.json").items():
            probabilities = outputs[name][0]
            answer = outputs.get(f"{name}/answer", [probabilities.argmax()])[0]
            if answer >= 0:
                car[name] = {"label": labels[answer], "probability": float(probabilities[answer])}
        for name, values in outputs.items():  # The measures, and `familiarity`.
            if values.ndim == 1 and "/" not in name:
                car[name] = float(values[0])
        cars.append(car)
    return cars


if __name__ == "__main__":
    for path in sys.argv[1:] or sys.exit(__doc__):
        print(json.dumps({"image": path, "cars": predict(path)}))
