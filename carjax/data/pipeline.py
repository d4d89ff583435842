"""The Grain pipeline. A batch depends only on the seed, the step and the batch size."""

import functools
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Protocol, TypeVar

import numpy as np
import polars as pl

from carjax.data.files import read_photo
from carjax.data.images import Cropper, UnreadablePhoto
from carjax.data.table import BOX

Batch = TypeVar("Batch")


class Inputs(Protocol):
    """What a network is fed for each row of a table: pixels, or a frozen prefix's output."""

    def __getitem__(self, rows: np.ndarray) -> np.ndarray: ...


class Photos:
    def __init__(self, table: pl.DataFrame, cropper: Cropper) -> None:
        self._images = table["image"].to_list()
        self._boxes = table.select(BOX).to_numpy()
        self._cropper = cropper

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return np.stack([self._crop(row) for row in rows])

    def _crop(self, row: int) -> np.ndarray:
        image, box = self._images[row], self._boxes[row]
        try:
            return self._cropper.from_bytes(read_photo(image), None if np.isnan(box[0]) else box)
        except UnreadablePhoto as fault:
            raise UnreadablePhoto(f"{image} changed during the run. It is now {fault}.") from fault


class TrainingOrder:
    """An epoch shows each row once, and fills its last batch from its first.

    With `classes`, it instead draws rows so that every class is as likely as any other.
    """

    def __init__(
        self, rows: np.ndarray, batch_size: int, seed: int, flip: bool, classes: np.ndarray | None
    ) -> None:
        self._rows, self._seed, self._flip, self._classes = rows, seed, flip, classes
        self._shape = (steps_per_epoch(len(rows), batch_size), batch_size)
        self._epoch = functools.lru_cache(maxsize=4)(self._draw_epoch)

    def batch(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """A step's rows, and whether each is flipped."""
        epoch, number = divmod(step, self._shape[0])
        rows, flipped = self._epoch(epoch)
        return rows[number], flipped[number]

    def _draw_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([self._seed, epoch])
        if self._classes is None:
            rows = np.resize(rng.permutation(self._rows), self._shape)
        else:
            _, classes, sizes = np.unique(self._classes, return_inverse=True, return_counts=True)
            rows = rng.choice(self._rows, self._shape, p=1 / (sizes[classes] * len(sizes)))
        return rows, (rng.random(self._shape) < 0.5) & self._flip


def steps_per_epoch(rows: int, batch_size: int) -> int:
    return -(-rows // batch_size)


def padded_batches(count: int, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Positions up to `count` in equal batches, and a mask that is False on the padding."""
    positions = np.arange(steps_per_epoch(count, batch_size) * batch_size).reshape(-1, batch_size)
    return positions.clip(max=count - 1), positions < count


def prefetched(load: Callable[[int], Batch], steps: range, workers: int) -> Iterator[Batch]:
    """`load(step)` for each step in order, computed ahead in threads. Their errors surface here."""
    import grain  # Here, so that predicting does not wait for it.

    options = grain.ReadOptions(num_threads=workers, prefetch_buffer_size=2 * workers)
    batches = grain.MapDataset.range(steps.start, steps.stop).map(load).to_iter_dataset(options)
    with closing(iter(batches)) as iterator:
        yield from iterator
