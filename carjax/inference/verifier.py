"""A saved model's verifier, on features."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from carjax.errors import CarjaxError
from carjax.inference.saved import SavedModel
from carjax.models.network import unit_length
from carjax.verification.calibration import Calibrator
from carjax.verification.joint_bayesian import JointBayesianModel


@dataclass(frozen=True)
class Verifier:
    verifier: JointBayesianModel
    decision: Calibrator

    @classmethod
    def of(cls, model: SavedModel) -> Self:
        if model.verifier is None or model.decision is None:
            raise CarjaxError(f"This model has no verifier: {model.why_no_verifier}.")
        # Directions past the chosen PCA size, or with no variance between classes, score nothing.
        _, basis, ratios, _ = model.verifier
        useful = model.verifier._replace(basis=basis[:, ratios > 0], ratios=ratios[ratios > 0])
        return cls(useful, model.decision)

    def project(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(self.verifier.project(unit_length(features)))

    def score(self, first: np.ndarray, second: np.ndarray) -> float:
        return float(self.verifier.score(first, second))

    def judge(self, llr: float, threshold: float) -> dict[str, Any]:
        probability = float(self.decision.probability(np.array(llr)))
        return {
            "llr": round(llr, 4),
            "probability": round(probability, 6),
            "same": llr > threshold,
            "threshold": round(threshold, 4),
        }
