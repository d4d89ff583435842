"""Builds a model's 3D shape: a lofted hull, a cabin, wheels and its extra."""

from itertools import pairwise

from carjax.synthetic import trim
from carjax.synthetic.designs import Extra, Model, Shape
from carjax.synthetic.mesh import (
    PAINT,
    Color,
    Face,
    Layer,
    Mesh,
    Point,
    Solid,
    at_height,
    block,
    loft,
    mirrored,
    oval,
    patch,
    rectangle,
)
from carjax.synthetic.trim import BLACK, CHROME, CORNER, RUBBER, STRIPE

GLASS: Color = (42, 62, 82)
GLINT: Color = (78, 106, 130)
LEATHER: Color = (176, 118, 70)
STRIPE_SPANS = ((-0.34, -0.05), (0.05, 0.34))
TYRE_WIDTH = 0.26
SHOULDER = 0.16  # Height and width of the rounded edge between flank and deck.


def build_car(model: Model, facelift: bool) -> Mesh:
    """Builds a model's mesh. A facelift has a taller grille, slimmer lamps and stripes."""
    shape = model.shape
    solids = [*_tyres(shape), _hull(model, facelift), *_seats(shape), _cabin(shape, facelift)]
    return Mesh([*solids, *_mirrors(shape), *_extra(model)])


def _tyres(shape: Shape) -> list[Solid]:
    radius, outer = shape.wheel_radius, shape.width / 2
    solids = []
    for axle in trim.axles(shape):
        circle = oval(axle, radius, radius, radius)
        tyre = loft(BLACK, [[(x, y, z) for x, z in circle] for y in (outer - TYRE_WIDTH, outer)])
        solids += [Solid(Layer.WHEELS, tyre), Solid(Layer.WHEELS, mirrored(tyre))]
    return solids


def _hull(model: Model, facelift: bool) -> Solid:
    """Builds the body below the windows, with its lamps and trim."""
    shape = model.shape
    end, side, belt = shape.length / 2, shape.width / 2, shape.belt_height
    stations = [  # x, half width, top
        (-end, side - CORNER, belt - trim.TAIL_DROP),
        (-end + 0.1, side - 0.04, belt - 0.03),
        (-end + 0.3, side, belt),
        (shape.cabin[1], side, belt),
        (end - 0.35, side, min(belt, shape.nose_height + 0.13)),
        (end - 0.1, side - 0.04, shape.nose_height + 0.06),
        (end, side - CORNER, shape.nose_height),
    ]
    faces = loft(PAINT, [_section(*station, trim.floor_height(shape)) for station in stations])
    if facelift:
        faces += [
            (STRIPE, [(x0, left, z0), (x0, right, z0), (x1, right, z1), (x1, left, z1)])
            for (x0, _, z0), (x1, _, z1) in pairwise(stations)
            for left, right in STRIPE_SPANS
        ]
    if shape.open_deck:
        opening = rectangle(shape.open_deck, (SHOULDER - side, side - SHOULDER))
        faces.append((BLACK, at_height(opening, belt)))
    for x, decals in ((end, trim.nose(model, facelift)), (-end, trim.tail(model, facelift))):
        faces += [(color, [(x, y, z) for y, z in outline]) for color, outline in decals]
    left: list[Face] = [
        (color, [(x, side, z) for x, z in outline])
        for color, outline in trim.flank(shape, facelift)
    ]
    for color, corner in ((trim.TAILLIGHT, stations[:3]), (trim.HEADLIGHT, stations[:3:-1])):
        lamp_top = corner[0][2] - 0.09
        left += [
            (color, [(*a, lamp_top), (*b, lamp_top), (*b, lamp_top - 0.09), (*a, lamp_top - 0.09)])
            for a, b in pairwise((x, y) for x, y, _ in corner)
        ]
    return Solid(Layer.BODY, faces + left + mirrored(left))


def _section(x: float, side: float, top: float, floor: float) -> list[Point]:
    """Returns the hull's cross-section at `x`."""
    half = [
        (side, floor),
        (side, top - SHOULDER),
        (side - 0.04, top - 0.05),
        (side - SHOULDER, top),
    ]
    return [(x, y, z) for y, z in half] + [(x, -y, z) for y, z in reversed(half)]


