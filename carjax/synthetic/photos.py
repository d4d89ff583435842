"""Photographs a car outdoors: chooses the camera, and draws the scenery behind it."""

import numpy as np
from PIL import Image, ImageDraw

from carjax.synthetic.mesh import Color, Mesh, at_height, oval
from carjax.synthetic.render import SUPERSAMPLING, Box, Camera, draw_mesh

WEB_SIZE = (320, 240)
SURVEILLANCE_SIZE = (256, 256)
AZIMUTH_OF_VIEWPOINT = {1: 0, 2: 180, 3: 90, 4: 42, 5: 138}

# In the order of the CompCars color ids.
PAINTS: dict[str, Color] = {
    "black": (48, 50, 56),
    "white": (236, 238, 240),
    "red": (196, 32, 40),
    "yellow": (238, 198, 40),
    "blue": (36, 90, 190),
    "green": (40, 130, 84),
    "purple": (112, 62, 156),
    "brown": (116, 76, 50),
    "champagne": (208, 188, 150),
    "silver": (168, 174, 182),
}
SKIES = np.array([(120, 170, 228), (160, 190, 220), (176, 184, 198)])
HILLS = np.array([(126, 158, 128), (140, 160, 170), (164, 166, 132)])
HAZE = np.array([230, 234, 236])


def web_photo(
    car: Mesh, viewpoint: int, paint: Color, rng: np.random.Generator
) -> tuple[Image.Image, Box, Camera]:
    """Draws a car from one of CompCars' viewpoints. Returns the photo, its box and the camera."""
    azimuth = rng.choice([-1, 1]) * AZIMUTH_OF_VIEWPOINT[viewpoint] + rng.uniform(-6, 6)
    camera = Camera.orbiting(azimuth, rng.uniform(9, 14))
    camera = camera.framing(car.points, WEB_SIZE, rng.uniform(0.72, 0.86), rng.uniform(0.4, 0.7, 2))
    return *photograph(car, camera, WEB_SIZE, paint, rng), camera


def surveillance_photo(car: Mesh, paint: Color, rng: np.random.Generator) -> Image.Image:
    """Draws a car from the front and above, cropped to its box."""
    camera = Camera.orbiting(rng.uniform(-5, 5), rng.uniform(15, 20))
    camera = camera.framing(car.points, SURVEILLANCE_SIZE, rng.uniform(0.8, 0.95), np.full(2, 0.5))
    photo, (x1, y1, x2, y2) = photograph(car, camera, SURVEILLANCE_SIZE, paint, rng, horizon=0)
    return photo.crop((x1 - 1, y1 - 1, x2, y2))


def photograph(
    car: Mesh,
    camera: Camera,
    size: tuple[int, int],
    paint: Color,
    rng: np.random.Generator,
    horizon: float = 0.4,
) -> tuple[Image.Image, Box]:
    """Draws a car on a road, and returns the photo and the car's box.

    `horizon` is the fraction of the frame's height that lies above the road.
    """
    width, height = SUPERSAMPLING * size[0], SUPERSAMPLING * size[1]
    skyline = round(height * horizon * rng.uniform(0.85, 1.1))
    road = rng.uniform(120, 165) + np.array([0, 1, 5])
    sky_rows = np.linspace(rng.choice(SKIES), HAZE, skyline)
    road_rows = np.linspace(road + 25, road - 15, height - skyline)
    column = np.concatenate([sky_rows, road_rows]).astype(np.uint8)[:, None]
    canvas = Image.fromarray(column).resize((width, height), Image.Resampling.NEAREST)

    draw = ImageDraw.Draw(canvas)
    x = np.linspace(0, width, 40)
    ridge = skyline * (0.85 + 0.1 * np.sin(x / width * rng.uniform(4, 10) + rng.uniform(0, 6)))
    hills = [0, skyline, *np.stack([x, ridge], 1).ravel().tolist(), width, skyline]
    draw.polygon(hills, fill=tuple(rng.choice(HILLS).tolist()))

    half_length, half_width, _ = car.points.max(0)
    shadow = np.array(at_height(oval(0, 0, half_length + 0.05, half_width, 6), 0))
    draw.polygon(camera.project(shadow).ravel().tolist(), fill=tuple(int(c / 2) for c in road))

    box = draw_mesh(canvas, car, camera, paint)
    return canvas.reduce(SUPERSAMPLING), box
