"""The retrieval metrics' time and memory, on random embeddings.

python -m benchmarks.retrieval [--photos 100000] [--classes 1000] [--peer]
"""

import argparse
import resource
import time

import numpy as np

from carjax.evaluators.retrieval import retrieval_metrics
from carjax.models.network import unit_length


def ours(embeddings: np.ndarray, classes: np.ndarray) -> list[float | None]:
    metrics = retrieval_metrics(embeddings, embeddings, classes, np.arange(len(classes)))
    return [metrics[name].compute() for name in ("recall@1", "map@r")]


def theirs(embeddings: np.ndarray, classes: np.ndarray) -> list[float]:
    from pytorch_metric_learning.evaluation import AccuracyCalculator

    names = ("precision_at_1", "mean_average_precision_at_r")
    found = AccuracyCalculator(names, k="max_bin_count").get_accuracy(embeddings, classes)
    return [found[name] for name in names]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=100_000)
    parser.add_argument("--classes", type=int, default=1_000)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--peer", action="store_true", help="run pytorch-metric-learning instead")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    classes = rng.integers(options.classes, size=options.photos)
    centers = 0.4 * rng.standard_normal((options.classes, options.width), np.float32)
    noise = rng.standard_normal((options.photos, options.width), np.float32)
    embeddings = unit_length(centers[classes] + noise)
    del noise
    start, processor = time.perf_counter(), time.process_time()
    recall, map_at_r = (theirs if options.peer else ours)(embeddings, classes)
    print(
        f"Recall@1 {recall:.6f} and MAP@R {map_at_r:.6f}, in {time.perf_counter() - start:.1f} s"
        f" ({time.process_time() - processor:.1f} s of processor time)"
        f" and {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB."
    )


if __name__ == "__main__":
    main()
