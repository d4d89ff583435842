"""Finds the cars, vans and trucks in a photo."""

import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from carjax import trace_cache
from carjax.data.photo import Photo
from carjax.errors import CarjaxError
from carjax.feature_store import cache_key
from carjax.models import detr
from carjax.models.backbone import DECODING
from carjax.models.boxes import area, intersection_area, iou
from carjax.models.forward import COMPILER_OPTIONS, Batched, on_cpu
from carjax.models.hub import fetch, fetch_weights
from carjax.models.layers import cast_kernels
from carjax.models.precision import resolve_precision
from carjax.models.registry import IMAGENET
from carjax.models.torch_weights import read_torch_weights
from carjax.storage import read_json

OFFLINE_ADVICE = "name a local folder with the detector's files, or pass --no-detect"
# COCO has no vans. It files them under all three of these.
VEHICLES = ("car", "truck", "bus")
# A photo is squashed to the nearest of a few heights and widths, each compiled only once.
SHAPES = np.array([(640, 480), (544, 544), (448, 672), (352, 832)])
# The shapes of a first pass, with 40% of the pixels. At half the side, the boxes are less exact.
COARSE_SHAPES = np.array([(416, 320), (352, 352), (288, 448), (224, 544)])
MIN_SCORE = 0.7
# The first pass is enough if a car covers this much of the photo, and no other is in doubt: a box
# with nearly the score of a car, and whose longer side is this fraction of the photo's.
CLOSE_UP_AREA, DOUBTFUL_SCORE, DOUBTFUL_SIDE = 0.25, 0.6, 0.1
# DETR doubts a car that has no scene around it, so a box over most of the photo needs less.
TIGHT_CROP_SCORE, TIGHT_CROP_AREA = 0.2, 0.6
# A box repeats another if they overlap this much, or less but with one nearly inside the other.
SAME_IOU, NESTED_IOU, NESTED_FRACTION = 0.7, 0.4, 0.95
# This keeps a pass's working memory under 32 MB. Above that, Linux hands it out anew each time.
LOW_MEMORY = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
ACCELERATOR_BATCH_SIZE = 16


class Detections(NamedTuple):
    """The cars of one photo, the largest first."""

    boxes: np.ndarray  # [car, 4]: x1, y1, x2, y2, in pixels of the upright photo.
    scores: np.ndarray


