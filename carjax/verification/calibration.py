"""Turns a log-likelihood ratio into a probability and a decision, by held-out pairs."""

from typing import NamedTuple, Self

import numpy as np

from carjax.errors import CarjaxError

# A rate is only measured where this many held-out pairs lie beyond its threshold.
FEWEST_FALSE_ACCEPTS = 3


class Calibrator(NamedTuple):
    threshold: np.ndarray
    logistic: np.ndarray  # The slope and the intercept of the log odds, for even prior odds.
    negative_scores: np.ndarray

    @classmethod
    def fitted(cls, scores: np.ndarray, same: np.ndarray, threshold: np.ndarray) -> Self:
        from scipy.optimize import minimize

        # Platt's soft targets keep the slope finite when the two kinds do not overlap.
        targets = np.where(same, 1 - 1 / (same.sum() + 2), 1 / ((~same).sum() + 2))
        unit = np.array([float(scores.std()) or 1, 1])
        design = np.stack([scores, np.ones(len(scores))], -1) / unit

        def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            logits = design @ weights
            gradient = (_sigmoid(logits) - targets) @ design
            return (np.logaddexp(0, logits) - targets * logits).sum(), gradient

        weights = minimize(loss, np.zeros(2), jac=True).x
        return cls(np.asarray(threshold), weights / unit, np.sort(scores[~same]))

    def probability(self, scores: np.ndarray) -> np.ndarray:
        return _sigmoid(self.logistic[0] * scores + self.logistic[1])

    def threshold_at(self, false_accept_rate: float | None) -> float:
        """Without a rate, the threshold of the fewest errors."""
        if false_accept_rate is None:
            return float(self.threshold)
        lowest = FEWEST_FALSE_ACCEPTS / len(self.negative_scores)
        if not lowest <= false_accept_rate < 1:
            raise CarjaxError(
                f"The false-accept rate is a fraction from {lowest:.2g} up to 1: this model's"
                f" {len(self.negative_scores):,} held-out negative pairs measure no lower one."
            )
        return float(np.quantile(self.negative_scores, 1 - false_accept_rate))


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))
