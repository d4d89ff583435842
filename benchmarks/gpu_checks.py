"""The checks that `benchmarks.gpu` runs, in processes that it starts. Each yields table rows."""

import os
import platform
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path

import jax
import numpy as np

import carjax
from benchmarks.gpu import FAILED, OK, RACES, result_file, row
from carjax.config import classifier
from carjax.data.augmentation import Augmentation
from carjax.data.files import find_photos
from carjax.data.sources import sample_folder
from carjax.devices import make_mesh, replicate, shard
from carjax.experiment import Experiment
from carjax.gpus import how_to_enable, visible_gpus
from carjax.models.backbone import Backbone
from carjax.models.families.architecture import Architecture
from carjax.models.families.dinov2 import Dinov2
from carjax.models.families.resnet import ResNet
from carjax.models.families.siglip import Siglip
from carjax.models.forward import COMPILER_OPTIONS, Batched, on_cpu
from carjax.models.heads import Categorical
from carjax.models.network import Network
from carjax.models.registry import CENTERED
from carjax.storage import write_bytes
from carjax.threads import core_count
from carjax.training.head_init import HeadInit
from carjax.training.losses import Batch, build_losses
from carjax.training.step import TrainStep

# Networks of the usual widths but few layers, with their image sizes. DINOv2 has 257 tokens.
NETWORKS = {
    "ViT": (Siglip(num_hidden_layers=2), 224),
    "DINOv2": (Dinov2(384, 4, 2, 6), 224),
    "ResNet": (ResNet((1, 1, 1, 1), bottleneck=True), 128),
    "Small DINOv2": (Dinov2(16, 1, 1, 2, 28), 28),
}
PHOTOS, CLASSES = 16, 8
# On the relative distance from the CPU's float32: of the features, and of a step's update.
# TF32 misses the first. In bfloat16, ReLUs that flip move a ResNet's update by 0.25 on a CPU too.
TOLERANCES = {"float32": (5e-5, 1e-2), "bfloat16": (3e-2, 0.5)}
RESUME_TOLERANCE = 1e-2


def machine(scratch: Path) -> Iterator[str]:
    packages = ("carjax", "jax", "jax-cuda12-plugin", "jax-cuda13-plugin", "flax", "torch", "timm")
    versions = [f"{found.name} {found.version}" for name in packages for found in _installed(name)]
    yield row("Software", "", ", ".join([f"Python {platform.python_version()}", *versions]))
    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}, {core_count()} cores"
    if not (gpus := visible_gpus()):
        yield row("Devices", "", f"{devices}." + " The networks are small." * on_cpu())
    elif on_cpu():
        yield row("Devices", FAILED, f"JAX cannot use the {gpus[0].name}. {how_to_enable(gpus[0])}")
    else:
        yield row("Devices", OK, f"{devices}, driver {gpus[0].driver}.")


def _installed(package: str) -> list[metadata.Distribution]:
    return list(metadata.distributions(name=package))[:1]


def main_job(scratch: Path) -> Iterator[str]:
    """Trains heads, a verifier and a report on an untrained frozen backbone, and predicts."""
    changes = {"data.root": scratch / "sample", "model.pretrained": False, "model.frozen": "all"}
    changes["model.backbone"] = "tiny" if on_cpu() else "siglip2_base_224"
    if on_cpu():
        changes |= {"train.epochs": 2, "train.batch_size": 64, "eval.report": False}
    start = time.monotonic()
    run = carjax.train(carjax.override(carjax.load_config("compcars"), changes), scratch / "main")
    seconds, model = time.monotonic() - start, carjax.load(run)
    answer = model.predict(next(find_photos(scratch / "sample/data/image")), detect=False)
    is_whole = answer["cars"] and (on_cpu() or (run.workdir / "report.html").exists())
    backbone = model.embedder.backbone
    yield row(
        "Main job",
        OK if is_whole else FAILED,
        f"{seconds:.0f} s on an untrained {backbone.name} in {backbone.precision}."
        f" Top-1 {run.metrics['test/model/top1']:.2f} on the drawn sample.",
    )


def resuming(scratch: Path) -> Iterator[str]:
    """Kills a fine-tune after a checkpoint, and compares its end with an unbroken run's."""
    changes = {"data.root": scratch / "sample", "train.epochs": 2, "train.batch_size": 64}
    changes |= {"eval.report": False, "verifier.enabled": False, "data.viewpoint": "front"}
    name = "compcars:recipe=finetune,backbone=tiny_vit"
    config = carjax.override(carjax.load_config(name), changes)
    unbroken = carjax.train(config, scratch / "unbroken")
    flags = [f"--config.{path}={value}" for path, value in changes.items()]
    flags += ["--config.train.checkpoint_minutes=0", f"--workdir={scratch / 'killed'}"]
    command = [sys.executable, "-m", "carjax", "train", "--config", name, *flags]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (scratch / "killed/checkpoints/2").exists():
            time.sleep(0.002)
        process.kill()
    steps = []
    resumed = carjax.train(config, scratch / "killed", lambda step, _: steps.append(step))
    if not steps or steps[0] == 1:
        raise RuntimeError("The fine-tune was not killed between two of its steps.")
    ours, theirs = (carjax.load(run).model.variables[:3] for run in (resumed, unbroken))
    gap = distance(_flat(ours), _flat(theirs))
    yield row(
        "Killed and resumed",
        OK if gap <= (0 if on_cpu() else RESUME_TOLERANCE) else FAILED,
        f"The weights differ from an unbroken run's by {gap:.0e}." if gap else "Bit for bit.",
    )


