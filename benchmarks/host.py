"""python -m benchmarks.host: how fast the host feeds a network that costs nothing.

Caching, fine-tuning and prediction run on 900 x 640 JPEG files, in turns with plain Pillow making
the same pixels. Each runs with a CPU's batch sizes and with an accelerator's. The check of each
file, which happens only once, is left out.
"""

import argparse
import itertools
import logging
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
from PIL import Image

import carjax
from carjax.data.files import find_photos
from carjax.data.sources import sample_folder
from carjax.huge_pages import restart_with_huge_pages
from carjax.jobs.train import TrainingJob
from carjax.models import hardware
from carjax.models.detector import ACCELERATOR_BATCH_SIZE, Detector
from carjax.models.families.architecture import Architecture
from carjax.models.features import cached_features
from carjax.models.forward import Batched, on_cpu
from carjax.threads import core_count

PHOTO_SIZE, CROP_SIZE, DETECTOR_SIZE = (900, 640), (224, 224), (448, 288)
CLASSES, PHOTOS_PER_CLASS, EPOCHS = 196, 8, 2
TARGETS = {"CPU": hardware.target, "accelerator": lambda: hardware.Hardware("gpu")}


@dataclass(frozen=True)
class FreeBackbone(Architecture):
    def stages(self, precision: str) -> dict[str, nn.Module]:
        return {"only": FewPixels()}


class FewPixels(nn.Module):
    """Scales 768 of the input's values, so that the features are as wide as SigLIP's."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        return x[:, 104:120, 104:120].reshape(-1, 768) * self.param(
            "scale", nn.initializers.ones, 768
        )


class FreeDetector(Detector):
    """Finds one car that fills each photo."""

    def __init__(self) -> None:
        def find(_: None, pixels: jax.Array) -> tuple[jax.Array, jax.Array]:
            scores = 1 - pixels[:, 0, :1, 0] / 1e4
            return jnp.broadcast_to(jnp.array([0.0, 0, 1, 1]), (len(pixels), 1, 4)), scores

        self.forward = Batched(find, 1 if on_cpu() else ACCELERATOR_BATCH_SIZE)


def write_photos(source: Path, folder: Path) -> list[str]:
    """Writes distinct photos, and their labels in photos.csv."""
    originals = [
        Image.open(path).convert("RGB").resize(PHOTO_SIZE)
        for path in itertools.islice(find_photos(source), 50)
    ]
    files = [str(folder / f"{n}.jpg") for n in range(CLASSES * PHOTOS_PER_CLASS)]
    for n, file in enumerate(files):
        originals[n % len(originals)].save(file, quality=90, comment=str(n))
    label = pl.int_range(len(files), eager=True) % CLASSES
    table = {"make": "Make" + (label // 4).cast(str), "model": "Model" + label.cast(str)}
    splits = ["val", "test"] + ["train"] * (len(files) - 2)
    pl.DataFrame({"image": files, **table, "split": splits}).write_csv(folder / "photos.csv")
    return files


def pillow(files: list[str], sizes: list[tuple[int, int]]) -> None:
    """Decodes each file at the smallest size that will do, and resizes it to each of `sizes`."""

    def decode(some: np.ndarray) -> None:
        for file, size in itertools.product(some, sizes):
            with Image.open(file) as image:
                image.draft(None, size)
                np.asarray(image.resize(size, Image.Resampling.BILINEAR))

    with ThreadPoolExecutor(core_count()) as pool:
        list(pool.map(decode, np.array_split(files, 8 * core_count())))


def rate(work: Callable[[], object], photos: int) -> float:
    start = time.perf_counter()
    work()
    return photos / (time.perf_counter() - start)


class Jobs:
    """Each method runs one job, and returns its photos a second."""

    def __init__(self, files: list[str], scratch: Path) -> None:
        self._files, self._scratch, self._model = files, scratch, None
        changes = {"data.root": Path(files[0]).with_name("photos.csv"), "train.epochs": EPOCHS}
        # The random crop is left out, since it is the device's work.
        changes |= {"augment.crop": 0.0, "eval.report": False, "verifier.enabled": False}
        config = carjax.load_config("custom:recipe=finetune,backbone=free")
        self._config = carjax.override(config, changes)
        self._experiment = TrainingJob(self._config, scratch / "unused").experiment

    def caching(self) -> float:
        backbone, table = self._experiment.network.backbone, self._experiment.dataset.table
        # New weights, so that no feature is found in the cache.
        weights = {"only": {"params": {"scale": np.random.default_rng().random(768, np.float32)}}}
        return rate(partial(cached_features, backbone, weights, 0, table, self._config), len(table))

    def fine_tuning(self) -> float:
        times = {}

        def note(step: int, metrics: dict[str, float]) -> None:
            if "train/loss" in metrics:
                times[step] = time.perf_counter()

        run = carjax.train(self._config, tempfile.mkdtemp(dir=self._scratch), note)
        self._model = self._model or carjax.load(run)
        # The first steps find their batches loaded already, and the last ones load no more.
        _, _, first, *_, last, _ = sorted(times)
        return (last - first) * self._config.train.batch_size / (times[last] - times[first])

    def predict(self, detect: bool) -> float:
        if "detector" not in vars(self._model):
            self._model.detector = FreeDetector()
        return rate(partial(self._model.predict, self._files, detect), len(self._files))


def measure(files: list[str], jobs: Jobs, rounds: int) -> dict[str, np.ndarray]:
    """Returns each job's rate and Pillow's in every round, after a round that compiles."""
    plain = {
        "Caching features": jobs.caching,
        "Fine-tuning": jobs.fine_tuning,
        "`predict`, no detection": partial(jobs.predict, False),
    }
    groups = [
        ([CROP_SIZE], plain),
        ([DETECTOR_SIZE, CROP_SIZE], {"`predict`": partial(jobs.predict, True)}),
    ]
    rates: dict[str, list] = {}
    for _, (sizes, works) in itertools.product(range(rounds + 1), groups):
        theirs = rate(partial(pillow, files[::2], sizes), len(files[::2]))
        for name, work in works.items():
            rates.setdefault(name, []).append((work(), theirs))
    return {name: np.array(pairs[1:]) for name, pairs in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of photos; by default, drawn ones")
    parser.add_argument("--batches", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("carjax").setLevel(logging.ERROR)
    carjax.register_backbone("free", FreeBackbone())
    source = options.photos or sample_folder() / "data/image"
    print("| Job | Batch sizes | Photos a second a core | Pillow's | Ratio (range) |")
    print("| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CARJAX_CACHE"] = f"{scratch}/cache"
        files = write_photos(source, Path(scratch))
        for batches in options.batches:
            with mock.patch.object(hardware, "target", TARGETS[batches]):
                measured = measure(files, Jobs(files, Path(scratch)), options.rounds)
            for name, rates in measured.items():
                ours, theirs = np.median(rates, axis=0) / core_count()
                low, middle, high = np.quantile(rates[:, 0] / rates[:, 1], [0, 0.5, 1])
                ratio = f"{middle:.2f} ({low:.2f} to {high:.2f})"
                print(f"| {name} | {batches} | {ours:.0f} | {theirs:.0f} | {ratio} |", flush=True)


if __name__ == "__main__":
    restart_with_huge_pages()  # As the commands do.
    main()
