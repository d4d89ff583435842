"""What an evaluator or a head measures, and the names that its figures are saved under."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

# These tasks' test figures have no `test/` in front.
TASKS = ("attributes/", "verification/", "retrieval/", "parts/", "without_parts/")


@dataclass(frozen=True)
class Metric:
    """One figure for a whole split, or a value for each example, to be averaged.

    Attributes:
      known: marks the examples that count. By default all do.
      groups: each example's group, for the two reductions that need one.
      reduction: `mean` averages over examples, and `group_mean` over groups. `group_gap` sums
        each group, and divides the sum of their absolute values by the number of examples.
    """

    values: Any
    known: Any = None
    groups: Any = None
    reduction: Literal["mean", "group_mean", "group_gap"] = "mean"
    higher_is_better: bool = field(kw_only=True)

    def compute(self) -> float | None:
        """Returns the figure, or None if no example counts."""
        known = np.s_[:] if self.known is None else np.asarray(self.known, bool)
        values = np.atleast_1d(np.asarray(self.values, float))[known]
        if not len(values):
            return None
        if self.reduction == "mean":
            return float(values.mean())
        _, groups, sizes = np.unique(self.groups[known], return_inverse=True, return_counts=True)
        sums = np.bincount(groups, values)
        if self.reduction == "group_mean":
            return float((sums / sizes).mean())
        return float(abs(sums).sum() / len(values))


def metric_name(name: str, split: str) -> str:
    """Returns a figure's name on `split`, given its bare name or its name on the other split."""
    bare = name.removeprefix("val/").removeprefix("test/")
    return bare if split == "test" and bare.startswith(TASKS) else f"{split}/{bare}"
