"""Which rows train, validate and test each kind of head.

Classifiers use the usual splits. An attribute belongs to a car model, so where the data has models
that are never trained on, attributes are tested on those, and validated on whole held-out models.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from carjax.data.splits import model_folds
from carjax.data.table import TEST, TRAIN, VAL, VERIFICATION_TRAIN, attribute_columns, in_split

# Attributes are validated on one of this many folds of whole car models.
ATTRIBUTE_FOLDS = 6
REFIT = "refit"  # Training and validation rows together, for the final fit after validation.


class SplitMask(NamedTuple):
    """For each row of the table, whether its labels count for classifiers and for attributes."""

    classes: np.ndarray
    attributes: np.ndarray

    @property
    def rows(self) -> np.ndarray:
        return np.flatnonzero(self.classes | self.attributes)


def split_masks(table: pl.DataFrame, seed: int) -> dict[str, SplitMask]:
    """Returns the masks for `train`, `val`, `test` and `refit`."""
    train, val, test, unseen = (
        table.select(in_split(split)).to_series().to_numpy()
        for split in (TRAIN, VAL, TEST, VERIFICATION_TRAIN)
    )
    classes = attributes = {TRAIN: train, VAL: val, TEST: test, REFIT: train | val}
    if any(table[name].filter(unseen).count() for name in attribute_columns(table)):
        held_out = np.zeros(len(table), bool)
        if val.any():
            folds = model_folds(table.filter(train | val), ATTRIBUTE_FOLDS, seed)
            held_out[train | val] = folds == ATTRIBUTE_FOLDS - 1
        attributes = classes | {TRAIN: train & ~held_out, VAL: held_out, TEST: unseen}
    return {split: SplitMask(classes[split], attributes[split]) for split in classes}