class Detector:
    """A DETR from the Hub or a folder, reduced to its vehicle classes."""

    def __init__(self, name: str, precision: str = "auto") -> None:
        config = read_json(fetch(name, "config.json", OFFLINE_ADVICE))
        if config.get("model_type") != "detr" or config.get("dilation"):
            raise CarjaxError(f"{name} is not a plain DETR, the one kind of detector carjax has.")
        labels = config["id2label"]
        size = detr.DetrSize(
            width=config["d_model"],
            hidden=config["encoder_ffn_dim"],
            heads=config["encoder_attention_heads"],
            layers=config["encoder_layers"],
            queries=config["num_queries"],
            classes=len(labels),
        )
        self.network = detr.Detr(size, resolve_precision(precision, gains_on_cpu=True))
        self.vehicles = [int(n) for n, label in labels.items() if label in VEHICLES]
        self._files = fetch_weights(name, OFFLINE_ADVICE)
        description = size, self.network.precision, self.vehicles
        shapes = trace_cache.cached(("shapes", description), self._weight_shapes)
        weights = read_torch_weights(self._files, shapes, detr.CHECKPOINT_NAMES, "")
        self.weights = jax.device_put(cast_kernels(weights, self.network.precision))
        self.batch_size = 1 if on_cpu() else ACCELERATOR_BATCH_SIZE
        options = COMPILER_OPTIONS | LOW_MEMORY
        forward = Batched(
            self._forward, self.batch_size, compiler_options=options, network=description
        )
        self.forward = forward.bind(self.weights)

    @cached_property
    def key(self) -> str:
        pixels = jax.ShapeDtypeStruct((1, *SHAPES[0], 3), np.uint8)
        program = jax.jit(self._forward).lower(self.weights, pixels)
        return cache_key(program, self._files, sys.modules[__name__], DECODING)

    @staticmethod
    def resize(photo: Photo, coarse: bool = True) -> np.ndarray:
        """Returns the photo's pixels at the nearest of the first or the second pass's shapes."""
        shapes, (width, height) = COARSE_SHAPES if coarse else SHAPES, photo.size
        nearest = abs(np.log(shapes[:, 1] / shapes[:, 0] * height / width)).argmin()
        return photo.resized(*shapes[nearest, ::-1].tolist())

    def __call__(self, photos: Sequence[Photo], pixels: Sequence[np.ndarray]) -> list[Detections]:
        """Finds the cars in some photos, given each one's `resize`."""
        outputs = self._run(dict(enumerate(pixels)))
        is_coarse = [list(array.shape[:2]) in COARSE_SHAPES.tolist() for array in pixels]
        again = [n for n in outputs if is_coarse[n] and needs_more_pixels(*outputs[n])]
        outputs |= self._run({n: self.resize(photos[n], coarse=False) for n in again})
        found = []
        for n, photo in enumerate(photos):
            boxes, scores = outputs[n]
            kept = choose(boxes, scores)
            found.append(Detections(boxes[kept] * (photo.size * 2), scores[kept]))
        return found

    def _run(self, pixels: dict[int, np.ndarray]) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Returns each photo's boxes and scores for all queries. Like shapes are batched."""
        outputs: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        for shape in {array.shape for array in pixels.values()}:
            indices = [n for n in pixels if pixels[n].shape == shape]
            boxes, scores = self.forward(np.stack([pixels[n] for n in indices]))
            outputs |= dict(zip(indices, zip(boxes, scores, strict=True), strict=True))
        return outputs

    def _weight_shapes(self) -> Any:
        return jax.eval_shape(self.network.init, jax.random.key(0), jnp.zeros((1, 32, 32, 3)))

    def _forward(self, weights: Any, pixels: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns every query's box in normalized coordinates, and its chance of being a car."""
        mean, deviation = map(jnp.array, IMAGENET)
        outputs: Any = self.network.apply(weights, (pixels / 255 - mean) / deviation)
        logits, boxes = outputs
        center, size = jnp.split(boxes, 2, -1)
        corners = jnp.concatenate([center - size / 2, center + size / 2], -1)
        return corners.clip(0, 1), jax.nn.softmax(logits)[..., self.vehicles].sum(-1)


def needs_more_pixels(boxes: np.ndarray, scores: np.ndarray) -> bool:
    """Whether a coarse pass, with these normalized boxes, may have missed cars that matter."""
    cars = boxes[choose(boxes, scores)]
    if not len(cars) or area(cars[0]) < CLOSE_UP_AREA:
        return True
    is_large = (boxes[:, 2:] - boxes[:, :2]).max(1) >= DOUBTFUL_SIDE
    doubtful = boxes[is_large & (scores >= DOUBTFUL_SCORE) & (scores < MIN_SCORE)]
    return any(iou(cars, box).max() < NESTED_IOU for box in doubtful)


def choose(boxes: np.ndarray, scores: np.ndarray) -> list[int]:
    """Returns the indices of the normalized boxes that are distinct cars, the largest first."""
    areas = area(boxes)
    candidates = np.flatnonzero(
        (scores >= MIN_SCORE) | ((scores >= TIGHT_CROP_SCORE) & (areas >= TIGHT_CROP_AREA))
    )
    kept: list[int] = []
    for n in candidates[np.argsort(-scores[candidates])]:
        if areas[n] > 0 and not _repeats(boxes[kept], boxes[n]).any():
            kept.append(n)
    return sorted(kept, key=lambda n: -areas[n])


def _repeats(others: np.ndarray, box: np.ndarray) -> np.ndarray:
    nested = intersection_area(others, box) >= NESTED_FRACTION * np.minimum(area(others), area(box))
    return iou(others, box) >= np.where(nested, NESTED_IOU, SAME_IOU)
