"""Turns a log-likelihood ratio into a probability and a decision, from held-out pairs."""

from typing import NamedTuple, Self

import numpy as np

from carjax.errors import CarjaxError

# A rate is only measured where this many held-out pairs lie beyond its threshold.
FEWEST_FALSE_ACCEPTS = 3
# With fewer, new classes passed a threshold several times as often as the fitted ones did.
FEWEST_CLASSES_FOR_A_RATE = 15


class Calibrator(NamedTuple):
    threshold: np.ndarray  # The score at which the probability is 0.5.
    logistic: np.ndarray  # The slope and the intercept of the log odds, for even prior odds.
    negative_scores: np.ndarray
    # How many classes the pairs have that the features were not trained on. Format 1 has no count.
    new_classes: np.ndarray | float = np.inf

    @classmethod
    def fitted(cls, scores: np.ndarray, same: np.ndarray, new_classes: int) -> Self:
        """Fits Platt scaling to as many positive pairs as negative ones."""
        from scipy.optimize import minimize

        # Platt's soft targets keep the slope finite when the two kinds do not overlap.
        targets = np.where(same, 1 - 1 / (same.sum() + 2), 1 / ((~same).sum() + 2))
        mean, spread = float(scores.mean()), float(scores.std()) or 1
        design = np.stack([(scores - mean) / spread, np.ones(len(scores))], -1)

        def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            logits = design @ weights
            gradient = (_sigmoid(logits) - targets) @ design
            return (np.logaddexp(0, logits) - targets * logits).sum(), gradient

        rising = [(1e-3, None), (None, None)]  # A higher score never has a lower probability.
        slope, intercept = minimize(loss, np.array([1.0, 0.0]), jac=True, bounds=rising).x
        threshold = mean - spread * intercept / slope
        logistic = np.array([1, -threshold]) * slope / spread
        return cls(np.asarray(threshold), logistic, np.sort(scores[~same]), np.array(new_classes))

    def probability(self, scores: np.ndarray) -> np.ndarray:
        return _sigmoid(self.logistic[0] * scores + self.logistic[1])

    def threshold_at(self, false_accept_rate: float | None) -> float:
        """Returns the score that this fraction of negative pairs pass, or else the default."""
        if false_accept_rate is None:
            return float(self.threshold)
        classes = float(self.new_classes)
        if classes < FEWEST_CLASSES_FOR_A_RATE:
            raise CarjaxError(
                "A false-accept rate is not measurable from so few models: it takes"
                f" {FEWEST_CLASSES_FOR_A_RATE} that the features were not trained on, and this"
                f" run's verifier had {classes:.0f}. Train on more, or with data.set_aside."
            )
        class_pairs = classes * (classes - 1) / 2
        lowest = max(FEWEST_FALSE_ACCEPTS / len(self.negative_scores), 1 / class_pairs)
        if not lowest <= false_accept_rate < 1:
            raise CarjaxError(
                f"The false-accept rate is a fraction from {lowest:.2g} up to 1. A lower one is not"
                " measurable from as few models and photos as this run's verifier had."
            )
        return float(np.quantile(self.negative_scores, 1 - false_accept_rate))


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))
