"""Convex solids made of flat faces. x points forward, y to the left and z up."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from math import copysign, cos, sin, tau

import numpy as np

Point = tuple[float, float, float]
Outline = list[tuple[float, float]]
Span = tuple[float, float]
Color = tuple[int, int, int]
Face = tuple[Color, Sequence[Point]]

PAINT: Color = (-1, -1, -1)  # Stands for the paint, which each photo chooses.

# The camera is always above the car, so drawing from the ground up hides what should be hidden.
Layer = IntEnum("Layer", "WHEELS BODY DECK ROOF")


@dataclass(frozen=True)
class Solid:
    """A convex solid, with its faces in drawing order, so that later ones decorate earlier ones.

    Seen from the direction of its `protrusion`, it is drawn over the rest of its layer.
    """

    layer: Layer
    faces: list[Face]
    protrusion: Point = (0, 0, 0)


class Mesh:
    """Solids flattened into arrays with one row a face, so that a photo costs few numpy calls."""

    def __init__(self, solids: list[Solid]) -> None:
        faces = [face for solid in solids for face in solid.faces]
        self.sizes = np.array([len(points) for _, points in faces])
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.points = np.array([point for _, points in faces for point in points])
        self.colors = np.array([color for color, _ in faces])
        self.centers = np.add.reduceat(self.points, self.starts) / self.sizes[:, None]

        owner = np.repeat(np.arange(len(solids)), [len(solid.faces) for solid in solids])
        self.layers = np.array([solid.layer for solid in solids])[owner]
        self.protrusion = np.array([solid.protrusion for solid in solids])[owner]
        insides = np.array([self.centers[owner == i].mean(0) for i in range(len(solids))])

        following = np.arange(len(self.points)) + 1
        following[self.starts + self.sizes - 1] = self.starts
        normals = np.add.reduceat(np.cross(self.points, self.points[following]), self.starts)
        normals *= np.sign(np.vecdot(normals, self.centers - insides[owner]))[:, None]
        self.normals = normals / np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-9)


def loft(color: Color, rings: Sequence[Sequence[Point]]) -> list[Face]:
    """Returns the faces that join rings of equally many points, and close both ends."""
    skin: list[Face] = [
        (color, [near[i - 1], near[i], far[i], far[i - 1]])
        for near, far in pairwise(rings)
        for i in range(len(near))
    ]
    return [*skin, (color, rings[0]), (color, rings[-1])]


def block(color: Color, x: Span, y: Span, z: Span) -> list[Face]:
    """Returns the faces of a box that is aligned with the axes."""
    return loft(color, [at_height(rectangle(x, y), height) for height in z])


def at_height(outline: Outline, z: float) -> list[Point]:
    """Places a flat outline at the height `z`."""
    return [(x, y, z) for x, y in outline]


def rectangle(u: Span, v: Span) -> Outline:
    return [(u[0], v[0]), (u[1], v[0]), (u[1], v[1]), (u[0], v[1])]


def oval(u: float, v: float, half_u: float, half_v: float, squareness: float = 2) -> Outline:
    """Returns a superellipse around (u, v). A squareness of 2 is an ellipse."""

    def bulge(value: float) -> float:
        return copysign(abs(value) ** (2 / squareness), value)

    angles = [tau * step / 20 for step in range(20)]
    return [(u + half_u * bulge(cos(a)), v + half_v * bulge(sin(a))) for a in angles]


def patch(quad: Sequence[Point], outline: Outline) -> list[Point]:
    """Maps an outline in the unit square onto a face with four corners."""
    weights = [((1 - u) * (1 - v), u * (1 - v), u * v, (1 - u) * v) for u, v in outline]
    return [(x, y, z) for x, y, z in (np.array(weights) @ np.array(quad)).tolist()]


def mirrored(faces: list[Face]) -> list[Face]:
    """Reflects faces from one side of the car to the other."""
    return [(color, [(x, -y, z) for x, y, z in points]) for color, points in faces]
