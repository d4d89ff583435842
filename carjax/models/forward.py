"""The one batched forward pass: it runs any function, with no gradient, over any number of rows."""

import copy
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from carjax import trace_cache
from carjax.data.prefetch import concatenate, prefetch, row_count, slice_rows
from carjax.devices import local_shard, make_mesh, replicate, replicated, shard
from carjax.errors import CarjaxError
from carjax.models import hardware
from carjax.progress import progress_bar
from carjax.threads import map_ahead

COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
# Photos in a batch, for each device. On a CPU, small batches stay in the processor's cache.
CPU_BATCH_SIZE, ACCELERATOR_BATCH_SIZE = 2, 128


# The process that first ran a model. A forked child inherits the cached value.
_first_process = functools.cache(os.getpid)


def refuse_fork() -> None:
    """Raises in a forked child, which has none of JAX's threads and would wait for them forever."""
    if os.getpid() != _first_process():
        raise CarjaxError(
            "A model cannot be used in a process that was forked after JAX started. Use threads,"
            ' or start the workers with multiprocessing.get_context("spawn") and load it in each.'
        )


def on_cpu() -> bool:
    refuse_fork()  # Every pass asks this first, before its weights are loaded or prepared.
    return hardware.target().platform == "cpu"


class Batched:
    """Jits `function(params, batch)`, where a batch is a tree of arrays with a row an example.

    Batches are padded to a few fixed sizes, and the padding is cut from the results.

    Args:
      batch_size: over all devices. By default, one that suits photos on this hardware.
      mesh: the devices to split each batch over. By default, only the first one is used.
      workers: the threads that load batches.
      exact_size: pad even a few rows to the full size, so that one program computes every row.
        A CPU, whose batches are small, always does.
      network: all that `function` depends on but its arguments. With it, a command on a CPU
        keeps the traced program for the next command.
    """

    def __init__(
        self,
        function: Callable[[Any, Any], Any],
        batch_size: int | None = None,
        mesh: Mesh | None = None,
        workers: int | None = None,
        exact_size: bool = False,
        compiler_options: dict[str, Any] = COMPILER_OPTIONS,
        network: Any = None,
    ) -> None:
        self._mesh = mesh if mesh is not None and mesh.size > 1 else None
        self._devices = self._mesh.size if self._mesh else 1
        usual = self._devices * (CPU_BATCH_SIZE if on_cpu() else ACCELERATOR_BATCH_SIZE)
        self.batch_size = -(-(batch_size or usual) // self._devices) * self._devices
        self._workers, self._exact_size, self._params = workers, exact_size or on_cpu(), None
        # With several hosts, each needs all of the results.
        outputs = replicated(self._mesh) if self._mesh and jax.process_count() > 1 else None
        if network is not None and trace_cache.enabled and on_cpu():
            processor = sorted(hardware.target().cpu_features)
            function = trace_cache.cached_function(function, (network, processor))
        self.jitted = jax.jit(function, out_shardings=outputs, compiler_options=compiler_options)

    @classmethod
    def from_config(cls, function: Callable[[Any, Any], Any], config: ConfigDict) -> Self:
        """Returns a pass over a run's photos, on every device of every host."""
        return cls(function, config.eval.batch_size, make_mesh(), config.data.workers, True)

    def bind(self, params: Any) -> Self:
        """Returns a copy that has `params` on its devices, and shares the compiled programs."""
        bound = copy.copy(self)
        bound._params = replicate(params, self._mesh) if self._mesh else jax.device_put(params)
        return bound

    def __call__(self, inputs: Any) -> Any:
        """Returns the results for rows that are all in memory, computed in this thread."""

        def take(rows: np.ndarray) -> Any:
            if rows[-1] - rows[0] == len(rows) - 1:  # With no padding, a view saves a copy.
                return slice_rows(inputs, rows[0], rows[-1] + 1)
            return jax.tree.map(lambda array: array[rows], inputs)

        count = row_count(inputs)
        results = _fetch_one_behind(self._run(take(rows)) for rows in self._rows(count))
        return concatenate(self._trimmed(results, count))

    def over(self, load: Callable[[np.ndarray], Any], count: int, title: str) -> Any:
        """Returns all the results of `stream`, joined."""
        return concatenate(self.stream(load, count, title))

    def stream(
        self, load: Callable[[np.ndarray], Any], count: int, title: str, unit: str = "photo"
    ) -> Iterator[Any]:
        """Yields the results for rows 0 to `count` in batches. `load(rows)` runs in threads."""

        def load_and_run(rows: np.ndarray) -> Any:
            return jax.device_get(self._run(load(rows)))

        if on_cpu() and self._mesh is None:  # One CPU device runs several batches side by side.
            size = self.batch_size * sum(x.nbytes for x in jax.tree.leaves(load(np.arange(1))))
            results = map_ahead(load_and_run, self._rows(count), None, self._workers, size)
        else:  # Several devices must all see the batches in one order.
            batches = prefetch(load, self._rows(count), self._workers)
            results = _fetch_one_behind(map(self._run, batches))
        with progress_bar(title, count, unit) as bar:
            for result in self._trimmed(results, count):
                bar.update(row_count(result))
                yield result

    def _rows(self, count: int) -> Iterator[np.ndarray]:
        """Yields this host's rows of each batch. The last batch is padded with the last row."""
        for start in range(0, count, self.batch_size):
            size = self.batch_size if self._exact_size else self._devices
            while size < count - start and size < self.batch_size:
                size = min(4 * size, self.batch_size)
            rows = np.arange(start, start + size).clip(max=count - 1)
            yield local_shard(rows) if self._mesh else rows

    def _run(self, batch: Any) -> Any:
        refuse_fork()
        return self.jitted(self._params, shard(batch, self._mesh) if self._mesh else batch)

    def _trimmed(self, results: Iterable[Any], count: int) -> Iterator[Any]:
        for left, result in zip(range(count, 0, -self.batch_size), results, strict=True):
            yield slice_rows(result, 0, left)


def _fetch_one_behind(results: Iterable[Any]) -> Iterator[Any]:
    """Fetches each result only once the next has been started, so that no device waits."""
    waiting = []
    for result in results:
        waiting.append(result)
        if len(waiting) > 1:
            yield jax.device_get(waiting.pop(0))
    yield from jax.device_get(waiting)
