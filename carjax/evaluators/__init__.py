"""The evaluators that a config can list, and running them on a split."""

from collections.abc import Callable
from typing import Any

from carjax.errors import CarjaxError
from carjax.evaluators.classification import Attributes, Classification
from carjax.evaluators.evaluator import Evaluation, Evaluator, Predict
from carjax.evaluators.retrieval import Retrieval
from carjax.evaluators.verification import Verification
from carjax.experiment import Experiment
from carjax.metrics import Metric
from carjax.plugins import Registry

EVALUATORS = Registry[Callable[..., Any]](
    "evaluator",
    {
        "classification": Classification,
        "attributes": Attributes,
        "verification": Verification,
        "retrieval": Retrieval,
    },
)


def register_evaluator(name: str, evaluator: Callable[..., Any]) -> None:
    """Adds a function of `(predict, examples)`, or an `Evaluator` class, for a config to list."""
    EVALUATORS[name] = evaluator


class Evaluators:
    """Runs the evaluators that an experiment's config lists, and merges their results."""

    def __init__(self, experiment: Experiment) -> None:
        # Retrieval runs last, since it ranks by the verifier that verification fits.
        names = sorted(experiment.config.evaluators, key=lambda name: name == "retrieval")
        self._evaluators = {
            name: experiment.build(EVALUATORS[name], f"evaluator.{name}") for name in names
        }

    def __call__(self, predict: Predict) -> Evaluation:
        examples, total = predict.experiment.dataset.rows(predict.split), Evaluation()
        for name, evaluator in self._evaluators.items():
            if examples.is_empty() and not isinstance(evaluator, Evaluator):
                continue
            result = evaluator(predict, examples)
            result = result if isinstance(result, Evaluation) else Evaluation(result)
            if not all(isinstance(metric, Metric) for metric in result.metrics.values()):
                raise CarjaxError(
                    f"The evaluator {name} should give each figure as carjax.Metric(value,"
                    " higher_is_better=...), so that sweeps rank it in the right direction."
                )
            total |= result.on(predict.split)
            predict.fitted |= result.fitted
        return total
