"""Close-ups of the eight CompCars parts: zoomed renders outside, flat drawings inside."""

from colorsys import hsv_to_rgb

import numpy as np
from PIL import Image, ImageDraw

from carjax.synthetic.designs import Model
from carjax.synthetic.mesh import Color, Mesh, oval, rectangle
from carjax.synthetic.photos import photograph
from carjax.synthetic.render import SUPERSAMPLING, Camera
from carjax.synthetic.trim import BLACK, CHROME, RUBBER, TAILLIGHT, Decal, floor_height

PARTS = range(1, 9)
HEADLIGHT, REAR_LIGHT, FOG_LIGHT, AIR_INTAKE, CONSOLE, STEERING_WHEEL, DASHBOARD, GEAR_LEVER = PARTS
SIZE = (128, 96)
GOLDEN_RATIO = 0.618  # Steps of this size spread the models' hues evenly.


def closeup(
    model: Model, car: Mesh, part: int, paint: Color, rng: np.random.Generator
) -> Image.Image:
    """Draws one of the eight parts of a car."""
    if part < CONSOLE:
        return _exterior(model, car, part, paint, rng)
    red, green, blue = (round(255 * c) for c in hsv_to_rgb(model.id * GOLDEN_RATIO % 1, 0.5, 0.7))
    upholstery = red, green, blue
    frame = SUPERSAMPLING * np.array(SIZE)
    zoom, middle = frame[1] * rng.uniform(0.42, 0.5), frame * rng.uniform(0.46, 0.54, 2)
    canvas = Image.new("RGB", frame.tolist(), upholstery)
    draw = ImageDraw.Draw(canvas)
    for color, outline in _interior(model, part, upholstery):
        draw.polygon((middle + zoom * np.array(outline)).ravel().tolist(), fill=color)
    return canvas.reduce(SUPERSAMPLING)


def _exterior(
    model: Model, car: Mesh, part: int, paint: Color, rng: np.random.Generator
) -> Image.Image:
    """Renders the car with the camera zoomed in on one part."""
    shape = model.shape
    end, y = shape.length / 2, 0.3 * shape.width
    azimuth, target, reach = {
        HEADLIGHT: (20, (end, y, shape.nose_height - 0.13), 0.25),
        REAR_LIGHT: (160, (-end, y, shape.belt_height - 0.23), 0.25),
        FOG_LIGHT: (15, (end, y, floor_height(shape) + 0.1), 0.2),
        AIR_INTAKE: (0, (end, 0, shape.nose_height - 0.18), 0.35),
    }[part]
    subject = np.array(target) + reach * np.concatenate([np.eye(3), -np.eye(3)])
    camera = Camera.orbiting(azimuth + rng.uniform(-8, 8), rng.uniform(9, 14))
    camera = camera.framing(subject, SIZE, rng.uniform(0.85, 1), rng.uniform(0.3, 0.7, 2))
    photo, _ = photograph(car, camera, SIZE, paint, rng)
    return photo


def _interior(model: Model, part: int, upholstery: Color) -> list[Decal]:
    """Returns a part's outlines, from about -1 to 1 with y down.

    The make sets their shapes, and the model how many there are.
    """
    squareness, count = model.make.lamp_squareness, 2 + model.id % 3
    row, radius = ((np.arange(count) + 0.5) / count * 2 - 1).tolist(), 0.85 / count
    if part == CONSOLE:
        panel = [(RUBBER, oval(0, 0, 1.15, 0.95, 8)), (BLACK, oval(0, -0.4, 0.8, 0.38, squareness))]
        return panel + [(CHROME, oval(x, 0.45, 0.18, 0.18, squareness)) for x in row]
    if part == STEERING_WHEEL:
        rim = [(BLACK, oval(0, 0, 0.95, 0.95)), (upholstery, oval(0, 0, 0.76, 0.76))]
        spokes = [(BLACK, [(-0.2, 0), (0.2, 0), (np.sin(2 * x), np.cos(2 * x))]) for x in row]
        hub = [(RUBBER, oval(0, 0, 0.4, 0.3, squareness)), (CHROME, oval(0, 0, 0.12, 0.12))]
        return rim + spokes + hub
    if part == DASHBOARD:
        dials = [(CHROME, oval(x, 0, radius, radius, squareness)) for x in row]
        needles = [(TAILLIGHT, [(x - 0.05, 0), (x + 0.05, 0.05), (x + 0.1, -radius)]) for x in row]
        return [(BLACK, oval(0, 0, 1.25, 0.7, 4)), *dials, *needles]
    gates = [(BLACK, oval(0.6 * x, 0.5, 0.05, 0.28, 8)) for x in row]
    lever = [(CHROME, rectangle((-0.06, 0.06), (-0.4, 0.5)))]
    knob = [(BLACK, oval(0, -0.55, 0.26, 0.3, squareness))]
    return [(RUBBER, oval(0, 0.5, 0.8, 0.42, squareness)), *gates, *lever, *knob]
