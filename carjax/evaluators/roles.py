"""Which photos train, validate and test each head.

Classifiers use the usual splits. Attributes belong to a model, so where the data has models that
are never trained on, they are tested on those, and validated on whole models held out.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from carjax.data.splits import model_folds
from carjax.data.table import TEST, TRAIN, VAL, VERIFICATION_TRAIN, attribute_columns, in_split
from carjax.models.heads.head import Arrays
from carjax.models.network import Network

# One of so many hands of the training models validates the attributes.
ATTRIBUTE_HANDS = 6


@dataclass(frozen=True)
class Role:
    """For each row of the table, whether its labels count for classifiers and for attributes."""

    classes: np.ndarray
    attributes: np.ndarray

    @property
    def rows(self) -> np.ndarray:
        return np.flatnonzero(self.classes | self.attributes)

    def labels(self, network: Network, table: pl.DataFrame, rows: np.ndarray) -> dict[str, Arrays]:
        """The labels of `rows`, with those outside this role masked."""
        labels = {}
        for name, head in network.heads.items():
            counted = pl.Series((self.attributes if head.attribute else self.classes)[rows])
            columns = [column for column in head.columns if column in table.columns]
            labels[name] = head.encode(
                table[rows].with_columns(pl.when(counted).then(pl.col(columns)))
            )
        return labels


@dataclass(frozen=True)
class Roles:
    train: Role
    val: Role
    test: Role

    @classmethod
    def of(cls, table: pl.DataFrame, seed: int) -> Self:
        train, val, test, unseen = (
            table.select(in_split(split)).to_series().to_numpy()
            for split in (TRAIN, VAL, TEST, VERIFICATION_TRAIN)
        )
        if not any(table[name].filter(unseen).count() for name in attribute_columns(table)):
            return cls(Role(train, train), Role(val, val), Role(test, test))
        held_out = np.zeros(len(table), bool)
        if val.any():
            hands = model_folds(table.filter(train | val), ATTRIBUTE_HANDS, seed)
            held_out[train | val] = hands == ATTRIBUTE_HANDS - 1
        return cls(Role(train, train & ~held_out), Role(val, held_out), Role(test, unseen))

    def final(self) -> Role:
        """Training and validation together, for when nothing is left to choose."""
        both = self.train.classes | self.val.classes
        return Role(both, both)
