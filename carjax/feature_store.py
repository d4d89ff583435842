"""The files of the feature cache: small chunks that never change once they are written.

That lets runs share the cache with no lock, on a network file system too.
"""

import contextlib
import hashlib
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from carjax.errors import CarjaxError
from carjax.storage import PARTIAL_SUFFIX, atomic_write, cache_folder

KEY = np.dtype("S32")
DEFAULT_CAP_GB = 20
ABANDONED_SECONDS = 3600
# A chunk is written once it has either, which bounds the work that a killed run loses.
CHUNK_ROWS, CHUNK_BYTES = 256, 64_000_000
IN_MEMORY_BYTES = 500_000_000


class FeatureStore:
    """Arrays of one shape by key. `name` must change with anything else that they depend on."""

    def __init__(self, name: str) -> None:
        self._folder = cache_folder("features", name)
        self._cap = _cap_in_bytes()
        self._room = 0.0  # Bytes that may be written before the cache is measured again.

    def gather(
        self,
        keys: np.ndarray,
        shape: tuple[int, ...],
        compute: Callable[[np.ndarray], Iterable[np.ndarray]],
        agree: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> np.ndarray:
        """A row for each of the distinct `keys`, read or else computed and stored.

        Args:
          compute: given the places of the missing keys, yields their rows in batches. The last
            batch may be padded. A row of infinities marks a failure, and is not stored.
          agree: turns this host's mask of missing keys into the one that all hosts compute.
        """
        rows, absent = _matrix((len(keys), *shape)), np.ones(len(keys), bool)
        for places, stored in self._read({key: n for n, key in enumerate(keys.tolist())}):
            rows[places], absent[places] = stored, False
        missing = np.flatnonzero(agree(absent))
        done = written = 0
        for batch in compute(missing) if len(missing) else ():
            places = missing[done : done + len(batch)]
            rows[places] = batch[: len(places)]
            done += len(places)
            chunk = missing[written:done]
            full = len(chunk) >= CHUNK_ROWS or len(chunk) * rows[0].nbytes >= CHUNK_BYTES
            if full or done == len(missing):
                self._write(keys[chunk], rows[chunk])
                written = done
        return rows

    def _read(self, wanted: dict[bytes, int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the places that `wanted` gives to stored keys, and their features."""
        for path in sorted(self._folder.glob("*.npy")):
            try:
                chunk = np.load(path, mmap_mode="r")
            except (OSError, ValueError, EOFError):
                path.unlink(missing_ok=True)  # Evicted by another run just now, or damaged.
                continue
            places = np.array([wanted.get(key, -1) for key in chunk["key"].tolist()])
            if (places >= 0).any():
                with contextlib.suppress(OSError):
                    os.utime(path)
                yield places[places >= 0], chunk["features"][places >= 0]

    def _write(self, keys: np.ndarray, features: np.ndarray) -> None:
        failed = np.isinf(features).all(tuple(range(1, features.ndim)))
        if failed.all():
            return
        keys, features = keys[~failed], features[~failed]
        chunk = np.empty(
            len(keys), [("key", KEY), ("features", features.dtype, features.shape[1:])]
        )
        chunk["key"], chunk["features"] = keys, features
        if chunk.nbytes > self._room:
            self._room = self._make_room(max(chunk.nbytes, self._cap / 100))
        if chunk.nbytes > self._room:
            return
        self._room -= chunk.nbytes
        name = hashlib.sha256(keys.tobytes()).hexdigest()[:32]
        with atomic_write(self._folder / f"{name}.npy") as draft, draft.open("wb") as file:
            np.save(file, chunk)
            file.flush()
            os.fsync(file.fileno())

    def _make_room(self, needed: float) -> float:
        """Removes the chunks that have gone unused for longest, and returns the bytes then free."""
        chunks: list[tuple[float, int, Path]] = []
        for path in self._folder.parent.glob("*/*"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                if path.suffix != PARTIAL_SUFFIX:
                    chunks.append((status.st_mtime, status.st_size, path))
                elif status.st_mtime < time.time() - ABANDONED_SECONDS:
                    path.unlink()
        free = self._cap - sum(size for _, size, _ in chunks)
        for _, size, path in sorted(chunks):
            if free >= min(needed, self._cap):
                break
            path.unlink(missing_ok=True)
            free += size
        return free


def keys_of(descriptions: Iterable[Any]) -> np.ndarray:
    """A key for each of some plain values, such as tuples of text and numbers."""
    return np.array([hashlib.sha256(repr(item).encode()).hexdigest() for item in descriptions], KEY)


def _cap_in_bytes() -> float:
    text = os.environ.get("CARJAX_CACHE_GB") or DEFAULT_CAP_GB
    try:
        return float(text) * 1e9
    except ValueError as error:
        raise CarjaxError(f"CARJAX_CACHE_GB is a number of gigabytes, not {text!r}.") from error


def _matrix(shape: tuple[int, ...]) -> np.ndarray:
    """A large one lives in a file with no name, which eviction cannot reach nor a kill leave."""
    if 4 * math.prod(shape) <= IN_MEMORY_BYTES:
        return np.empty(shape, np.float32)
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        return np.memmap(file, np.float32, "w+", shape=shape)
