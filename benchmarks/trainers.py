"""The same classifier and AdamW on each side. `train` takes batches, and gives the last loss."""

import copy
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import torch

import carjax
from benchmarks.twins import DEVICE, Twins, autocast
from carjax.config import classifier, override
from carjax.data.augmentation import Augmentation
from carjax.experiment import Experiment
from carjax.models.forward import COMPILER_OPTIONS
from carjax.models.heads import Categorical
from carjax.models.network import Network
from carjax.training.head_init import HeadInit
from carjax.training.losses import Batch, build_losses
from carjax.training.step import TrainStep

CLASSES, LEARNING_RATE = 196, 1e-5


def _head_kernel(pair: Twins) -> np.ndarray:
    """Not zero, so that the two first losses agree only if the two networks do."""
    shape = (pair.peer.num_features, CLASSES)
    return np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float32)


class OurTrainer:
    """Runs the update that the launcher runs."""

    def __init__(self, pair: Twins, precision: str) -> None:
        changes = {
            "heads.car": classifier("categorical", prior=0.0),
            "train.learning_rate": LEARNING_RATE,
            "train.backbone_rate": 1.0,
            "train.schedule": "constant",
            "train.warmup": 0.0,
        }
        config = override(carjax.load_config("custom"), changes)
        heads: dict[str, Any] = {"car": Categorical("car", tuple(map(str, range(CLASSES))))}
        network = Network(pair.backbone.configured(precision), heads)
        experiment = Experiment(config, None, network, pair.peer.num_features, None)
        step = TrainStep(experiment, build_losses(experiment), Augmentation(), 99, 1)
        heads = HeadInit.plain(network, pair.peer.num_features, 0)
        heads.params["car"]["kernel"] = _head_kernel(pair)
        self._state = jax.jit(step.init)(pair.weights, heads)
        self._step = jax.jit(step, donate_argnums=0, compiler_options=COMPILER_OPTIONS)

    def train(self, batches: Iterable[tuple[Any, Any]]) -> float:
        for pixels, labels in batches:
            batch = Batch(pixels, labels < 0, {"car": {"class": labels}}, labels, labels, {})
            self._state, losses = self._step(self._state, {}, batch)
        jax.block_until_ready(self._state)
        return float(losses["loss"])


class TheirTrainer:
    def __init__(self, pair: Twins, precision: str, compiled: bool = False) -> None:
        peer, self._precision = copy.deepcopy(pair.peer).train(), precision
        self._kernel = torch.tensor(_head_kernel(pair), device=DEVICE, requires_grad=True)
        self._optimizer = torch.optim.AdamW(
            [*peer.parameters(), self._kernel], LEARNING_RATE, weight_decay=0, fused=True
        )
        self._peer = torch.compile(peer) if compiled else peer

    def train(self, batches: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> float:
        for inputs, labels in batches:
            with autocast(self._precision):
                features = self._peer(inputs.contiguous(memory_format=torch.channels_last))
            scaled = torch.nn.functional.normalize(features.float()) * len(self._kernel) ** 0.5
            loss = torch.nn.functional.cross_entropy(scaled @ self._kernel, labels)
            loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
        return loss.item()
