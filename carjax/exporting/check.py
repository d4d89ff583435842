"""Compares an exported model's outputs with carjax's, on drawn cars."""

import logging

import numpy as np

from carjax.data.photo import Photo
from carjax.errors import CarjaxError
from carjax.models.heads.head import Arrays
from carjax.models.network import unit_length
from carjax.synthetic.body import build_car
from carjax.synthetic.designs import MODELS
from carjax.synthetic.photos import PAINTS, web_photo

log = logging.getLogger(__name__)

TOLERANCE = 1e-3  # Relative to an output's largest value, where that is above one.
LOWEST_COSINE = {"float32": 0.9999, "int8": 0.97}


def drawn_photos() -> list[Photo]:
    """Returns three cars, of different shapes, viewpoints and colors."""
    rng, shots = np.random.default_rng(0), [(4, 4, "red"), (5, 3, "white"), (6, 5, "blue")]
    return [
        Photo.open(web_photo(build_car(MODELS[n], False), viewpoint, PAINTS[color], rng)[0])
        for n, viewpoint, color in shots
    ]


def require_close(file: str, exported: Arrays, expected: Arrays) -> None:
    """Raises unless every one of a file's outputs is within the tolerance of carjax's."""
    errors = {
        name: abs(exported[name] - np.float64(values)).max() / max(abs(np.float64(values)).max(), 1)
        for name, values in expected.items()
    }
    for name, error in errors.items():
        if not error <= TOLERANCE:
            raise CarjaxError(
                f"Nothing was exported: `{name}` of {file} differs from carjax's by {error:.2g}."
            )
    log.info("%s agrees with carjax within %.0e.", file, max(errors.values()))


def require_similar(exported: np.ndarray, features: np.ndarray, precision: str) -> None:
    """Raises unless each row of exported features points the way that carjax's float32 one does."""
    distances = np.linalg.norm(unit_length(exported) - unit_length(features), axis=-1)
    cosine = 1 - distances.max() ** 2 / 2
    if not cosine >= LOWEST_COSINE[precision]:
        advice = " This backbone needs --precision float32." if precision == "int8" else ""
        raise CarjaxError(
            f"Nothing was exported: the features have a cosine of {cosine:.4f} to carjax's.{advice}"
        )
    log.info("The features have a cosine of at least %.4f to carjax's in float32.", cosine)
