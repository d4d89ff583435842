"""Data parallelism: one mesh over the devices of every host, and the values that hosts exchange.

A "host" is one process of a job. Several may run on one machine.
"""

import functools
import itertools
import json
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src.distributed import global_state
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from carjax.errors import CarjaxError
from carjax.gpus import how_to_enable, visible_gpus

log = logging.getLogger(__name__)

# A slow host is waited for. A dead one is noticed by its missing heartbeats instead.
WAIT_MILLISECONDS = 7 * 24 * 3600 * 1000

_exchanges = itertools.count()


def first_device() -> Any:
    """Starts JAX and returns this process's first device. It never falls back to a CPU silently."""
    try:
        device = jax.local_devices()[0]
    except RuntimeError as error:
        for gpu in visible_gpus():
            raise CarjaxError(
                f"JAX cannot start on the {gpu.name}: {error} {how_to_enable(gpu)}"
            ) from error
        raise
    if device.platform == "cpu":
        _warn_of_unused_gpu()
    return device


@functools.cache
def _warn_of_unused_gpu() -> None:
    if gpus := visible_gpus():
        log.warning(
            "This machine has a GPU (%s) that JAX cannot use, so carjax runs on the CPU. %s",
            gpus[0].name,
            how_to_enable(gpus[0]),
        )


def make_mesh(batch_size: int = 0) -> Mesh:
    """Returns a mesh of as many devices as split the batch evenly, the same number on each host."""
    hosts = jax.process_count()
    if batch_size % hosts:
        raise CarjaxError(f"A batch of {batch_size} cannot be split evenly over {hosts} hosts.")
    by_host = [jax.local_devices(host) for host in range(hosts)]
    fewest = min(map(len, by_host))
    each = max(n for n in range(1, fewest + 1) if batch_size % (n * hosts) == 0)
    if (used := each * hosts) < jax.device_count():
        log.warning(
            "Using only %d of %d devices, so that each has an equal part of the batch.",
            used,
            jax.device_count(),
        )
    mesh = Mesh(np.array([device for devices in by_host for device in devices[:each]]), ("batch",))
    if hosts > 1:
        _connect(mesh)
    return mesh


@functools.cache
def _connect(mesh: Mesh) -> None:
    """Runs a mesh's first collective, which fails unless all hosts start it within 30 seconds."""
    rows = shard(local_shard(np.zeros(mesh.size, np.float32)), mesh)
    total = jax.jit(jax.numpy.sum, out_shardings=replicated(mesh)).lower(rows).compile()
    all_gather(None)
    total(rows).block_until_ready()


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
    return global_state.process_id == 0


def all_gather[Value](value: Value) -> list[Value]:
    """Waits for all hosts, and returns each one's JSON value.

    The values go through JAX's coordination service. Unlike a collective, that needs no device,
    does not wait for the steps in flight, and has no short timeout.
    """
    if global_state.num_processes == 1:
        return [value]
    client: Any = global_state.client
    # Two folders take turns, since a fast host may write its next value while a slow one reads.
    folder = f"carjax/values/{next(_exchanges) % 2}"
    key = f"{folder}/{global_state.process_id:06}"
    client.key_value_set(key, json.dumps(value), allow_overwrite=True)
    client.wait_at_barrier(folder, WAIT_MILLISECONDS)
    return [json.loads(text) for _, text in sorted(client.key_value_dir_get(folder))]


def on_any_host(flags: np.ndarray) -> np.ndarray:
    """Returns the elementwise `or` of every host's vector of flags."""
    gathered = all_gather(np.packbits(flags).tobytes().hex())
    packed = np.bitwise_or.reduce([np.frombuffer(bytes.fromhex(h), np.uint8) for h in gathered])
    return np.unpackbits(packed, count=len(flags)).astype(bool)


def on_process_zero[Value](action: Callable[[], Value]) -> Value | None:
    """Runs `action` in process 0, while the other hosts wait. If it fails, they all raise."""
    try:
        result = action() if is_process_zero() else None
    except Exception as error:
        all_gather(str(error))
        raise
    if (message := all_gather(None)[0]) is not None:
        raise CarjaxError(message)
    return result
