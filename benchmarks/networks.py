"""Forward passes and training steps, on a batch that is already on the device."""

import copy
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import torch

import carjax
from benchmarks.race import Race
from benchmarks.twins import DEVICE, VIT, Twins, autocast, inference, twins
from carjax.config import classifier, override
from carjax.data.augmentation import Augmentation
from carjax.models.heads import Categorical
from carjax.models.network import Network
from carjax.training.optimizer import make_optimizer
from carjax.training.start import Start
from carjax.training.step import Batch, Targets, Update

CONVOLUTIONAL = ("resnet50", "densenet121", "mobilenetv1_100", "convnext_tiny")
BATCH_SIZE, CLASSES = 16 if DEVICE == "cpu" else 256, 196
TOLERANCES = {"float32": 1e-2 if DEVICE == "cuda" else 1e-3, "bfloat16": 0.05}


def vit(options: Namespace) -> Iterator[Race]:
    yield from _races(VIT, "bfloat16", options)


def convolutional(options: Namespace) -> Iterator[Race]:
    for name in CONVOLUTIONAL:
        yield from _races(name, options.precision, options)


def _races(name: str, precision: str, options: Namespace) -> Iterator[Race]:
    pair = twins(name, options.scratch)
    pixels = np.random.default_rng(0).integers(256, size=(BATCH_SIZE, 224, 224, 3), dtype=np.uint8)
    inputs, backbone = pair.normalized(pixels), pair.backbone.configured(precision)
    ours = partial(backbone.jitted, *jax.device_put((backbone.for_inference(pair.weights), pixels)))
    peer = copy.deepcopy(pair.peer).eval().to(getattr(torch, precision))
    forward = {f"carjax {precision}": lambda: np.asarray(ours())}
    forward[f"timm {precision}"] = partial(inference(peer, precision), inputs)
    if options.compiled:
        forward["torch.compile"] = partial(inference(torch.compile(peer), precision), inputs)
        forward["ONNX Runtime float32"] = _onnx(pair, inputs, options)
    yield Race(f"{name}, forward", BATCH_SIZE, forward, TOLERANCES[precision])
    labels = np.arange(BATCH_SIZE) % CLASSES
    steps = {
        f"carjax {precision}": _our_step(pair, precision, pixels, labels),
        f"timm {precision}": _their_step(pair, precision, inputs, labels),
    }
    yield Race(f"{name}, training step", BATCH_SIZE, steps, 0.01)


def _head_kernel(pair: Twins) -> np.ndarray:
    """Not zero, so that the two first losses agree only if the two networks do."""
    shape = (pair.peer.num_features, CLASSES)
    return np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float32)


def _our_step(pair: Twins, precision: str, pixels: np.ndarray, labels: np.ndarray) -> Callable:
    """The trainer's own update, with AdamW."""
    config = override(
        carjax.load_config("custom"), {"heads.car": classifier("categorical", prior=0.0)}
    )
    heads: dict[str, Any] = {"car": Categorical("car", tuple(map(str, range(CLASSES))))}
    network = Network(pair.backbone.configured(precision), heads)
    config.train.learning_rate = 1e-5
    update = Update(
        network, make_optimizer(config.train, network.backbone, 99), config, Augmentation(), 1
    )
    start = Start.plain(network, pair.peer.num_features)
    start.heads["car"]["kernel"] = _head_kernel(pair)
    state = jax.jit(update.initial_state, static_argnums=2)(pair.weights, start, 1)
    batch = jax.device_put(Batch(pixels, None, Targets({"car": {"class": labels}}, labels)))
    jitted = jax.jit(update, donate_argnums=0)

    def step() -> float:
        nonlocal state
        state, losses = jax.block_until_ready(jitted(state, {}, batch))
        return float(losses["car"])

    return step


def _their_step(pair: Twins, precision: str, inputs: torch.Tensor, labels: np.ndarray) -> Callable:
    peer, targets = pair.peer.train(), torch.tensor(labels, device=DEVICE)
    kernel = torch.tensor(_head_kernel(pair), device=DEVICE, requires_grad=True)
    optimizer = torch.optim.AdamW([*peer.parameters(), kernel], lr=1e-5, fused=True)
    inputs = inputs.contiguous(memory_format=torch.channels_last)

    def step() -> float:
        with autocast(precision):
            features = peer(inputs)
        scaled = torch.nn.functional.normalize(features.float()) * len(kernel) ** 0.5
        loss = torch.nn.functional.cross_entropy(scaled @ kernel, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def _onnx(pair: Twins, inputs: torch.Tensor, options: Namespace) -> Callable[[], np.ndarray]:
    import onnxruntime

    file = options.scratch / "network.onnx"
    torch.onnx.export(pair.peer.eval(), (inputs,), file, input_names=["x"], verbose=False)
    session, feed = onnxruntime.InferenceSession(file), {"x": inputs.contiguous().cpu().numpy()}
    return lambda: session.run(None, feed)[0]
