"""The crops of a table's rows, decoded from their files on request."""

from typing import Protocol

import numpy as np
import polars as pl

from carjax.data.images import Cropper, UnreadablePhoto
from carjax.data.photo import Photo
from carjax.data.table import BOX


class Inputs(Protocol):
    """What a network is fed for each row of a table: pixels, or its frozen stages' output."""

    def load(self, rows: np.ndarray, flipped: np.ndarray | None = None) -> np.ndarray: ...


class Crops:
    def __init__(self, table: pl.DataFrame, cropper: Cropper) -> None:
        self._images = table["image"].to_list()
        self._boxes = table.select(BOX).to_numpy()
        self._cropper = cropper

    def load(self, rows: np.ndarray, flipped: np.ndarray | None = None) -> np.ndarray:
        """Returns uint8 [row, size, size, 3], mirrored where `flipped` is true."""
        crops = np.empty((len(rows), self._cropper.size, self._cropper.size, 3), np.uint8)
        for n, row in enumerate(rows):
            if not n or row != rows[n - 1]:  # A batch is padded by repeating its last row.
                crop = self._crop(row)
            if flipped is not None and flipped[n]:
                for channel in range(3):  # Six times faster than mirroring all three at once.
                    crops[n, :, :, channel] = crop[:, ::-1, channel]
            else:
                crops[n] = crop
        return crops

    def _crop(self, row: int) -> np.ndarray:
        image, box = self._images[row], self._boxes[row]
        try:
            return Photo.open(image).crop(self._cropper, None if np.isnan(box[0]) else box)
        except UnreadablePhoto as error:
            raise UnreadablePhoto(f"{image} changed during the run. It is now {error}.") from error
