"""The make > model > year tree, and the order of its classes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from carjax.data.table import LEVELS

MISSING = -1
# A make, a model and a year, or the start of those three. None is a label that nobody gave.
ClassPath = tuple[str | None, ...]


def natural_order(text: str | None) -> list[str | int]:
    """Returns a sort key that puts 2 before 10."""
    pieces = re.split(r"([0-9]+)", text or "")
    return [int(piece) if n % 2 else piece.casefold() for n, piece in enumerate(pieces)]


def class_name(path: Sequence[str | None]) -> str:
    """Joins a make, model and year into one name, leaving out those that are missing."""
    return " ".join(filter(None, path))


def full_name(level: str) -> pl.Expr:
    """Returns a row's labels down to `level` as one name, or null if it has none at that level."""
    path = pl.concat_str(LEVELS[: LEVELS.index(level) + 1], separator=" ", ignore_nulls=True)
    return pl.when(pl.col(level).is_not_null()).then(path)


@dataclass(frozen=True)
class Taxonomy:
    """A tree of classes, stored as the path from the root to each leaf, in class order."""

    leaves: tuple[ClassPath, ...]

    @classmethod
    def from_table(cls, table: pl.DataFrame) -> Self:
        """Builds the tree of a table's labels. A leaf is a path that no other path continues."""
        levels = [level for level in LEVELS if table[level].is_not_null().any()]
        paths = _paths(table, levels).with_columns(table["class_rank"])
        ranks = {row[:3]: row[3] or 0 for row in paths.group_by(LEVELS).min().iter_rows()}
        inner = {
            (*path[:depth], *[None] * (3 - depth))
            for path in ranks
            for depth in range(3)
            if any(path[depth:])
        }
        leaves = [path for path in ranks if any(path) and path not in inner]
        leaves.sort(key=lambda path: (ranks[path], *map(natural_order, path), class_name(path)))
        return cls(tuple(leaves))

    @cached_property
    def classes(self) -> dict[str, list[ClassPath]]:
        """The classes of each level that has any, as paths from the root."""
        found = {
            level: list(dict.fromkeys(leaf[:depth] for leaf in self.leaves if leaf[depth - 1]))
            for depth, level in enumerate(LEVELS, 1)
        }
        return {level: classes for level, classes in found.items() if classes}

    @cached_property
    def ancestors(self) -> dict[str, np.ndarray]:
        """For each level, an array [leaf] with the index of each leaf's class at that level."""
        return self.encode(
            pl.DataFrame(self.leaves, dict.fromkeys(LEVELS, pl.String), orient="row")
        )

    def encode(self, table: pl.DataFrame) -> dict[str, np.ndarray]:
        """Returns class indices [row] by level. Classes that the tree lacks follow its own."""
        paths = _paths(table, list(self.classes))
        return {
            level: number_rows(paths.select(LEVELS[: len(classes[0])]), classes)
            for level, classes in self.classes.items()
        }


def number_rows(labels: pl.DataFrame, classes: Sequence[ClassPath]) -> np.ndarray:
    """Returns each row's index in `classes`, or MISSING if its last label is null.

    Labels that are not in `classes` get new indices from `len(classes)` on.
    """
    known = pl.DataFrame(classes, labels.schema, orient="row")
    numbered = (
        pl.concat([known, labels.drop_nulls(labels.columns[-1])])
        .unique(maintain_order=True)
        .with_row_index("number")
    )
    found = labels.join(numbered, labels.columns, "left", nulls_equal=True, maintain_order="left")
    return found["number"].cast(pl.Int32).fill_null(MISSING).to_numpy()


def _paths(table: pl.DataFrame, levels: Sequence[str]) -> pl.DataFrame:
    """Returns the make, model and year columns, with null for levels not in `levels`.

    Where there are models, the year of a row with no model is null too.
    """
    blanks = {level: pl.lit(None, pl.String) for level in LEVELS if level not in levels}
    paths = table.select(LEVELS).with_columns(**blanks)
    if "model" in levels:
        return paths.with_columns(year=pl.when(pl.col("model").is_not_null()).then("year"))
    return paths
