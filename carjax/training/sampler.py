"""Chooses each step's rows. A batch depends only on the seed, the step and the batch size."""

import functools

import numpy as np


class Sampler:
    """An epoch shows each row once, and fills its last batch from its first.

    With `classes`, which has a number for each of `rows`, every class is instead as likely as any
    other. With `per_class` too, a batch holds P classes of that many rows each.
    """

    def __init__(
        self,
        rows: np.ndarray,
        batch_size: int,
        seed: int,
        flip: bool,
        classes: np.ndarray | None,
        per_class: int = 0,
    ) -> None:
        self._rows, self._seed, self._flip = rows, seed, flip
        self._classes, self._per_class = classes, per_class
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
            if self._per_class:
                rows = self._draw_by_class(rng, classes, sizes)
            else:
                rows = rng.choice(self._rows, self._shape, p=1 / (sizes[classes] * len(sizes)))
        return rows, (rng.random(self._shape) < 0.5) & self._flip

    def _draw_by_class(
        self, rng: np.random.Generator, classes: np.ndarray, sizes: np.ndarray
    ) -> np.ndarray:
        """Returns an epoch of P x K batches. A class repeats a row only once it has shown all."""
        shuffled = self._rows[np.lexsort((rng.random(len(classes)), classes))]
        starts, shown = sizes.cumsum() - sizes, np.zeros(len(sizes), int)
        batches = np.empty(self._shape, self._rows.dtype)
        for batch in batches:
            # Its view is [K, P], so that a microbatch, which is every n-th row, has whole classes.
            columns = batch.reshape(self._per_class, -1).T
            chosen = np.resize(rng.permutation(len(sizes)), len(columns))
            for column, number in zip(columns, chosen, strict=True):
                places = (shown[number] + np.arange(self._per_class)) % sizes[number]
                column[:] = shuffled[starts[number] + places]
                shown[number] += self._per_class
        return batches


def steps_per_epoch(rows: int, batch_size: int) -> int:
    return -(-rows // batch_size)