def arithmetic(scratch: Path) -> Iterator[str]:
    """Compares features and a training step, on all devices, with a CPU process's in float32."""
    names = ["Small DINOv2"] if on_cpu() else ["ViT", "DINOv2", "ResNet"]
    script = "import sys, benchmarks.gpu_checks as checks; checks.save_reference(*sys.argv[1:])"
    command = [sys.executable, "-c", script, scratch, *names]
    with subprocess.Popen(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}):
        results = {(n, p): features_and_update(*NETWORKS[n], p) for n in names for p in TOLERANCES}
    for (name, precision), ours in results.items():
        gaps = list(map(distance, ours, np.load(scratch / f"{name}.npz").values()))
        yield row(
            f"{name} in {precision}",
            OK if np.less_equal(gaps, TOLERANCES[precision]).all() else FAILED,
            f"Off the CPU's features by {gaps[0]:.0e}, and its training step by {gaps[1]:.0e}.",
        )


def save_reference(scratch: str, *names: str) -> None:
    for name in names:
        np.savez(Path(scratch, f"{name}.npz"), *features_and_update(*NETWORKS[name], "float32"))


def features_and_update(family: Architecture, size: int, precision: str) -> list[np.ndarray]:
    """Returns seeded photos' features, and what one step of SGD adds to the backbone's weights."""
    backbone, mesh = (
        Backbone("test", family, size, *CENTERED, "bilinear", precision),
        make_mesh(PHOTOS),
    )
    weights = jax.device_get(jax.jit(backbone.initial_weights)(jax.random.key(0)))
    rng = np.random.default_rng(0)
    colors = rng.integers(192, size=(PHOTOS, 1, 1, 3))
    pixels = np.uint8(colors + rng.integers(64, size=(PHOTOS, size, size, 3)))
    features = Batched(backbone.apply, PHOTOS, mesh).bind(backbone.for_inference(weights))(pixels)

    changes = {"heads.car": classifier("categorical", prior=0.0), "train.optimizer": "sgd"}
    changes |= {"train.learning_rate": 1.0, "train.backbone_rate": 1.0, "train.warmup": 0.0}
    config, width = carjax.override(carjax.load_config("custom"), changes), features.shape[1]
    network = Network(backbone, {"car": Categorical("car", tuple(map(str, range(CLASSES))))})
    experiment = Experiment(config, None, network, width, None)
    step = TrainStep(experiment, build_losses(experiment), Augmentation(), 99, 1)
    heads = HeadInit.plain(network, width, 0)
    heads.params["car"]["kernel"] = np.float32(rng.normal(0, 0.1, (width, CLASSES)))
    state, labels = replicate(jax.jit(step.init)(weights, heads), mesh), np.arange(PHOTOS) % CLASSES
    batch = shard(Batch(pixels, labels < 0, {"car": {"class": labels}}, labels, labels, {}), mesh)
    updated, _ = jax.jit(step, compiler_options=COMPILER_OPTIONS)(state, {}, batch)
    before, after = (_flat(each.variables.params["backbone"]) for each in (state, updated))
    return [features, after - before]


def _flat(arrays: object) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in jax.device_get(jax.tree.leaves(arrays))])


def distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def race(name: str, scratch: Path) -> Iterator[str]:
    from benchmarks import gpu_races  # Only this needs PyTorch.

    return gpu_races.rows(name, scratch)


def run_checks(scratch: Path, names: list[str]) -> None:
    sample = sample_folder()  # Drawn once, into the user's cache.
    with suppress(FileExistsError):
        (scratch / "sample").symlink_to(sample)
    os.environ["CARJAX_CACHE"] = str(scratch / "cache")  # So that every feature is computed.
    checks = {check.__name__: check for check in (machine, main_job, resuming, arithmetic)}
    checks |= {name: partial(race, name) for name in RACES}
    for name in names:
        rows = []
        try:
            rows.extend(checks[name](scratch))
        except Exception as error:
            frames = [
                f for f in traceback.extract_tb(error.__traceback__) if "carjax" in f.filename
            ]
            where = f"In {Path(frames[-1].filename).name}:{frames[-1].lineno}. " if frames else ""
            rows.append(row(name, FAILED, where + "".join(traceback.format_exception_only(error))))
        write_bytes(result_file(scratch, name), "\n".join(rows).encode())


if __name__ == "__main__":
    run_checks(Path(sys.argv[1]), sys.argv[2:])
