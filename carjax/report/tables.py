"""Metrics as tables, and tables as files that are safe to open in a spreadsheet."""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from carjax.metrics import metric_name
from carjax.report.page import fragment
from carjax.storage import atomic_write

ORDER = (
    *("make", "model", "year", "easy", "medium", "hard", "joint_bayesian"),
    *("top1", "top5", "top1_per_class", "accuracy", "auc", "eer", "mae"),
    *("object", "null", "box", "mixture", "neighbors", "pcp"),
)
HEADINGS = {
    "": "value",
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
# Each table's pattern for the names of its test metrics. A metric goes in the first that fits.
ROW, COLUMN = r"(?P<row>.+)", r"(?P<column>[^/]+)"
RULES = "(given_box/)?(null|box|mixture|neighbors)"
TASKS = {
    "Classification": f"test/{ROW}/(?P<column>top1|top5|top1_per_class|ece)",
    "Classification without the parts' features": f"without_parts/{ROW}/{COLUMN}",
    "Attributes": f"attributes/{ROW}/{COLUMN}",
    "Verification": f"verification/{ROW}/{COLUMN}",
    "Retrieval": f"retrieval/{ROW}/{COLUMN}",
    "Parts, as a mean over the main ones": f"parts/(?P<row>{RULES}|proposals)/{COLUMN}",
    "Other metrics": f"test/{ROW}(?P<column>)",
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
    """Returns a table for each task: its test figures, or else its validation ones."""
    tables, left = [], dict(metrics)
    for title, pattern in (TASKS | (DETAILS if in_full else {})).items():
        figures: dict[str, dict[tuple[str, str], float]] = {"test": {}, "validation": {}}
        for name in list(left):
            if match := re.fullmatch(pattern, metric_name(name, "test")):
                split = "validation" if name.startswith("val/") else "test"
                figures[split][match["row"], match["column"]] = left.pop(name)
        if split := next((split for split in figures if figures[split]), ""):
            tables.append(_pivoted(f"{title}, {split}", figures[split]))
    return tables


def _pivoted(title: str, figures: dict[tuple[str, str], float]) -> Table:
    def in_turn(paths: set[str]) -> list[str]:
        return sorted(paths, key=lambda path: _place(*path.split("/")))

    columns = in_turn({column for _, column in figures})
    rows = [
        [row if columns == [""] else _words(row)]
        + [f"{figures[row, c]:.4f}" if (row, c) in figures else "" for c in columns]
        for row in in_turn({row for row, _ in figures})
    ]
    return Table(title, ["", *(HEADINGS.get(name, _words(name)) for name in columns)], rows)


def _words(path: str) -> str:
    return path.replace("/", " ").replace("_", " ")


def printable(text: str) -> str:
    """Escapes control characters, which a terminal would obey and which break an SVG file."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def as_text(cell: str) -> str:
    """Puts an apostrophe before a cell that a spreadsheet would run as a formula."""
    return re.sub(FORMULA_START, r"'\g<0>", cell)


def distinct_names(names: Iterable[str]) -> list[str]:
    """Makes names unique by numbering the repeats: `level`, `level_2`."""
    distinct: dict[str, None] = {}
    for name in names:
        numbered = (f"{name}_{n}" if n > 1 else name for n in itertools.count(1))
        distinct[next(each for each in numbered if each not in distinct)] = None
    return list(distinct)


def write_csv(path: Path, table: pl.DataFrame) -> None:
    safe = table.with_columns(pl.col(pl.String).str.replace(FORMULA_START, "'$0"))
    with atomic_write(path) as draft:
        safe.rename(as_text).write_csv(draft)
