"""The catalogue of invented makes and models. Lengths are in metres."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

Extra = Enum("Extra", "NONE WING ROOF_RACK ROOF_BOX BULL_BAR")
Part = Literal["I", "II", "III"]


@dataclass(frozen=True)
class Shape:
    """A body style. Spans run from rear to front, measured from the middle of the car."""

    car_type: str
    doors: int
    seats: int
    length: float
    width: float
    wheel_radius: float
    nose_height: float
    belt_height: float
    roof_height: float
    cabin: tuple[float, float]
    roof: tuple[float, float]
    side_windows: int
    open_deck: tuple[float, float] | None = None


CITY = Shape("hatchback", 3, 4, 3.2, 1.5, 0.29, 0.74, 0.92, 1.58, (-1.28, 0.9), (-1.0, 0.25), 2)
SEDAN = Shape("sedan", 4, 5, 4.8, 1.8, 0.34, 0.74, 0.92, 1.42, (-1.55, 1.1), (-0.85, 0.35), 2)
ESTATE = Shape("estate", 5, 5, 4.9, 1.7, 0.32, 0.72, 0.88, 1.48, (-2.13, 1.1), (-1.95, 0.5), 3)
SUV = Shape("SUV", 5, 7, 4.2, 1.9, 0.48, 1.2, 1.3, 2.0, (-1.78, 0.8), (-1.72, 0.6), 3)
PICKUP = Shape(
    "pickup", 2, 2, 5.4, 2.1, 0.44, 1.1, 1.2, 1.85, (-0.2, 1.35), (-0.1, 0.85), 1, (-2.4, -0.3)
)
BUS = Shape("minibus", 4, 9, 5.0, 1.85, 0.34, 1.0, 1.2, 2.3, (-2.18, 2.1), (-2.12, 1.75), 5)
COUPE = Shape("sports", 2, 2, 4.5, 2.05, 0.33, 0.52, 0.8, 1.12, (-1.75, 0.95), (-0.6, 0.05), 1)
ROADSTER = Shape(
    "convertible", 2, 4, 4.0, 1.7, 0.32, 0.66, 0.85, 1.25, (0.6, 0.8), (0.3, 0.36), 0, (-1.2, 0.6)
)


@dataclass(frozen=True)
class Make:
    """The looks that a make's models share. A squareness of 2 is round, and more is squarer."""

    id: int
    name: str
    lamp_squareness: float
    lamps_per_side: int
    grille_squareness: float
    grille_upright: bool


AVELLO = Make(1, "Avello", 2, 1, 2.5, grille_upright=True)
BRONTAK = Make(2, "Brontak", 8, 1, 8, grille_upright=False)
CORVANE = Make(3, "Corvane", 2, 2, 8, grille_upright=True)
DUNMORI = Make(4, "Dunmori", 6, 3, 2.5, grille_upright=False)
MAKES = (AVELLO, BRONTAK, CORVANE, DUNMORI)


@dataclass(frozen=True)
class Model:
    """An invented model, and the part of CompCars that it stands in for."""

    id: int
    make: Make
    name: str
    shape: Shape
    extra: Extra
    part: Part

    @property
    def years(self) -> tuple[int, int]:
        """The years of the launch and of the facelift."""
        launch = 2008 + self.id % 4
        return launch, launch + 4

    @property
    def maximum_speed(self) -> int:
        return round(340 - 90 * self.shape.roof_height) + 15 * (self.extra is Extra.WING)

    @property
    def displacement(self) -> float:
        return round(0.45 * self.shape.length * self.shape.width - 1.2, 1)


# Ids have gaps, as the real ones do.
MODELS = (
    Model(1, AVELLO, "Pipit", CITY, Extra.NONE, "I"),
    Model(2, AVELLO, "Barque", BUS, Extra.NONE, "I"),
    Model(4, BRONTAK, "Hodman", PICKUP, Extra.NONE, "I"),
    Model(5, BRONTAK, "Homestead", ESTATE, Extra.ROOF_BOX, "I"),
    Model(9, CORVANE, "Provost", SEDAN, Extra.NONE, "I"),
    Model(10, CORVANE, "Tor", SUV, Extra.ROOF_RACK, "I"),
    Model(11, DUNMORI, "Stoop", COUPE, Extra.WING, "I"),
    Model(14, DUNMORI, "Lido", ROADSTER, Extra.NONE, "I"),
    Model(15, AVELLO, "Couplet", SEDAN, Extra.WING, "II"),
    Model(16, AVELLO, "Fell", SUV, Extra.NONE, "II"),
    Model(18, AVELLO, "Dartle", COUPE, Extra.NONE, "II"),
    Model(19, AVELLO, "Orchard", PICKUP, Extra.ROOF_RACK, "II"),
    Model(21, BRONTAK, "Pebble", CITY, Extra.ROOF_BOX, "II"),
    Model(22, BRONTAK, "Muster", BUS, Extra.BULL_BAR, "II"),
    Model(23, BRONTAK, "Breaker", ROADSTER, Extra.WING, "II"),
    Model(26, BRONTAK, "Marshal", SEDAN, Extra.NONE, "II"),
    Model(27, CORVANE, "Manor", ESTATE, Extra.NONE, "II"),
    Model(28, CORVANE, "Teamster", PICKUP, Extra.BULL_BAR, "II"),
    Model(30, CORVANE, "Quillon", COUPE, Extra.WING, "II"),
    Model(31, CORVANE, "Page", CITY, Extra.NONE, "II"),
    Model(33, DUNMORI, "Ferry", BUS, Extra.ROOF_RACK, "II"),
    Model(34, DUNMORI, "Scree", SUV, Extra.ROOF_BOX, "II"),
    Model(35, DUNMORI, "Longshore", ESTATE, Extra.ROOF_RACK, "II"),
    Model(38, DUNMORI, "Spindrift", ROADSTER, Extra.BULL_BAR, "II"),
    Model(40, AVELLO, "Shoal", ROADSTER, Extra.NONE, "III"),
    Model(41, AVELLO, "Hamper", ESTATE, Extra.ROOF_RACK, "III"),
    Model(43, BRONTAK, "Crag", SUV, Extra.BULL_BAR, "III"),
    Model(44, BRONTAK, "Flint", COUPE, Extra.WING, "III"),
    Model(46, CORVANE, "Pilgrim", BUS, Extra.ROOF_BOX, "III"),
    Model(47, CORVANE, "Legate", SEDAN, Extra.WING, "III"),
    Model(49, DUNMORI, "Minnow", CITY, Extra.ROOF_RACK, "III"),
    Model(52, DUNMORI, "Hauler", PICKUP, Extra.NONE, "III"),
)


def models_of(part: Part) -> list[Model]:
    """Returns the models in Part I, II or III."""
    return [model for model in MODELS if model.part == part]
