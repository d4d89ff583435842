"""The paper's region proposals (Uijlings et al. 2013), from OpenCV."""

from typing import Any

import numpy as np
from PIL import Image

from carjax.errors import CarjaxError

SIDE, COUNT = 256, 1024


def opencv() -> Any:
    try:
        from cv2 import ximgproc
    except ImportError as error:
        raise CarjaxError(
            "Selective search needs OpenCV: pip install opencv-contrib-python-headless"
        ) from error
    return ximgproc


def selective_search(pixels: np.ndarray) -> np.ndarray:
    """Returns `COUNT` normalized boxes, repeated or evenly subsampled to that number."""
    search = opencv().segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(np.asarray(Image.fromarray(pixels).resize((SIDE, SIDE)))[..., ::-1])
    search.switchToSelectiveSearchFast(base_k=50, inc_k=50)
    found = np.unique(search.process(), axis=0)  # OpenCV's own order is random.
    corners, sizes = np.hsplit(found[np.arange(COUNT) * len(found) // COUNT], 2)
    return np.hstack([corners, corners + sizes]).astype(np.float32) / SIDE
