"""Fits the "same model?" verifier on a run's embeddings, and tests it on pairs."""

import logging
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from carjax.data.table import TEST
from carjax.evaluators.evaluator import Evaluation, Evaluator, Predict
from carjax.evaluators.verification_plan import NoVerifier, Plan
from carjax.metrics import Metric
from carjax.verification.protocol import Outcomes, Result

log = logging.getLogger(__name__)

# The report keeps each ROC curve at these false-accept rates.
ROC_RATES = np.geomspace(1e-4, 1, 120)


@dataclass(eq=False)
class Verification(Evaluator):
    """Its settings are the config's `verifier` section."""

    def __post_init__(self) -> None:
        self._result: Result | None = None
        self._plan: Plan | None = None
        try:
            self._plan = Plan.of(self.experiment)
        except NoVerifier as reason:
            self._reason = str(reason)
            log.info("Skipped verification: %s.", reason)

    def __call__(self, predict: Predict, examples: pl.DataFrame) -> Evaluation:
        if self._plan is None:
            return Evaluation(fitted={"why_no_verifier": self._reason})
        tested, fixed = predict.split == TEST, self.experiment.features_are_fixed
        if self._result is None or not fixed:  # Fixed embeddings are fitted on only once.
            table = self.experiment.dataset.table
            self._result = self._plan.run(lambda r: predict(table[r]).embeddings, tested or fixed)
        metrics = _metrics(self._result.validation, "val/")
        if not tested:
            return Evaluation(metrics)
        return Evaluation(
            metrics | _metrics(self._result.test, ""),
            (partial(_tables, self.experiment.dataset.pairs, self._result.test),),
            {"verifier": self._plan.verifier(self._result)},
        )


def _metrics(outcomes: Outcomes, prefix: str) -> dict[str, Metric]:
    return {
        f"{prefix}verification/{difficulty}/{method}/{name}": Metric(
            value, higher_is_better=name != "eer"
        )
        for difficulty, methods in outcomes.items()
        for method, outcome in methods.items()
        for name, value in outcome.metrics.items()
    }


def _tables(pairs: pl.DataFrame, outcomes: Outcomes) -> dict[str, pl.DataFrame]:
    """Returns each test pair with its score, and every method's ROC curve."""
    scored, curves = [], []
    for difficulty, methods in outcomes.items():
        scores, _, threshold, _ = methods["joint_bayesian"]
        own = pairs.filter(difficulty=difficulty)
        scored.append(own.with_columns(llr=scores, accepted=scores > threshold))
        for method, (_, curve, _, _) in methods.items():
            reached = np.interp(ROC_RATES, curve.false_accepts, curve.true_accepts)
            names = {"difficulty": difficulty, "method": method}
            curves.append(
                pl.DataFrame(names | {"false_accepts": ROC_RATES, "true_accepts": reached})
            )
    return {"pairs": pl.concat(scored), "roc": pl.concat(curves)} if scored else {}
