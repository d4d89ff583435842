"""carjax: fine-grained car recognition and verification in JAX."""

from importlib import import_module
from typing import Any

# Each name is imported on first use, so that `carjax --help` does not wait for JAX.
_MODULES = {
    "CarjaxError": "errors",
    "Evaluator": "evaluators.evaluator",
    "JointBayesian": "verification.estimator",
    "Loss": "training.losses",
    "Metric": "metrics",
    "Report": "report.report",
    "audit": "jobs.audit",
    "compare": "jobs.compare",
    "draw": "inference.drawing",
    "evaluate": "jobs.evaluate",
    "export": "exporting.export",
    "grid": "jobs.sweep",
    "load": "inference.loading",
    "load_config": "config",
    "load_table": "jobs.explore",
    "override": "config",
    "register_backbone": "models.registry",
    "register_evaluator": "evaluators",
    "register_head": "models.heads",
    "register_loss": "training.losses",
    "register_source": "data.sources",
    "show": "jobs.explore",
    "sweep": "jobs.sweep",
    "track": "video",
    "train": "jobs.train",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("carjax")
    if name not in _MODULES:
        raise AttributeError(f"module 'carjax' has no attribute {name!r}")
    return getattr(import_module(f"carjax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
