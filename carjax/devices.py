"""Data parallelism: one mesh over the devices of every host, along which batches are split."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from carjax.errors import CarjaxError

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def make_mesh(batch_size: int = 0) -> Mesh:
    """Returns a mesh of as many devices as split the batch evenly, the same number on each host."""
    hosts, local = jax.process_count(), jax.local_device_count()
    if batch_size % hosts:
        raise CarjaxError(f"A batch of {batch_size} cannot be split evenly over {hosts} hosts.")
    each = max(n for n in range(1, local + 1) if batch_size % (n * hosts) == 0)
    if each < local:
        log.warning("Using %d of %d devices, to split %d photos evenly.", each, local, batch_size)
    chosen = [device for host in range(hosts) for device in jax.local_devices(host)[:each]]
    return Mesh(np.array(chosen), ("batch",))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def batch_sharded(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec("batch"))


def replicate(arrays: Any, mesh: Mesh) -> Any:
    """Puts a copy of a tree of arrays on every device."""
    if jax.process_count() == 1:
        return jax.device_put(arrays, replicated(mesh))
    return jax.make_array_from_process_local_data(replicated(mesh), jax.device_get(arrays))


def local_shard(batch: np.ndarray) -> np.ndarray:
    """Returns the rows of a global batch that this host loads."""
    size = len(batch) // jax.process_count()
    return batch[jax.process_index() * size :][:size]


def shard(local_batch: Any, mesh: Mesh) -> Any:
    """Joins every host's `local_shard` into one global batch, split over the devices."""
    return jax.make_array_from_process_local_data(batch_sharded(mesh), local_batch)


def is_process_zero() -> bool:
    """Whether this is the one process that writes the run's folder."""
    return jax.process_index() == 0


def on_any_host(flags: np.ndarray | bool) -> np.ndarray:
    """Returns the elementwise `or` of every host's flags."""
    if jax.process_count() == 1:
        return np.asarray(flags)
    return multihost_utils.process_allgather(np.asarray(flags)).any(axis=0)


def on_process_zero(action: Callable[[], Result]) -> Result | None:
    """Runs `action` in process 0, while the other hosts wait for it."""
    try:
        result = action() if is_process_zero() else None
    except CarjaxError:
        on_any_host(True)
        raise
    if on_any_host(False):
        raise CarjaxError("Process 0 stopped. Its log says why.")
    return result
