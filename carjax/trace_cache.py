"""Keeps what tracing a network gives, its shapes and its program, for the next command.

JAX's own cache skips only compilation, and tracing takes longer than all else for one photo. This
one is keyed by carjax's source. It is therefore off unless the process is a command that runs
no plugin or config file: anywhere else, other code may have changed a network.
"""

import contextlib
import os
import pickle
import sys
import zlib
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from carjax.errors import CarjaxError
from carjax.plugins import source_hash
from carjax.storage import cache_folder, fingerprint, write_bytes

LIBRARIES = ("jax", "jaxlib", "flax", "einops", "numpy")
SETTINGS = ("JAX_", "XLA_", "FLAX_", "CARJAX_CPU_KERNELS")  # Prefixes of environment variables.

enabled = False


def cached[Value](description: Any, compute: Callable[[], Value]) -> Value:
    """Returns `compute()`, which may depend only on the code and on `description`'s `repr`."""
    if not enabled:
        return compute()
    # New code replaces the old code's entry, so that edits do not fill the cache.
    path = cache_folder("traced") / fingerprint(repr(description), sys.prefix)
    settings = {name: value for name, value in os.environ.items() if name.startswith(SETTINGS)}
    code = fingerprint(source_hash(), list(map(version, LIBRARIES)), settings).encode()
    with contextlib.suppress(OSError, zlib.error):  # Decompressing checks a checksum.
        if (stored := zlib.decompress(path.read_bytes())).startswith(code):
            return pickle.loads(stored.removeprefix(code))
    value = compute()
    with contextlib.suppress(OSError, CarjaxError):  # A full disk only makes the next start slower.
        write_bytes(path, zlib.compress(code + pickle.dumps(value), level=0))
    return value


def cached_function(function: Callable[..., Any], description: Any) -> Callable[..., Any]:
    """Returns a function for `jax.jit` that is traced only if its program is not in the cache."""
    import jax

    def call(*arguments: Any) -> Any:
        arrays, structure = jax.tree.flatten(arguments)
        shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]

        def export() -> bytearray:
            flat = jax.jit(lambda *arrays: function(*jax.tree.unflatten(structure, arrays)))
            return jax.export.export(flat)(*shapes).serialize()

        return jax.export.deserialize(cached((description, structure, shapes), export)).call(
            *arrays
        )

    return call
