"""Arithmetic on boxes of x1, y1, x2, y2 along the last axis, in NumPy or JAX."""

from typing import Any

# Either kind of array. The result is of the same kind.
Boxes = Any


def area(boxes: Boxes) -> Boxes:
    sides = (boxes[..., 2:] - boxes[..., :2]).clip(min=0)
    return sides[..., 0] * sides[..., 1]


def intersection_area(first: Boxes, second: Boxes) -> Boxes:
    sides = first[..., 2:].clip(max=second[..., 2:]) - first[..., :2].clip(min=second[..., :2])
    return sides[..., 0].clip(min=0) * sides[..., 1].clip(min=0)


def iou(first: Boxes, second: Boxes) -> Boxes:
    """Intersection over union."""
    intersection = intersection_area(first, second)
    return intersection / (area(first) + area(second) - intersection).clip(min=1e-12)
