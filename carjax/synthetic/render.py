"""Projects a mesh and paints it back to front."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from carjax.synthetic.mesh import PAINT, Color, Mesh

Box = tuple[int, int, int, int]

SUPERSAMPLING = 3
CAMERA_DISTANCE = 11.0
AIM = np.array([0, 0, 0.9])


@dataclass(frozen=True)
class Camera:
    """A pinhole camera at `eye`, which maps points to pixels of the supersampled canvas."""

    eye: np.ndarray
    axes: np.ndarray  # Rows: right, down, ahead.
    zoom: float = 1.0
    shift: np.ndarray | float = 0.0

    @classmethod
    def orbiting(cls, azimuth: float, elevation: float) -> "Camera":
        """Returns a camera aimed at the car. Angles are in degrees; azimuth 0 faces the nose."""
        turn, tilt = np.radians([azimuth, elevation])
        ahead = -np.array([np.cos(turn) * np.cos(tilt), np.sin(turn) * np.cos(tilt), np.sin(tilt)])
        right = np.array([-np.sin(turn), np.cos(turn), 0])
        return cls(AIM - CAMERA_DISTANCE * ahead, np.stack([right, np.cross(ahead, right), ahead]))

    def framing(
        self, subject: np.ndarray, size: tuple[int, int], fill: float, position: np.ndarray
    ) -> "Camera":
        """Returns the camera zoomed until the points in `subject` span `fill` of the frame.

        `position` places them across and down the free space, from 0 to 1.
        """
        seen = self.project(subject)
        low, extent, frame = seen.min(0), np.ptp(seen, axis=0), SUPERSAMPLING * np.array(size)
        zoom = fill * (frame / extent).min()
        shift = position * (frame - zoom * extent) - zoom * low
        return Camera(self.eye, self.axes, zoom * self.zoom, shift + zoom * self.shift)

    def project(self, points: np.ndarray) -> np.ndarray:
        """Maps points [n, 3] to pixels [n, 2]."""
        local = (points - self.eye) @ self.axes.T
        return np.asarray(self.zoom * local[:, :2] / local[:, 2:] + self.shift)


def draw_mesh(canvas: Image.Image, mesh: Mesh, camera: Camera, paint: Color) -> Box:
    """Paints a mesh, and returns its box in the reduced photo, inclusive and counted from 1."""
    towards_eye = camera.eye - mesh.centers
    visible = np.vecdot(mesh.normals, towards_eye) > 0
    depth_rank = mesh.layers + 0.4 * np.sign(np.vecdot(mesh.protrusion, towards_eye))
    order = np.argsort(depth_rank, kind="stable")

    pixels = camera.project(mesh.points).astype(int)
    flat, colors = pixels.ravel().tolist(), _shade(mesh, camera, paint).tolist()
    starts, ends = (2 * mesh.starts).tolist(), (2 * (mesh.starts + mesh.sizes)).tolist()
    draw = ImageDraw.Draw(canvas)
    for face in order[visible[order]].tolist():
        draw.polygon(flat[starts[face] : ends[face]], fill=tuple(colors[face]))

    drawn = pixels[np.repeat(visible, mesh.sizes)] // SUPERSAMPLING + 1
    (x1, y1), (x2, y2) = drawn.min(0).tolist(), drawn.max(0).tolist()
    return x1, y1, x2, y2


def _shade(mesh: Mesh, camera: Camera, paint: Color) -> np.ndarray:
    """Returns each face's color [face, 3], lit from above the camera, with glossy paint."""
    right, down, ahead = camera.axes
    light = -0.35 * right - 0.7 * down - 0.62 * ahead
    facing = (mesh.normals @ light).clip(0)[:, None]
    painted = (mesh.colors == PAINT).all(1, keepdims=True)
    colors = np.where(painted, paint, mesh.colors) * (0.62 + 0.45 * facing)
    return np.asarray(colors + 55 * painted * facing**6, dtype=int).clip(0, 255)
