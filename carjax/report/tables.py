"""Metrics as tables, and tables as files that are safe to open in a spreadsheet."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from carjax.storage import written_whole

ORDER = (
    *("make", "model", "year", "easy", "medium", "hard", "joint_bayesian"),
    *("top1", "top5", "top1_per_class", "accuracy", "auc", "eer", "mae"),
)
HEADINGS = {
    "top1": "top-1",
    "top5": "top-5",
    "top1_per_class": "top-1 per class",
    "ece": "calibration error",
    "mae": "mean error",
    "mean_guess_mae": "of the mean guess",
    "auc": "AUC",
    "eer": "equal error rate",
}
TASKS = {"Classification": "test/", "Attributes": "attributes/", "Verification": "verification/"}
FORMULA_START = r"^[=+\-@\t\r]"


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    rows: list[list[str]]


def result_tables(metrics: Mapping[str, float]) -> list[Table]:
    """A table for each task: its test figures or, where it has none, its validation ones."""
    tables = []
    for title, prefix in TASKS.items():
        twin = "val/" + prefix.removeprefix("test/")
        others = tuple(f"val/{other}" for other in TASKS.values() if other != prefix)
        for split, start in (("test", prefix), ("validation", twin)):
            figures = {
                tuple(name.removeprefix(start).split("/")): value
                for name, value in metrics.items()
                if name.startswith(start) and not name.startswith(others)
            }
            if figures:
                tables.append(_pivoted(f"{title}, {split}", figures))
                break
    return tables


def _pivoted(title: str, figures: dict[tuple[str, ...], float]) -> Table:
    def place(*words: str) -> list[tuple[int, str]]:
        return [(ORDER.index(word) if word in ORDER else len(ORDER), word) for word in words]

    columns = sorted({key[-1] for key in figures}, key=place)
    rows = [
        [" ".join(row).replace("_", " ")]
        + [f"{figures[*row, name]:.4f}" if (*row, name) in figures else "" for name in columns]
        for row in sorted({key[:-1] for key in figures}, key=lambda row: place(*row))
    ]
    return Table(title, ["", *(HEADINGS.get(name, name) for name in columns)], rows)


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return re.sub(FORMULA_START, r"'\g<0>", cell)


def write_csv(path: Path, table: pl.DataFrame) -> None:
    safe = table.with_columns(pl.col(pl.String).str.replace(FORMULA_START, "'$0"))
    with written_whole(path) as draft:
        safe.rename(as_text).write_csv(draft)
