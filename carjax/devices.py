"""Data parallelism: one mesh over the devices of every host, along which batches are split."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from carjax.errors import CarjaxError
from carjax.threads import core_count, map_ahead

log = logging.getLogger(__name__)

Result = TypeVar("Result")
# Photos that one device takes at a time when nothing is learned. On a CPU, small batches stay in
# the cache, and run side by side.
PHOTOS_A_CPU, PHOTOS_AN_ACCELERATOR = 2, 128


@dataclass(frozen=True)
class Devices:
    mesh: Mesh

    @classmethod
    def dividing(cls, batch_size: int = 0) -> Self:
        """As many devices as share the batch evenly, and the same number from each host."""
        hosts, local = jax.process_count(), jax.local_device_count()
        if batch_size % hosts:
            raise CarjaxError(f"A batch of {batch_size} cannot be split evenly over {hosts} hosts.")
        each = max(n for n in range(1, local + 1) if batch_size % (n * hosts) == 0)
        if each < local:
            log.warning(
                "Using %d of %d devices, to split %d photos evenly.", each, local, batch_size
            )
        chosen = [d for host in range(hosts) for d in jax.local_devices(host)[:each]]
        return cls(Mesh(np.array(chosen), ("batch",)))

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def photo_batch_size(self, requested: int | None) -> int:
        """For a pass that learns nothing: rounded up to be split evenly, as padding is masked."""
        return (
            -(-(requested or photos_a_device() * self.mesh.size) // self.mesh.size) * self.mesh.size
        )

    def split(self, own_rows: Any) -> Any:
        """Joins each host's `own_share` into one batch, spread over the devices."""
        by_row = NamedSharding(self.mesh, PartitionSpec("batch"))
        return jax.make_array_from_process_local_data(by_row, own_rows)

    def replicate(self, arrays: Any) -> Any:
        on_host = jax.tree.map(np.asarray, arrays)
        return jax.make_array_from_process_local_data(self.replicated, on_host)


def photos_a_device() -> int:
    return PHOTOS_A_CPU if jax.default_backend() == "cpu" else PHOTOS_AN_ACCELERATOR


def batches_at_once() -> int:
    """Several devices must see their batches in one order, so only a lone CPU takes more."""
    return core_count() if jax.device_count() == 1 and jax.default_backend() == "cpu" else 1


def run_batches(step: Callable[[Any], Any], batches: Iterable[Any]) -> Iterator[Any]:
    """Each batch's result in order, fetched while later ones run, so that no device waits."""
    if (threads := batches_at_once()) > 1:
        return map_ahead(lambda batch: jax.device_get(step(batch)), batches, threads)
    return _one_behind(map(step, batches))


def _one_behind(results: Iterable[Any]) -> Iterator[Any]:
    waiting = []
    for result in results:
        waiting.append(result)
        if len(waiting) > 1:
            yield jax.device_get(waiting.pop(0))
    yield from jax.device_get(waiting)


def local_shard(batch: np.ndarray) -> np.ndarray:
    """The rows of a batch that this host loads."""
    return np.split(batch, jax.process_count())[jax.process_index()]


def is_process_zero() -> bool:
    """One host writes the run folder."""
    return jax.process_index() == 0


def on_any_host(flags: np.ndarray | bool) -> np.ndarray:
    if jax.process_count() == 1:
        return np.asarray(flags)
    return multihost_utils.process_allgather(np.asarray(flags)).any(axis=0)


def on_process_zero(action: Callable[[], Result]) -> Result | None:
    """The other hosts wait for the lead to do it, and stop too if it is refused."""
    try:
        result = action() if is_process_zero() else None
    except CarjaxError:
        on_any_host(True)
        raise
    if on_any_host(False):
        raise CarjaxError("The lead host stopped. Its log says why.")
    return result
