"""What is in a data set, and what is wrong with it."""

from collections.abc import Iterator
from typing import Any

import polars as pl
import polars.selectors as cs

from carjax.data.table import (
    EMPTY_BOX,
    IDENTITY_COLUMNS,
    LEVELS,
    SHORTER_SIDE,
    TEST,
    TRAIN,
    VAL,
    Dataset,
    in_split,
)
from carjax.data.taxonomy import class_name

TINY_SIDE = 20
Problem = dict[str, Any]


def audit_report(dataset: Dataset, screened: Dataset | None) -> dict[str, Any]:
    """`dataset` is as its source lists it. Without `screened`, no photo has been read."""
    table = dataset.table
    problems = [*_of_photos(screened), *_of_boxes(dataset, screened), *_of_labels(table)]
    training = _class_counts(dataset.rows(TRAIN))
    return {
        "dataset": dataset.name,
        "synthetic": dataset.synthetic,
        "split": dataset.split_name,
        "reading": dict(dataset.reading),
        "splits": dataset.split_sizes(),
        **training,
        "levels": {split: _class_counts(dataset.rows(split)) for split in dataset.split_sizes()},
        "pairs": dict(dataset.pairs["difficulty"].value_counts().sort("difficulty").iter_rows()),
        "photos_read": screened is not None,
        "problems": [problem for problem in problems if problem["count"]],
    }


def _class_counts(table: pl.DataFrame) -> dict[str, int]:
    paths = {f"{level}s": LEVELS[:depth] for depth, level in enumerate(LEVELS, 1)} | {
        "colors": ("color",)
    }
    return {
        name: table.drop_nulls(path[-1]).select(path).n_unique() for name, path in paths.items()
    }


def _problem(kind: str, message: str, items: Any) -> Problem:
    return {"kind": kind, "message": message, "count": len(items), "items": list(items)}


def _of_photos(screened: Dataset | None) -> Iterator[Problem]:
    if screened is None:
        return
    faults = screened.unreadable.items()
    yield _problem("missing", "Photos that are missing", [p for p, f in faults if f == "missing"])
    damaged = [f"{photo}: {fault}" for photo, fault in faults if fault != "missing"]
    yield _problem("unreadable", "Photos that cannot be read", damaged)

    table = screened.table
    across = _sets(table, ["group"], pl.n_unique("split") > 1)
    message = "Sets of copies, or of photos of one vehicle, in several splits"
    yield _problem("duplicate_across_splits", message, across)
    # Several photos of one vehicle are no problem in themselves.
    identified = pl.any_horizontal(
        False, cs.by_name(IDENTITY_COLUMNS, require_all=False).count() > 0
    )
    in_one_split = (pl.n_unique("split") == 1) & (pl.n_unique("image") > 1)
    copies = _sets(table, ["group"], in_one_split & ~identified)
    yield _problem("duplicate", "Sets of copies, which carjax's splits keep together", copies)
    # Two boxes that a table lists in one file are two cars, and may well differ.
    car = pl.when(pl.len().over("image") > 1).then(pl.struct("digest", "x1", "y1").hash())
    disagree = pl.any_horizontal(pl.col(*LEVELS, "color").drop_nulls().n_unique() > 1)
    conflicts = _sets(table.with_columns(_car=car), ["group", "_car"], disagree)
    message = "Sets of copies, or of photos of one vehicle, with different labels"
    yield _problem("conflicting_labels", message, conflicts)


def _sets(table: pl.DataFrame, keys: list[str], condition: pl.Expr) -> list[list[str]]:
    """Returns the images of each set of rows that agree in `keys` and together meet `condition`."""
    sets = table.filter(pl.len().over(keys) > 1).group_by(keys, maintain_order=True)
    images = pl.col("image").unique(maintain_order=True)
    return sets.agg(images, met=condition).filter("met")["image"].to_list()


def _of_boxes(dataset: Dataset, screened: Dataset | None) -> Iterator[Problem]:
    empty = set(dataset.table.filter(EMPTY_BOX)["image"]) | set(
        screened.empty_boxes if screened else ()
    )
    yield _problem(
        "empty_box", "Photos used whole, as their box is empty or off the photo", sorted(empty)
    )
    tiny = dataset.table.filter(~EMPTY_BOX, SHORTER_SIDE < TINY_SIDE)["image"]
    yield _problem("tiny_box", f"Boxes with a side under {TINY_SIDE} pixels", tiny)


def _of_labels(table: pl.DataFrame) -> Iterator[Problem]:
    unlabelled = pl.all_horizontal(pl.col(*LEVELS, "color").is_null())
    yield _problem("unlabelled", "Photos with no label", table.filter(unlabelled)["image"])
    if table["year"].count():
        yearless = table.filter(pl.col("year").is_null(), ~unlabelled)["image"]
        yield _problem("unknown_year", "Photos of an unknown year", yearless)
    paths = [LEVELS[:2], LEVELS, ("color",)] if table["model"].count() else [LEVELS[:1], ("color",)]
    for path in paths:
        classes = {
            split: set(
                table.filter(in_split(split)).drop_nulls(path[-1]).select(path).unique().rows()
            )
            for split in (TRAIN, VAL, TEST)
        }
        for split in (split for split, present in classes.items() if present):
            absent = sorted(map(class_name, set().union(*classes.values()) - classes[split]))
            yield _problem("absent_class", f"Classes of {path[-1]} absent from {split}", absent)
