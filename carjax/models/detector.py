"""Finds the cars, vans and trucks in a photo."""

import inspect
import sys
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from carjax.errors import CarjaxError
from carjax.models import convolution, detr
from carjax.models.backbone import COMPILER_OPTIONS
from carjax.models.boxes import area, intersection_area, iou
from carjax.models.hub import WEIGHTS_FILE, fetch
from carjax.models.layers import cast_kernels
from carjax.models.precision import resolve_precision
from carjax.models.registry import IMAGENET
from carjax.models.torch_weights import read_torch_weights
from carjax.storage import file_stamp, fingerprint, read_json

OFFLINE_ADVICE = "name a local folder with the detector's files, or pass --no-detect"
# COCO has no vans. It files them under all three of these.
VEHICLES = ("car", "truck", "bus")
# A photo is squashed to the nearest of a few heights and widths, each compiled only once.
SHAPES = np.array([(640, 480), (544, 544), (448, 672), (352, 832)])
SURE = 0.7
# DETR doubts a car that has no scene around it, so a box over most of the photo needs less.
TIGHT_CROP_SCORE, TIGHT_CROP_AREA = 0.2, 0.6
# A box repeats another if they overlap this much, or less but with one nearly inside the other.
SAME_OVERLAP, NESTED_OVERLAP, NESTED_SHARE = 0.7, 0.4, 0.95
# This keeps a pass's working memory under 32 MB. Above that, Linux hands it out anew each time.
FRUGAL = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


class Detector:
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
        self._vehicles = [int(n) for n, label in labels.items() if label in VEHICLES]
        path = fetch(name, WEIGHTS_FILE, OFFLINE_ADVICE)
        shapes = jax.eval_shape(self.network.init, jax.random.key(0), jnp.zeros((1, 32, 32, 3)))
        weights = read_torch_weights(path, shapes, detr.CHECKPOINT_NAMES, "")
        self.weights = jax.device_put(cast_kernels(weights, self.network.precision))
        code = [inspect.getsource(module) for module in (convolution, detr, sys.modules[__name__])]
        self.key = fingerprint(str(path), file_stamp(path), self.network.precision, code)

    def find(self, photo: Image.Image) -> tuple[np.ndarray, np.ndarray]:
        """Boxes in the pixels of an upright RGB photo, the largest first, and their scores."""
        distortions = abs(np.log(SHAPES[:, 1] / SHAPES[:, 0] * photo.height / photo.width))
        height, width = SHAPES[distortions.argmin()]
        pixels = np.asarray(
            photo.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=3)
        )
        probabilities, boxes = jax.device_get(_detect(self.network, self.weights, pixels))
        scores = probabilities[:, self._vehicles].sum(-1)
        chosen = choose(boxes, scores)
        return boxes[chosen] * (photo.size * 2), scores[chosen]


@partial(jax.jit, static_argnums=0, compiler_options=COMPILER_OPTIONS | FRUGAL)
def _detect(network: detr.Detr, weights: Any, pixels: jax.Array) -> tuple[jax.Array, jax.Array]:
    mean, deviation = map(jnp.array, IMAGENET)
    outputs: Any = network.apply(weights, (pixels[None] / 255 - mean) / deviation)
    logits, boxes = outputs
    center, size = jnp.split(boxes[0], 2, -1)
    corners = jnp.concatenate([center - size / 2, center + size / 2], -1)
    return jax.nn.softmax(logits[0]), corners.clip(0, 1)


def choose(boxes: np.ndarray, scores: np.ndarray) -> list[int]:
    """The places of the boxes to keep, given in shares of the photo, the largest first."""
    areas = area(boxes)
    candidates = np.flatnonzero(
        (scores >= SURE) | ((scores >= TIGHT_CROP_SCORE) & (areas >= TIGHT_CROP_AREA))
    )
    kept: list[int] = []
    for n in candidates[np.argsort(-scores[candidates])]:
        if areas[n] > 0 and not _repeats(boxes[kept], boxes[n]).any():
            kept.append(n)
    return sorted(kept, key=lambda n: -areas[n])


def _repeats(others: np.ndarray, box: np.ndarray) -> np.ndarray:
    nested = intersection_area(others, box) >= NESTED_SHARE * np.minimum(area(others), area(box))
    return iou(others, box) >= np.where(nested, NESTED_OVERLAP, SAME_OVERLAP)
