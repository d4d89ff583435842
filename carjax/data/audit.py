"""Counts a data set's photos and classes, and lists its problems."""

from collections.abc import Iterator
from typing import Any

import polars as pl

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
CLASS_PATHS = {"makes": LEVELS[:1], "models": LEVELS[:2], "years": LEVELS, "colors": ("color",)}
Problem = dict[str, Any]


def audit_report(dataset: Dataset, checked: Dataset | None) -> dict[str, Any]:
    """Returns the report that `carjax audit` prints.

    `dataset` is as its source lists it, and `checked` is the same after its photos were read.
    """
    problems = [
        *([*_photo_problems(checked), *_duplicate_problems(checked.table)] if checked else []),
        *_box_problems(dataset.table, checked.empty_boxes if checked else ()),
        *_label_problems(dataset.table),
    ]
    return {
        "dataset": dataset.name,
        "synthetic": dataset.synthetic,
        "split": dataset.split_name,
        "reading": dict(dataset.reading),
        "splits": dataset.split_sizes(),
        **_class_counts(dataset.rows(TRAIN)),
        "levels": {split: _class_counts(dataset.rows(split)) for split in dataset.split_sizes()},
        "pairs": dict(dataset.pairs["difficulty"].value_counts().sort("difficulty").iter_rows()),
        "photos_read": checked is not None,
        "problems": [problem for problem in problems if problem["count"]],
    }


def _class_counts(table: pl.DataFrame) -> dict[str, int]:
    return {
        name: table.drop_nulls(path[-1]).select(path).n_unique()
        for name, path in CLASS_PATHS.items()
    }


def _problem(kind: str, message: str, items: Any) -> Problem:
    return {"kind": kind, "message": message, "count": len(items), "items": list(items)}


def _photo_problems(checked: Dataset) -> Iterator[Problem]:
    errors = checked.unreadable.items()
    missing = [image for image, error in errors if error == "missing"]
    yield _problem("missing", "Photos that are missing", missing)
    damaged = [f"{image}: {error}" for image, error in errors if error != "missing"]
    yield _problem("unreadable", "Photos that cannot be read", damaged)


def _duplicate_problems(table: pl.DataFrame) -> Iterator[Problem]:
    across = _sets(table, ["group"], pl.n_unique("split") > 1)
    message = "Sets of copies, or of photos of one vehicle, in several splits"
    yield _problem("duplicate_across_splits", message, across)
    # Several photos of one vehicle are no problem in themselves.
    identities = [name for name in IDENTITY_COLUMNS if name in table.columns]
    identified = pl.any_horizontal(False, pl.col(identities).count() > 0)
    in_one_split = (pl.n_unique("split") == 1) & (pl.n_unique("image") > 1)
    copies = _sets(table, ["group"], in_one_split & ~identified)
    yield _problem("duplicate", "Sets of copies, which carjax's splits keep together", copies)
    # Two boxes that a table lists in one file are two cars, and may well differ.
    car = pl.when(pl.len().over("image") > 1).then(pl.struct("digest", "x1", "y1").hash())
    disagree = pl.any_horizontal(pl.col(*LEVELS, "color").drop_nulls().n_unique() > 1)
    conflicts = _sets(table.with_columns(_car=car), ["group", "_car"], disagree)
    message = (
        "Sets of copies, or of photos of one vehicle, that differ in make, model, year or color"
    )
    yield _problem("conflicting_labels", message, conflicts)


def _sets(table: pl.DataFrame, keys: list[str], condition: pl.Expr) -> list[list[str]]:
    """Returns the images of each set of rows that agree in `keys` and together meet `condition`."""
    sets = table.filter(pl.len().over(keys) > 1).group_by(keys, maintain_order=True)
    images = pl.col("image").unique(maintain_order=True)
    return sets.agg(images, met=condition).filter("met")["image"].to_list()


def _box_problems(table: pl.DataFrame, off_the_photo: tuple[str, ...]) -> Iterator[Problem]:
    empty = sorted({*table.filter(EMPTY_BOX)["image"], *off_the_photo})
    yield _problem("empty_box", "Photos used whole, as their box is empty or off the photo", empty)
    tiny = table.filter(~EMPTY_BOX, SHORTER_SIDE < TINY_SIDE)["image"]
    yield _problem("tiny_box", f"Boxes with a side under {TINY_SIDE} pixels", tiny)


def _label_problems(table: pl.DataFrame) -> Iterator[Problem]:
    unlabelled = pl.all_horizontal(pl.col(*LEVELS, "color").is_null())
    yield _problem("unlabelled", "Photos with no label", table.filter(unlabelled)["image"])
    if table["year"].count():
        yearless = table.filter(pl.col("year").is_null(), ~unlabelled)["image"]
        yield _problem("unknown_year", "Photos of an unknown year", yearless)
    paths = [LEVELS[:2], LEVELS, ("color",)] if table["model"].count() else [LEVELS[:1], ("color",)]
    for path in paths:
        labelled = table.filter(in_split(TRAIN, VAL, TEST)).drop_nulls(path[-1])
        classes = set(labelled.select(path).unique().rows())
        for split in (TRAIN, VAL, TEST):
            if present := set(labelled.filter(in_split(split)).select(path).unique().rows()):
                absent = sorted(map(class_name, classes - present))
                yield _problem("absent_class", f"Classes of {path[-1]} absent from {split}", absent)
