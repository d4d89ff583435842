"""Loads batches ahead in threads, for training and for passes with no gradient."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from carjax.threads import core_count, map_ahead

# A thread loads this much at a time. With a whole batch each, few would fit in `PREFETCH_BYTES`.
PIECE_BYTES = 4_000_000


def prefetch(
    load: Callable[[Any], Any], batches: Iterable[Any], workers: int | None = None
) -> Iterator[Any]:
    """Like `map(load, batches)`, but threads share each batch, and stay two batches ahead.

    A batch and its result are both trees of arrays with a row an example.
    """
    batches, workers = iter(batches), workers or core_count()
    if (first := next(batches, None)) is None:
        return
    row_bytes = sum(array.nbytes for array in jax.tree.leaves(load(slice_rows(first, 0, 1))))
    size = min(max(PIECE_BYTES // row_bytes, 1), row_count(first))

    def load_piece(piece: tuple[Any, int]) -> tuple[Any, bool]:
        batch, start = piece
        return load(slice_rows(batch, start, start + size)), start + size >= row_count(batch)

    pieces = (
        (batch, start)
        for batch in itertools.chain([first], batches)
        for start in range(0, row_count(batch), size)
    )
    ahead, loaded = 2 * max(workers, -(-row_count(first) // size)), []
    for piece, is_last in map_ahead(load_piece, pieces, ahead, workers, size * row_bytes):
        loaded.append(piece)
        if is_last:
            yield concatenate(loaded) if len(loaded) > 1 else piece
            loaded = []


def row_count(batch: Any) -> int:
    return len(jax.tree.leaves(batch)[0])


def slice_rows(batch: Any, start: int, stop: int) -> Any:
    return jax.tree.map(lambda array: array[start:stop], batch)


def concatenate(batches: Iterable[Any]) -> Any:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)
