"""Tells a gray, sepia or infrared photo, which shows no car's color."""

import numpy as np
from PIL import Image

from carjax.data.photo import Photo

SIDE = 56
# A pixel may differ from the tint by this many levels of 255, for noise and JPEG's errors, and by
# this fraction of the tint's own strength. All but a few pixels must.
TOLERANCE, RELATIVE_TOLERANCE, OUTLIERS = 2.5, 0.3, 0.005
# Most crops show their colors in a sparse sample. It is not averaged, so it is allowed more noise.
SAMPLE_STRIDE, SAMPLE_TOLERANCE, SAMPLE_OUTLIERS = 16, 8, 0.02


def is_monochrome(photo: Photo, crop: np.ndarray) -> bool:
    """Checks a car's crop first, which is at hand, and the whole photo only if that is gray."""
    if not _has_one_hue(crop[::SAMPLE_STRIDE, ::SAMPLE_STRIDE], SAMPLE_TOLERANCE, SAMPLE_OUTLIERS):
        return False
    # Averaging removes the false colors that JPEG leaves along edges.
    small = np.asarray(Image.fromarray(crop).reduce(max(len(crop) // SIDE, 1)))
    return _has_one_hue(small) and _has_one_hue(photo.resized(SIDE, SIDE))


def _has_one_hue(pixels: np.ndarray, levels: float = TOLERANCE, outliers: float = OUTLIERS) -> bool:
    """Whether each pixel's color follows from its brightness, as under one tint or none."""
    colors = pixels.reshape(-1, 3).T.astype(float)
    brightness = colors.mean(0)
    powers, chroma = np.stack([brightness**n for n in range(3)]), colors - brightness
    tint = np.linalg.solve(powers @ powers.T + 1e-3 * np.eye(3), powers @ chroma.T).T @ powers
    tolerance = levels + RELATIVE_TOLERANCE * abs(tint).mean()
    return bool((abs(chroma - tint) > tolerance).mean() < outliers)
