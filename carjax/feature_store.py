"""The cache of computed arrays, and the one rule for its keys.

Its files are small chunks that never change once written. Runs can therefore share the cache
with no lock, on a network file system too.
"""

import contextlib
import hashlib
import inspect
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np
import xxhash

from carjax.errors import CarjaxError
from carjax.storage import (
    DRAFT_SUFFIX,
    atomic_write,
    cache_folder,
    file_stamp,
    fingerprint,
    writing_to,
)

KEY = np.dtype("S32")
# Only files with this suffix are ever deleted, since the cache may be in a folder of the user's.
CHUNK_SUFFIX = ".carjax.npz"
DEFAULT_CAP_GB = 20
ABANDONED_SECONDS = 3600
# A chunk is written once it reaches either, which bounds the work that a killed run loses.
CHUNK_ROWS, CHUNK_BYTES = 256, 64_000_000
IN_MEMORY_BYTES = 500_000_000


def cache_key(*dependencies: Any) -> str:
    """Names a computation by everything that its results depend on, apart from each row's input.

    Device code counts by its lowered program, host code by its module's source, weights by their
    values or their file's stamp, and settings as they are.
    """

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, jax.stages.Lowered):
            return leaf.as_text()
        if isinstance(leaf, ModuleType):
            return inspect.getsource(leaf), getattr(leaf, "__version__", None)
        if isinstance(leaf, Path):
            return str(leaf), file_stamp(leaf)
        return checksum(leaf) if isinstance(leaf, np.ndarray | np.generic | jax.Array) else leaf

    return fingerprint(*map(describe, jax.tree.leaves(dependencies)))


def checksum(arrays: Any) -> str:
    """Returns a fast 128-bit hash of the values in a tree of arrays."""
    digest = xxhash.xxh3_128()
    for array in jax.tree.leaves(arrays):
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def keys_of(descriptions: Iterable[Any]) -> np.ndarray:
    """Returns a row's key for each of some plain values, such as tuples of text and numbers."""
    return np.array([hashlib.sha256(repr(item).encode()).hexdigest() for item in descriptions], KEY)


class FeatureStore:
    """Float32 rows of one shape, by key, for the computation that `name` (a `cache_key`) names."""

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
        """Returns a row for each of `keys`, read from the cache or else computed and stored.

        Args:
          compute: given indices into `keys`, yields those rows in batches. It is asked only once
            for a key that repeats. A row of infinities marks a failure, and is not stored.
          agree: turns this host's mask of missing keys into the one that all hosts compute.
        """
        first_of: dict[bytes, int] = {}
        firsts = np.array([first_of.setdefault(key, n) for n, key in enumerate(keys.tolist())], int)
        rows, is_first = _allocate((len(keys), *shape)), firsts == np.arange(len(keys))
        absent = is_first.copy()
        for indices, stored in self._read(first_of):
            rows[indices], absent[indices] = stored, False
        missing = np.flatnonzero(agree(absent))
        done = written = 0
        for batch in compute(missing) if len(missing) else ():
            indices = missing[done : done + len(batch)]
            rows[indices] = batch[: len(indices)]
            done += len(indices)
            chunk = missing[written:done]
            full = len(chunk) >= CHUNK_ROWS or len(chunk) * rows[0].nbytes >= CHUNK_BYTES
            if full or done == len(missing):
                self._write(keys[chunk], rows[chunk])
                written = done
        for repeat in np.flatnonzero(~is_first):
            rows[repeat] = rows[firsts[repeat]]
        return rows

    def _read(self, wanted: dict[bytes, int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the indices that `wanted` gives to stored keys, and those keys' rows."""
        for path in sorted(self._folder.glob(f"*{CHUNK_SUFFIX}")):
            try:
                with path.open("rb") as file, np.load(file) as chunk:
                    indices = np.array([wanted.get(key, -1) for key in chunk["keys"].tolist()])
                    if not (found := indices >= 0).any():
                        continue
                    stored = chunk["rows"][found]  # Reading checks the zip format's checksum.
            except Exception:  # Evicted by another run just now, or damaged in any way.
                with contextlib.suppress(OSError):
                    path.unlink()
                continue
            with contextlib.suppress(OSError):
                os.utime(path)
            yield indices[found], stored

    def _write(self, keys: np.ndarray, rows: np.ndarray) -> None:
        failed = np.isinf(rows).all(tuple(range(1, rows.ndim)))
        keys, rows = keys[~failed], rows[~failed]
        size = keys.nbytes + rows.nbytes
        if size > self._room:
            self._room = self._evict(max(size, self._cap / 100))
        if not 0 < size <= self._room:
            return
        self._room -= size
        path = self._folder / f"{checksum(keys)}{CHUNK_SUFFIX}"
        with atomic_write(path) as draft, draft.open("wb") as file:
            np.savez(file, keys=keys, rows=rows)

    def _evict(self, needed: float) -> float:
        """Removes the least recently used chunks until `needed` bytes fit, and returns the room."""
        chunks: list[tuple[float, int, Path]] = []
        for pattern in (f"*/*{CHUNK_SUFFIX}", f"*/.*{CHUNK_SUFFIX}{DRAFT_SUFFIX}"):
            for path in self._folder.parent.glob(pattern):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    if path.name.endswith(CHUNK_SUFFIX):
                        chunks.append((status.st_mtime, status.st_size, path))
                    elif status.st_mtime < time.time() - ABANDONED_SECONDS:
                        path.unlink()
        room = self._cap - sum(size for _, size, _ in chunks)
        for _, size, path in sorted(chunks):
            if room >= min(needed, self._cap):
                break
            path.unlink(missing_ok=True)
            room += size
        return room


def _cap_in_bytes() -> float:
    text = os.environ.get("CARJAX_CACHE_GB") or DEFAULT_CAP_GB
    try:
        return float(text) * 1e9
    except ValueError as error:
        raise CarjaxError(f"CARJAX_CACHE_GB is a number of gigabytes, not {text!r}.") from error


def _allocate(shape: tuple[int, ...]) -> np.ndarray:
    """Returns an empty float32 array.

    Large arrays go in an unlinked temporary file, so eviction cannot delete it and a killed run
    leaves nothing.
    """
    if (size := 4 * math.prod(shape)) <= IN_MEMORY_BYTES:
        return np.empty(shape, np.float32)
    with writing_to(cache_folder(), size), tempfile.TemporaryFile(dir=cache_folder()) as file:
        if hasattr(os, "posix_fallocate"):  # A disk that filled up later would kill the process.
            os.posix_fallocate(file.fileno(), 0, size)
        return np.memmap(file, np.float32, "w+", shape=shape)
