"""carjax: fine-grained car recognition and verification in JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from carjax.errors import CarjaxError

if TYPE_CHECKING:
    from carjax.config import load_config
    from carjax.experiment.evaluate import evaluate
    from carjax.experiment.train import train
    from carjax.inference.recognizer import load
    from carjax.verification.estimator import JointBayesian

__all__ = ["CarjaxError", "JointBayesian", "evaluate", "load", "load_config", "train"]

# Imported on first use, so that `carjax --help` does not wait for JAX.
_MODULES = {
    "JointBayesian": "verification.estimator",
    "evaluate": "experiment.evaluate",
    "load": "inference.recognizer",
    "load_config": "config",
    "train": "experiment.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'carjax' has no attribute {name!r}")
    return getattr(import_module(f"carjax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
