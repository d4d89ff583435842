"""Joint Bayesian against SpeechBrain's PLDA, at the size of CompCars' Parts II and III."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.race import Race
from carjax import JointBayesian

ROWS, DIMENSIONS, CLASSES, PAIRS, ROUNDS = 11_129, 200, 111, 60_000, 10


def verifier(options: Namespace) -> Iterator[Race]:
    from speechbrain.processing.PLDA_LDA import PLDA, Ndx, StatObject_SB, fast_PLDA_scoring

    rng = np.random.default_rng(0)
    labels = rng.integers(CLASSES, size=ROWS)
    features = rng.normal(0, 0.5, (CLASSES, DIMENSIONS))[labels] + rng.normal(
        size=(ROWS, DIMENSIONS)
    )
    features = features.astype(np.float32)
    # SpeechBrain scores only whole matrices, so the pairs are one of 240 by 250.
    first, second = features[:240], features[-PAIRS // 240 :]

    def ours() -> np.ndarray:
        return JointBayesian(rounds=ROUNDS).fit(features, labels).score_all(first, second)

    def packed(rows: np.ndarray, names: np.ndarray) -> Any:
        blanks, segments = (
            np.full(len(rows), None),
            np.array([f"{n:05}" for n in range(len(rows))], object),
        )
        return StatObject_SB(
            names, segments, blanks, blanks, np.ones((len(rows), 1)), rows.astype(float)
        )

    def theirs() -> np.ndarray:
        model = PLDA(rank_f=CLASSES - 1, nb_iter=ROUNDS)
        model.plda(packed(features, labels.astype(str).astype(object)))
        enrolled, tested = (
            packed(rows, np.array([f"{n:05}" for n in range(len(rows))], object))
            for rows in (first, second)
        )
        trials = Ndx(models=enrolled.modelset, testsegs=tested.modelset)
        return fast_PLDA_scoring(
            enrolled, tested, trials, model.mean, model.F, model.Sigma
        ).scoremat

    yield Race("Joint Bayesian, fit and score", 1, {"carjax": ours, "SpeechBrain": theirs}, 0.05)
