"""The files of the feature cache: small chunks that never change once they are written.

That lets runs share the cache with no lock, on a network file system too.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from carjax.errors import CarjaxError
from carjax.storage import PARTIAL_SUFFIX, cache_folder, written_whole

KEY = np.dtype("S32")
DEFAULT_CAP_GB = 20
ABANDONED_SECONDS = 3600


class FeatureStore:
    """Features by key, for one frozen prefix."""

    def __init__(self, prefix_key: str) -> None:
        self._folder = cache_folder("features", prefix_key)
        self._cap = _cap_in_bytes()
        self._room = 0.0  # Bytes that may be written before the cache is measured again.

    def read(self, wanted: dict[bytes, int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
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

    def write(self, keys: np.ndarray, features: np.ndarray) -> None:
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
        with written_whole(self._folder / f"{name}.npy") as draft, draft.open("wb") as file:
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


def _cap_in_bytes() -> float:
    text = os.environ.get("CARJAX_CACHE_GB") or DEFAULT_CAP_GB
    try:
        return float(text) * 1e9
    except ValueError as error:
        raise CarjaxError(f"CARJAX_CACHE_GB is a number of gigabytes, not {text!r}.") from error
