"""The losses that a config can list."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from carjax.experiment import Experiment
from carjax.models.heads.head import Parameters
from carjax.plugins import Registry
from carjax.training.losses.distillation import Distillation
from carjax.training.losses.loss import Batch, HeadsLoss, Loss, Outputs
from carjax.training.losses.metric import ArcFace, ProxyAnchor, SupCon

LOSSES = Registry[Callable[..., Any]](
    "loss",
    {
        "heads": HeadsLoss,
        "arcface": ArcFace,
        "supcon": SupCon,
        "proxy_anchor": ProxyAnchor,
        "distillation": Distillation,
    },
)


def register_loss(name: str, loss: Callable[..., Any]) -> None:
    """Adds a function of `(outputs, batch, key)`, or a `Loss` class, for `config.losses`."""
    LOSSES[name] = loss


@dataclass(eq=False)
class _FunctionLoss(Loss):
    function: Callable[..., Any]

    def __call__(self, params: Parameters, outputs: Outputs, batch: Batch, key: jax.Array) -> Any:
        return self.function(outputs, batch, key)


def build_losses(experiment: Experiment) -> dict[str, Loss]:
    """Returns the losses that the config lists, by name."""
    config = experiment.config
    defaults: dict[str, dict[str, Any]] = {name: {} for name in config.losses}
    if config.train.angular_margin:
        defaults["arcface"] = {"margin": config.train.angular_margin}
    built = {n: experiment.build(LOSSES[n], f"loss.{n}", **given) for n, given in defaults.items()}
    return {n: f if isinstance(f, Loss) else _FunctionLoss(experiment, f) for n, f in built.items()}
