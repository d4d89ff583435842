"""All that a job has found, before any of it is written."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from carjax.evaluators.examiner import TestResults
from carjax.inference.saved import SavedModel


@dataclass(frozen=True)
class Located:
    """The object and parts of the table's `rows`: [row, kind, ...] in shares, NaN if absent."""

    rows: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    truth: np.ndarray


@dataclass(frozen=True)
class Outcome:
    """`notes` has those of each of the job's training loops."""

    model: SavedModel
    scores: dict[str, float]
    results: TestResults | None = None
    notes: list[dict[str, Any]] = field(default_factory=list)
    located: Located | None = None

    @property
    def metrics(self) -> dict[str, float]:
        """The test figures, and those of each loop's last validation."""
        last = [notes["history"][-1] for notes in self.notes if notes["history"]]
        return {k: v for entry in last for k, v in entry.items() if "/" in k} | self.scores
