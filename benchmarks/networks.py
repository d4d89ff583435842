"""Forward passes and training steps, on photos that are already decoded."""

import copy
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial

import jax
import numpy as np
import torch

from benchmarks.race import Race
from benchmarks.trainers import CLASSES, OurTrainer, TheirTrainer
from benchmarks.twins import BATCH_SIZE, DEVICE, VIT, Twins, inference, twins
from carjax.inference.embedder import Embedder

CONVOLUTIONAL = ("resnet50", "densenet121", "mobilenetv1_100", "convnext_tiny")
TOLERANCES = {"float32": 1e-2 if DEVICE == "cuda" else 1e-3, "bfloat16": 0.05}


def races(name: str, options: Namespace) -> Iterator[Race]:
    """The peer runs at carjax's precision, and in bfloat16 too."""
    precision = "bfloat16" if name == VIT else options.precision
    pair = twins(name, options.scratch)
    pixels = np.random.default_rng(0).integers(256, size=(BATCH_SIZE, 224, 224, 3), dtype=np.uint8)
    yield _forward(name, pair, precision, pixels, options)
    yield _training(name, pair, precision, pixels, options)


def _forward(
    name: str, pair: Twins, precision: str, pixels: np.ndarray, options: Namespace
) -> Race:
    inputs = pair.normalized(pixels)
    embedder = Embedder(pair.backbone.configured(precision), pair.weights, 0)
    contenders = {f"carjax {precision}": partial(embedder, pixels)}
    for theirs in dict.fromkeys([precision, "bfloat16"]):
        peer = copy.deepcopy(pair.peer).eval().to(getattr(torch, theirs))
        contenders[f"timm {theirs}"] = partial(inference(peer, theirs), inputs)
        if options.compiled and theirs == precision:
            compiled = inference(torch.compile(peer), theirs)
            contenders[f"torch.compile {theirs}"] = partial(compiled, inputs)
    if options.compiled:
        contenders["ONNX Runtime float32"] = _onnx(pair, inputs, options)
    return Race(f"{name}, forward", BATCH_SIZE, contenders, _tolerances(contenders, precision))


def _training(
    name: str, pair: Twins, precision: str, pixels: np.ndarray, options: Namespace
) -> Race:
    labels, ours = np.arange(BATCH_SIZE) % CLASSES, OurTrainer(pair, precision)
    contenders = {f"carjax {precision}": partial(ours.train, jax.device_put([(pixels, labels)]))}
    batch = (pair.normalized(pixels), torch.tensor(labels, device=DEVICE))
    for theirs in dict.fromkeys([precision, "bfloat16"]):
        contenders[f"timm {theirs}"] = partial(TheirTrainer(pair, theirs).train, [batch])
    if options.compiled and DEVICE == "cuda":
        compiled = TheirTrainer(pair, precision, compiled=True)
        contenders[f"torch.compile {precision}"] = partial(compiled.train, [batch])
    tolerances = _tolerances(contenders, precision)
    return Race(f"{name}, training step", BATCH_SIZE, contenders, tolerances, back_to_back=True)


def _tolerances(contenders: dict[str, Callable], ours: str) -> dict[str, float]:
    return {name: max(TOLERANCES[ours], TOLERANCES[name.split()[-1]]) for name in contenders}


def _onnx(pair: Twins, inputs: torch.Tensor, options: Namespace) -> Callable[[], np.ndarray]:
    import onnxruntime

    file = options.scratch / "network.onnx"
    torch.onnx.export(pair.peer.eval(), (inputs,), file, input_names=["x"], verbose=False)
    session = onnxruntime.InferenceSession(file, providers=[f"{DEVICE.upper()}ExecutionProvider"])
    feed = {"x": inputs.contiguous().cpu().numpy()}
    return lambda: session.run(None, feed)[0]
