"""Metrics as tables, and tables as files that are safe to open in a spreadsheet."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from carjax.report.page import fragment
from carjax.storage import atomic_write

ORDER = (
    *("make", "model", "year", "easy", "medium", "hard", "joint_bayesian"),
    *("top1", "top5", "top1_per_class", "accuracy", "auc", "eer", "mae"),
    *("object", "null", "box", "mixture", "neighbors", "pcp"),
)
HEADINGS = {
    "top1": "top-1",
    "top5": "top-5",
    "top1_per_class": "top-1 per class",
    "ece": "calibration error",
    "mae": "mean error",
    "mean_guess_mae": "of the mean guess",
    "auc": "AUC",
    "pcp": "PCP",
    "recall_50": "recall at IoU 0.5",
    "recall_70": "recall at IoU 0.7",
    "eer": "equal error rate",
}
# The metrics that a table holds. Their validation twins start with val/, in place of any test/.
ROW, COLUMN = r"(?P<row>.+)", r"(?P<column>[^/]+)"
RULES = "(given_box/)?(null|box|mixture|neighbors)"
TASKS = {
    "Classification": f"test/(?!attributes/|verification/|parts/|without_parts/){ROW}/{COLUMN}",
    "Classification without the parts' features": f"without_parts/{ROW}/{COLUMN}",
    "Attributes": f"attributes/{ROW}/{COLUMN}",
    "Verification": f"verification/{ROW}/{COLUMN}",
    "Parts, as a mean over the main ones": f"parts/(?P<row>{RULES}|proposals)/{COLUMN}",
}
DETAILS = {
    "Parts found (PCP)": f"parts/(?P<column>{RULES})/{ROW}/pcp",
    "Parts detected where absent": f"parts/(?P<column>{RULES})/{ROW}/false_detections",
    "Parts among the proposals": f"parts/proposals/{ROW}/{COLUMN}",
}
FORMULA_START = r"^[=+\-@\t\r]"


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    rows: list[list[str]]

    def _repr_html_(self) -> str:
        return fragment("table", self)


def in_order(words: Iterable[str]) -> list[str]:
    return sorted(words, key=_place)


def _place(*words: str) -> list[tuple[int, str]]:
    return [(ORDER.index(word) if word in ORDER else len(ORDER), word) for word in words]


def result_tables(metrics: Mapping[str, float], in_full: bool = False) -> list[Table]:
    """A table for each task: its test figures or, where it has none, its validation ones."""
    tables = []
    for title, pattern in (TASKS | (DETAILS if in_full else {})).items():
        twin = "val/" + pattern.removeprefix("test/")
        for split, wanted in (("test", pattern), ("validation", twin)):
            matches = filter(None, (re.fullmatch(wanted, name) for name in metrics))
            if figures := {(m["row"], m["column"]): metrics[m.string] for m in matches}:
                tables.append(_pivoted(f"{title}, {split}", figures))
                break
    return tables


def _pivoted(title: str, figures: dict[tuple[str, str], float]) -> Table:
    def in_turn(paths: set[str]) -> list[str]:
        return sorted(paths, key=lambda path: _place(*path.split("/")))

    columns = in_turn({column for _, column in figures})
    rows = [
        [_words(row)] + [f"{figures[row, c]:.4f}" if (row, c) in figures else "" for c in columns]
        for row in in_turn({row for row, _ in figures})
    ]
    return Table(title, ["", *(HEADINGS.get(name, _words(name)) for name in columns)], rows)


def _words(path: str) -> str:
    return path.replace("/", " ").replace("_", " ")


def printable(text: str) -> str:
    """A name may hold characters that would steer a terminal, or break an SVG file."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return re.sub(FORMULA_START, r"'\g<0>", cell)


def write_csv(path: Path, table: pl.DataFrame) -> None:
    safe = table.with_columns(pl.col(pl.String).str.replace(FORMULA_START, "'$0"))
    with atomic_write(path) as draft:
        safe.rename(as_text).write_csv(draft)
