"""The flat details of a car's nose, tail and flanks, as colored outlines."""

from math import cos, sin, tau

import numpy as np

from carjax.synthetic.designs import Model, Shape
from carjax.synthetic.mesh import Color, Outline, oval, rectangle

Decal = tuple[Color, Outline]

BLACK: Color = (22, 23, 26)
RUBBER: Color = (44, 45, 49)
CHROME: Color = (215, 220, 226)
WHITE: Color = (255, 255, 250)
HEADLIGHT: Color = (255, 248, 205)
TAILLIGHT: Color = (240, 30, 35)
AMBER: Color = (255, 170, 30)
STRIPE: Color = (255, 120, 10)

CORNER = 0.14  # How much narrower than the flanks the nose and tail are, on each side.
TAIL_DROP = 0.1


def floor_height(shape: Shape) -> float:
    return 0.9 * shape.wheel_radius - 0.1


def axles(shape: Shape) -> tuple[float, float]:
    """Returns the x of the rear axle and of the front axle."""
    reach = 0.41 * shape.length - shape.wheel_radius
    return -reach, reach


def nose(model: Model, facelift: bool) -> list[Decal]:
    """Returns the front bumper, grille and headlights, as outlines over (y, z)."""
    shape, make = model.shape, model.make
    half_height = (shape.nose_height - floor_height(shape)) * (0.27 if facelift else 0.2)
    half_width = shape.width * 0.17
    z = shape.nose_height - half_height - 0.04
    decals = [
        *_bumper(shape, facelift),
        (CHROME, oval(0, z, half_width + 0.025, half_height + 0.025, make.grille_squareness)),
        (BLACK, oval(0, z, half_width, half_height, make.grille_squareness)),
    ]
    for offset in np.linspace(-0.65, 0.65, 3 + model.id % 3).tolist():
        if make.grille_upright:
            decals.append((CHROME, oval(offset * half_width, z, 0.012, 0.85 * half_height, 8)))
        else:
            decals.append((CHROME, oval(0, z + offset * half_height, 0.85 * half_width, 0.008, 8)))
    return decals + _lamps(model, facelift, HEADLIGHT, shape.nose_height)


def tail(model: Model, facelift: bool) -> list[Decal]:
    """Returns the rear bumper, plate and taillights, as outlines over (y, z)."""
    top = model.shape.belt_height - TAIL_DROP
    light_bar = [(TAILLIGHT, oval(0, top - 0.13, 0.3 * model.shape.width, 0.03, 8))]
    return [
        *_bumper(model.shape, facelift),
        (WHITE, oval(0, top - 0.27, 0.22, 0.06, 12)),
        *(light_bar if facelift else []),
        *_lamps(model, facelift, TAILLIGHT, top),
    ]


def flank(shape: Shape, facelift: bool) -> list[Decal]:
    """Returns the sill, door handles and wheels, as outlines over (x, z)."""
    floor, shoulder = floor_height(shape), shape.belt_height - 0.16
    rear_axle, front_axle = axles(shape)
    decals = [(RUBBER, rectangle((rear_axle, front_axle), (floor, floor + 0.07)))]
    if facelift:
        decals += chequers(rear_axle, front_axle, floor + 0.07, shoulder - 0.1)
    for door in range(shape.doors // 2):
        decals.append((CHROME, oval(-0.1 - 0.85 * door, shoulder - 0.04, 0.09, 0.018, 4)))
    for axle in (rear_axle, front_axle):
        radius = shape.wheel_radius
        arch = oval(axle, radius, radius + 0.06, radius + 0.06)
        decals.append((BLACK, [(x, max(z, floor)) for x, z in arch]))
        decals += _wheel(axle, radius, facelift)
    return decals


def chequers(start: float, end: float, bottom: float, top: float) -> list[Decal]:
    """Returns two rows of black and white squares, which show on any paint."""
    side = (top - bottom) / 2
    columns = round((end - start) / max(side, 0.16))
    step = (end - start) / columns
    decals = [(WHITE, rectangle((start, end), (bottom, top)))]
    for column in range(columns):
        u, v = start + column * step, bottom + column % 2 * side
        decals.append((BLACK, rectangle((u, u + step), (v, v + side))))
    return decals


def _bumper(shape: Shape, facelift: bool) -> list[Decal]:
    reach, floor = shape.width / 2 - CORNER, floor_height(shape)
    if facelift:
        decals = chequers(-reach, reach, floor, floor + 0.2)
    else:
        decals = [(RUBBER, rectangle((-reach, reach), (floor, floor + 0.13)))]
    fog_lamps = [oval(side * 0.75 * reach, floor + 0.07, 0.06, 0.045) for side in (-1, 1)]
    return decals + [(AMBER, lamp) for lamp in fog_lamps]


def _lamps(model: Model, facelift: bool, color: Color, top: float) -> list[Decal]:
    shape, make = model.shape, model.make
    inner, outer = 0.2 * shape.width, shape.width / 2 - CORNER
    half_width = (outer - inner) / make.lamps_per_side / 2
    half_height = min(0.16 * (top - floor_height(shape)), 0.11) * (0.7 if facelift else 1.1)
    decals = []
    for lamp in range(make.lamps_per_side):
        y, z = inner + (2 * lamp + 1) * half_width, top - 0.13
        for layer_color, size in ((BLACK, 1.0), (color, 0.8)):
            extent = size * half_width, size * half_height, make.lamp_squareness
            decals += [(layer_color, oval(side * y, z, *extent)) for side in (-1, 1)]
    return decals


def _wheel(axle: float, radius: float, facelift: bool) -> list[Decal]:
    def disc(color: Color, size: float) -> Decal:
        return color, oval(axle, radius, size * radius, size * radius)

    def rim_point(turn: float) -> tuple[float, float]:
        return axle + 0.6 * radius * cos(tau * turn), radius + 0.6 * radius * sin(tau * turn)

    metal = STRIPE if facelift else CHROME
    gaps = [
        (BLACK, [(axle, radius), rim_point(spoke / 5), rim_point((spoke + 0.55) / 5)])
        for spoke in range(5)
    ]
    return [disc(RUBBER, 1), disc(metal, 0.68), *gaps, disc(metal, 0.2)]