def _cabin(shape: Shape, facelift: bool) -> Solid:
    """Builds the roof and the windows."""
    sill, eave = shape.width / 2 - 0.12, shape.width / 2 - 0.26
    rear, front = shape.roof
    crown = rear + 0.12 * (front - rear), front - 0.12 * (front - rear)
    base = at_height(rectangle(shape.cabin, (-sill, sill)), shape.belt_height - 0.01)
    eaves = at_height(rectangle(shape.roof, (-eave, eave)), shape.roof_height - 0.05)
    top = at_height(rectangle(crown, (0.12 - eave, eave - 0.12)), shape.roof_height)
    faces = loft(PAINT, [base, eaves, top])
    for wall, windows in enumerate([1, shape.side_windows, 1, shape.side_windows]):
        _, quad = faces[wall]
        for window in range(windows):
            start, width = 0.05 + 0.93 * window / windows, 0.93 / windows - 0.03
            glint = [(0.35, 0.1), (0.55, 0.1), (0.8, 0.92), (0.6, 0.92)]
            faces.append((GLASS, patch(quad, rectangle((start, start + width), (0.1, 0.92)))))
            faces.append((GLINT, patch(quad, [(start + u * width, v) for u, v in glint])))
    if facelift:
        faces += [(STRIPE, at_height(rectangle(crown, y), shape.roof_height)) for y in STRIPE_SPANS]
    return Solid(Layer.DECK, faces)


def _seats(shape: Shape) -> list[Solid]:
    """Builds the seats of an open car. Other cars show none."""
    if shape.side_windows:
        return []
    z = shape.belt_height, shape.belt_height + 0.24
    seat = block(LEATHER, (-0.5, -0.34), (0.12, 0.56), z)
    return [Solid(Layer.DECK, faces, protrusion=(-1, 0, 0)) for faces in (seat, mirrored(seat))]


def _mirrors(shape: Shape) -> list[Solid]:
    x, y, z = shape.cabin[1] - 0.3, shape.width / 2, shape.belt_height
    mirror = block(RUBBER, (x, x + 0.09), (y - 0.1, y + 0.12), (z + 0.02, z + 0.14))
    return [Solid(Layer.DECK, mirror, (0, 1, 0)), Solid(Layer.DECK, mirrored(mirror), (0, -1, 0))]


def _extra(model: Model) -> list[Solid]:
    """Builds the model's wing, roof rack, roof box or bull bar, if it has one."""
    shape = model.shape
    end, side = shape.length / 2, shape.width / 2
    belt, roof = shape.belt_height, shape.roof_height
    rear, front = shape.roof[0] + 0.15, shape.roof[1] - 0.15
    match model.extra:
        case Extra.WING:
            post = block(BLACK, (0.12 - end, 0.3 - end), (0.45, 0.52), (belt - 0.03, belt + 0.3))
            blade = block(RUBBER, (-end, 0.45 - end), (-side, side), (belt + 0.3, belt + 0.37))
            return [Solid(Layer.DECK, faces, (-1, 0, 0)) for faces in (post, mirrored(post), blade)]
        case Extra.ROOF_RACK:
            rack = block(BLACK, (rear, front), (0.3 - side, side - 0.3), (roof, roof + 0.07))
            trunk = block(
                LEATHER, (rear + 0.1, front - 0.1), (-0.4, 0.4), (roof + 0.07, roof + 0.4)
            )
            return [Solid(Layer.ROOF, rack), Solid(Layer.ROOF, trunk)]
        case Extra.ROOF_BOX:
            middle, reach = (rear + front) / 2, min((front - rear) / 2 + 0.1, 1.0)
            rings = [
                at_height(oval(middle, 0, size * reach, size * 0.48, 3), roof + rise)
                for size, rise in ((0.8, 0), (1, 0.14), (0.92, 0.28), (0.7, 0.35))
            ]
            return [Solid(Layer.ROOF, loft(RUBBER, rings))]
        case Extra.BULL_BAR:
            x, low, high = (end, end + 0.16), trim.floor_height(shape), shape.nose_height
            post = block(CHROME, x, (0.36, 0.44), (low, high))
            rail = block(CHROME, x, (-0.6, 0.6), (high, high + 0.07))
            return [Solid(Layer.BODY, faces, (1, 0, 0)) for faces in (post, mirrored(post), rail)]
    return []
