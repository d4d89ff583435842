"""One jitted step turns a batch into predictions, metric sums and embeddings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from carjax.data.loading import worker_count
from carjax.data.pipeline import Inputs, padded_batches, prefetched
from carjax.devices import Devices, local_shard, run_batches
from carjax.models.heads.head import CONFIDENCE_BINS, Arrays
from carjax.models.network import Network, Variables
from carjax.progress import progress_bar

FEATURES_A_BATCH = 512


@dataclass(frozen=True)
class Passes:
    """How a pass over photos that learns nothing is batched and spread."""

    devices: Devices
    workers: int
    requested_batch_size: int | None = None

    @classmethod
    def for_config(cls, config: ConfigDict, devices: Devices) -> Self:
        return cls(devices, worker_count(config.data), config.eval.batch_size)

    def for_features(self) -> Self:
        """Heads alone take far larger batches than a backbone does."""
        return replace(self, requested_batch_size=self.requested_batch_size or FEATURES_A_BATCH)

    def map(
        self, step: Callable[[Any], Any], load: Callable[[np.ndarray], Any], count: int, title: str
    ) -> Iterator[Any]:
        """Runs `step` on `(load(positions), real)` for each batch. `real` is False on padding."""
        positions, real = padded_batches(
            count, self.devices.photo_batch_size(self.requested_batch_size)
        )
        batches = prefetched(
            lambda n: (load(local_shard(positions[n])), local_shard(real[n])),
            range(len(positions)),
            self.workers,
        )
        results = run_batches(step, map(self.devices.split, batches))
        with progress_bar(title, count, "photo") as bar:
            for result, counted in zip(results, real.sum(1), strict=True):
                bar.update(int(counted))
                yield result


@dataclass(frozen=True)
class Evaluation:
    """Metrics are by head, then by name. All else has a row for each photo evaluated."""

    metrics: dict[str, dict[str, float]]
    predictions: dict[str, Arrays]
    embeddings: np.ndarray


def evaluate(
    network: Network,
    variables: Variables,
    inputs: Inputs,
    rows: np.ndarray,
    labels: dict[str, Arrays],
    passes: Passes,
) -> Evaluation:
    """`labels` has a row for each of `rows`, which index `inputs`."""
    classes = [label.max() + 1 for label in jax.tree.leaves(labels) if label.dtype.kind == "i"]
    step = jax.jit(_step, static_argnums=(0, 1), out_shardings=passes.devices.replicated)
    results = passes.map(
        partial(step, network, int(max([CONFIDENCE_BINS, *classes])), variables),
        lambda at: (inputs[rows[at]], jax.tree.map(lambda label: label[at], labels)),
        len(rows),
        "Evaluating",
    )
    totals: dict[tuple[str, str, str], Any] = {}
    per_photo = []
    for sums, *outputs in results:
        totals = {key: totals.get(key, 0) + np.float64(value) for key, value in sums.items()}
        per_photo.append(outputs)
    metrics: dict[str, dict[str, float]] = {name: {} for name in network.heads}
    for (head, name, reduction), (values, counts) in totals.items():
        if counts.any():
            metrics[head][name] = float(
                REDUCTIONS[reduction](values[counts > 0], counts[counts > 0])
            )
    joined = jax.tree.map(lambda *batches: np.concatenate(batches)[: len(rows)], *per_photo)
    return Evaluation(metrics, *joined)


REDUCTIONS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "mean": lambda values, counts: values.sum() / counts.sum(),
    "group_mean": lambda values, counts: (values / counts).mean(),
    "group_gap": lambda values, counts: abs(values).sum() / counts.sum(),
}


def _step(network: Network, groups: int, variables: Variables, batch: Any) -> tuple[Any, ...]:
    (inputs, labels), real = batch
    predictions, embeddings = network.predict(variables, inputs)
    sums = {}
    for head in network.heads.values():
        for name, score in head.scores(predictions[head.name], labels[head.name]).items():
            counted = score.known & real
            rows = jnp.stack([jnp.where(counted, score.values, 0), counted], -1).astype(float)
            sums[head.name, name, score.reduction] = (
                rows.sum(0)[:, None]
                if score.reduction == "mean"
                else jax.ops.segment_sum(rows, score.groups, groups).T
            )
    return sums, predictions, embeddings
