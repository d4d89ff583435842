"""What one frame tells of each detected vehicle: its box, speed and colors, and what hides it."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter

from carjax.models.boxes import area, intersection_area
from carjax.models.detector import Detections
from carjax.video.decoding import Frame

FLOW_SIDE = 640  # Optical flow is computed on frames of this size.
FLOW_SEARCH: dict[str, Any] = {"winSize": (11, 11), "maxLevel": 3}
# The points that are followed, as fractions of a box. Its rim is mostly background.
GRID = np.stack(np.meshgrid(*[np.linspace(0.15, 0.85, 6)] * 2), -1).reshape(-1, 2)
FEWEST_POINTS = 4
# A histogram's axes are logarithms: of green, of red over green, and of blue over green.
COLOR_BINS, COLOR_RANGES = (5, 9, 9), [(0.0, 2.6), (-0.9, 0.9), (-0.9, 0.9)]
DARK = 20.0  # Added to each channel, since dark pixels are mostly noise.
# An edge may be hidden if it is this near the frame's border or another box, in box sizes.
NEAR = 0.04
# A box with this much of it in a larger one is a part, a reflection, or too hidden to be of use.
NESTED = 0.8


@dataclass(frozen=True)
class Observation:
    frame: int
    time: float
    box: np.ndarray
    score: float
    velocity: np.ndarray  # In pixels a second, or NaN if it could not be measured.
    colors: np.ndarray  # The square roots of a histogram, so of unit length.
    hidden_edges: np.ndarray  # For x1, y1, x2 and y2: whether the vehicle may go on beyond it.
    clearness: float  # 1 for a whole vehicle that stands free, and less if it is cut or hidden.

    @property
    def side(self) -> float:
        return _longer_side(self.box)


def observe(
    frame: Frame, earlier: Frame | None, pixels: np.ndarray, found: Detections
) -> list[Observation]:
    """Describes each detection. `pixels` are the frame's, and `earlier` came just before it."""
    if not len(found.boxes):
        return []
    boxes, size = np.asarray(found.boxes, float), np.array(pixels.shape[1::-1])
    kept = ~np.array([_is_nested(box, boxes) for box in boxes])
    scores = np.ones(len(boxes)) if found.scores is None else found.scores
    boxes, scores = boxes[kept], scores[kept]
    points = boxes[:, None, :2] + GRID * (boxes[:, None, 2:] - boxes[:, None, :2])
    flow = _flow(frame, earlier, points, size)
    observations = []
    for n, box in enumerate(boxes):
        others, slack = np.delete(boxes, n, 0), NEAR * _longer_side(box)
        at_border = np.concatenate([box[:2], size - box[2:]]) < slack
        in_front = _in_front(box, others)
        (x, y), (x1, y1, x2, y2) = (box[:2] + box[2:]) / 2, box
        midpoints = np.array([(x1, y), (x, y1), (x2, y), (x, y2)])
        hidden = at_border | _inside(midpoints, _widened(others))
        overlap = min(intersection_area(in_front, box).sum() / max(area(box), 1), 1)
        observations.append(
            Observation(
                frame.number,
                frame.time,
                box,
                float(scores[n]),
                _median(flow[n][~_inside(points[n], in_front)]),
                _colors(pixels, box, in_front),
                hidden,
                (1 - overlap) ** 2 * 0.5 ** at_border.sum() * 0.7 ** hidden.sum(),
            )
        )
    return observations


def _longer_side(box: np.ndarray) -> float:
    return float((box[2:] - box[:2]).max())


def _in_front(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns the boxes that may be nearer to the camera: those that end lower in the frame."""
    return others[others[:, 3] > box[3] - NEAR * _longer_side(box)]


def _is_nested(box: np.ndarray, boxes: np.ndarray) -> bool:
    larger = _in_front(box, boxes[area(boxes) > area(box)])
    return bool((intersection_area(larger, box) >= NESTED * area(box)).any())


def _widened(boxes: np.ndarray) -> np.ndarray:
    slack = NEAR * (boxes[:, 2:] - boxes[:, :2]).max(1, keepdims=True)
    return boxes + slack * [-1, -1, 1, 1]


def _inside(points: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Tells for each of [point, 2] whether it lies in any of the boxes."""
    within = (points[:, None] > boxes[:, :2]) & (points[:, None] < boxes[:, 2:])
    return np.any(within.all(-1), axis=-1)


def _flow(frame: Frame, earlier: Frame | None, points: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Returns each point's velocity by Lucas-Kanade, or NaN if it cannot be followed both ways."""
    if earlier is None:
        return np.full(points.shape, np.nan)
    now, before = frame.gray(FLOW_SIDE), earlier.gray(FLOW_SIDE)
    scale = now.shape[::-1] / size
    start = (points * scale).reshape(-1, 2).astype(np.float32)
    back, found, _ = cv2.calcOpticalFlowPyrLK(now, before, start, None, **FLOW_SEARCH)
    again, *_ = cv2.calcOpticalFlowPyrLK(before, now, back, None, **FLOW_SEARCH)
    velocities = (start - back) / scale / (frame.time - earlier.time)
    velocities[(found[:, 0] == 0) | (np.abs(again - start).max(-1) > 1)] = np.nan
    return velocities.reshape(points.shape)


def _median(velocities: np.ndarray) -> np.ndarray:
    known = velocities[~np.isnan(velocities[:, 0])]
    return np.median(known, 0) if len(known) >= FEWEST_POINTS else np.full(2, np.nan)


def _colors(pixels: np.ndarray, box: np.ndarray, in_front: np.ndarray) -> np.ndarray:
    steps = np.linspace(0.1, 0.9, 32)
    points = box[:2] + np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2) * (box[2:] - box[:2])
    x, y = points.astype(int).T
    weights = np.where(_inside(points, in_front), 0.05, 1)
    # Shade changes the brightness, and hardly the other two. Their bins are finer for that.
    red, green, blue = np.log(pixels[y, x].T + DARK)
    values = np.stack([green - np.log(DARK), red - green, blue - green], -1)
    low, high = np.transpose(COLOR_RANGES)
    histogram, _ = np.histogramdd(values.clip(low, high), COLOR_BINS, COLOR_RANGES, weights=weights)
    histogram = gaussian_filter(histogram, 0.5)  # So that a bin's edge splits no color.
    return np.sqrt(histogram.ravel() / weights.sum())
