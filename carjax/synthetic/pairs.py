"""Verification pairs, chosen by the rules of the three official lists."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from carjax.synthetic.designs import Model

PAIRS_PER_LABEL = 120


@dataclass(frozen=True)
class WebPhoto:
    path: str
    model: Model
    viewpoint: int


def pair_lists(photos: Sequence[WebPhoto], rng: np.random.Generator) -> dict[str, list[str]]:
    """Returns the lines of each list, positives first. Medium and hard share their positives."""

    def choose(pairs: list[tuple[WebPhoto, WebPhoto]]) -> list[str]:
        chosen = [pairs[i] for i in rng.choice(len(pairs), PAIRS_PER_LABEL, replace=False)]
        return [f"{a.path} {b.path} {int(a.model == b.model)}" for a, b in chosen]

    same = [(a, b) for a, b in combinations(photos, 2) if a.model == b.model]
    different = [(a, b) for a, b in combinations(photos, 2) if a.model != b.model]
    positives = choose(same)
    return {
        "easy": choose([(a, b) for a, b in same if a.viewpoint == b.viewpoint])
        + choose([(a, b) for a, b in different if a.viewpoint == b.viewpoint]),
        "medium": positives + choose(different),
        "hard": positives + choose([(a, b) for a, b in different if a.model.make == b.model.make]),
    }
