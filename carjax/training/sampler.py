"""Chooses each step's rows. A batch depends only on the seed, the step and the batch size."""

import functools

import numpy as np


class Sampler:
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
        """Returns a step's rows, and whether each is flipped."""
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
