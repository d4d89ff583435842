"""A fitted Joint Bayesian model with its calibration: what a saved model verifies with."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from carjax.verification.calibration import Calibrator
from carjax.verification.joint_bayesian import JointBayesianModel


@dataclass(frozen=True)
class Verifier:
    model: JointBayesianModel
    calibrator: Calibrator

    @cached_property
    def compact(self) -> JointBayesianModel:
        """The model without the directions that add nothing to a score."""
        basis, ratios = self.model.basis, self.model.ratios
        return self.model._replace(basis=basis[:, ratios > 0], ratios=ratios[ratios > 0])

    def project(self, embeddings: np.ndarray) -> np.ndarray:
        return np.asarray(self.compact.project(embeddings))

    def verdict(self, llr: float, threshold: float) -> dict[str, Any]:
        """Returns a pair's answer, given its log-likelihood ratio."""
        return {
            "llr": round(llr, 4),
            "probability": round(float(self.calibrator.probability(np.array(llr))), 6),
            "same": llr >= threshold,
            "threshold": round(threshold, 4),
        }
