"""Runs every evaluation of one network on one data set, and names the figures."""

from dataclasses import dataclass, field

import jax
import numpy as np

from carjax.data.pipeline import Inputs
from carjax.data.table import Dataset
from carjax.evaluators.calibration import fit_sharpness, sharpened
from carjax.evaluators.loop import Evaluation, Passes, evaluate
from carjax.evaluators.roles import Role, Roles
from carjax.evaluators.verification_plan import Verification, verification_metrics
from carjax.models.heads.head import Arrays
from carjax.models.network import Network, Variables
from carjax.verification.protocol import Result

# The share of validation photos, all of known cars, that are called unfamiliar.
FALSE_ALARMS = 0.03


@dataclass(frozen=True)
class Calibration:
    """What validation photos settle about a trained network."""

    sharpness: dict[str, float] = field(default_factory=dict)
    familiar_from: float | None = None


@dataclass(frozen=True)
class TestResults:
    """`predictions` and `embeddings` are those of the table's `rows`."""

    metrics: dict[str, float]
    rows: np.ndarray
    predictions: dict[str, Arrays]
    embeddings: np.ndarray
    verification: Result | None


@dataclass
class Examiner:
    network: Network
    dataset: Dataset
    roles: Roles
    verification: Verification | None
    inputs: Inputs
    passes: Passes
    # Embeddings of a backbone that is all frozen never change, and so neither does this.
    _lasting_verification: Result | None = None

    def validate(self, variables: Variables) -> tuple[dict[str, float], Calibration]:
        rows, evaluation, verified = self._examine(variables, self.roles.val, tested=False)
        metrics = verification_metrics(verified.validation, "val/") if verified else {}
        own = self.roles.val.rows
        if not len(own) or evaluation is None:
            return metrics, Calibration()
        embeddings = evaluation.embeddings[np.searchsorted(rows, own)]
        labels = self.roles.val.labels(self.network, self.dataset.table, own)
        sharpness = fit_sharpness(self.network, variables, embeddings, labels)
        heads = self.passes.devices.replicate(sharpened(jax.device_get(variables.heads), sharpness))
        calibrated = evaluate(
            self.network,
            variables._replace(backbone={}, heads=heads),
            embeddings,
            np.arange(len(own)),
            labels,
            self.passes.for_features(),
        )
        calibration = Calibration(sharpness, self._familiar_from(calibrated, own))
        return self._named(calibrated, "val/", "val/") | metrics, calibration

    def test(self, variables: Variables) -> TestResults:
        rows, evaluation, verified = self._examine(variables, self.roles.test, tested=True)
        evaluation = evaluation or Evaluation({}, {}, np.empty((0, 0)))
        metrics = self._named(evaluation, "test/", "")
        if verified:
            metrics |= verification_metrics(verified.test, "")
            metrics |= verification_metrics(verified.validation, "val/")
        return TestResults(metrics, rows, evaluation.predictions, evaluation.embeddings, verified)

    def _examine(
        self, variables: Variables, role: Role, tested: bool
    ) -> tuple[np.ndarray, Evaluation | None, Result | None]:
        """One pass embeds each photo once, for the heads and for the verifier."""
        lasting, verified = not variables.backbone, self._lasting_verification
        due = self.verification if verified is None else None
        rows = np.union1d(role.rows, due.rows(tested or lasting)) if due else role.rows
        if not len(rows):
            return rows, None, verified
        labels = role.labels(self.network, self.dataset.table, rows)
        passes = self.passes.for_features() if lasting else self.passes
        evaluation = evaluate(self.network, variables, self.inputs, rows, labels, passes)
        if due:
            verified = due.run(rows, evaluation.embeddings, tested or lasting)
            self._lasting_verification = verified if lasting else None
        return rows, evaluation, verified

    def _named(self, evaluation: Evaluation, classes: str, attributes: str) -> dict[str, float]:
        return {
            (f"{attributes}attributes/" if self.network.heads[head].attribute else classes)
            + name: value
            for head, metrics in evaluation.metrics.items()
            for name, value in metrics.items()
        }

    def _familiar_from(self, evaluation: Evaluation, rows: np.ndarray) -> float | None:
        counted = self.roles.val.classes[rows]
        for predictions in evaluation.predictions.values():
            if "familiarity" in predictions and counted.any():
                return float(np.quantile(predictions["familiarity"][counted], FALSE_ALARMS))
        return None
