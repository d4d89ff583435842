"""A sweep's one table, its plot and its page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from carjax.errors import CarjaxError
from carjax.metrics import metric_name
from carjax.report.page import write_page
from carjax.report.tables import Table, printable, result_tables, write_csv
from carjax.storage import read_json, write_bytes, write_json

if TYPE_CHECKING:
    from carjax.report.plot import Plot

SUMMARY = "sweep.json"
OUTPUTS = (SUMMARY, "sweep.csv", "sweep.png", "sweep.pdf", "report.html")
SPREAD = "/std"
# By default, points are ranked by the first of these metrics that differs between them.
HEADLINES = (
    "val/year/top1",
    "val/model/top1",
    "val/make/top1",
    "val/color/top1",
    "val/verification/hard/joint_bayesian/eer",
    "val/verification/medium/joint_bayesian/eer",
    "val/verification/hard/svm/eer",
    "val/attributes/max_speed/mae",
    "val/attributes/type/accuracy",
    "val/parts/neighbors/pcp",
    "val/retrieval/cosine/map@r",
)
MAX_SHOWN = 3


@dataclass(frozen=True)
class Row:
    settings: Mapping[str, Any]
    metrics: Mapping[str, float]
    parameters: int | None = None
    lower_is_better: Sequence[str] = ()


def is_sweep_folder(folder: Path) -> bool:
    try:
        return {"rank_by", "table"} <= set(read_json(folder / SUMMARY))
    except (OSError, CarjaxError, TypeError):
        return False


def summarize(rows: Sequence[Row], rank_by: str | None) -> tuple[pl.DataFrame, str | None]:
    """Returns the ranked table, and the metric that ranks it.

    Rows that differ only by seed become one, with each metric's mean and standard deviation.
    """
    if not rows:
        return pl.DataFrame(), None
    fields = [path for path in rows[0].settings if path != "seed"]
    table = pl.DataFrame(
        [
            {path: _text(row.settings[path]) for path in fields}
            | {"parameters": row.parameters, **row.metrics}
            for row in rows
        ],
        infer_schema_length=None,
    )
    metrics = sorted(set(table.columns) - {*fields, "parameters"})
    table = table.group_by(fields or pl.lit("all").alias("points"), maintain_order=True).agg(
        pl.len().alias("seeds"),
        pl.col("parameters").first(),
        *(figure for m in metrics for figure in (pl.mean(m), pl.std(m).alias(m + SPREAD))),
    )
    if rank_by and rank_by not in metrics:
        raise CarjaxError(f"No point has {rank_by}. See any point's metrics.json for the names.")
    rank_by = rank_by or next(iter(_headlines(table)), None)
    if rank_by:
        descending = not any(rank_by in row.lower_is_better for row in rows)
        table = table.sort(rank_by, descending=descending, nulls_last=True, maintain_order=True)
    return table, rank_by


def sweep_table(table: pl.DataFrame, rank_by: str | None) -> Table:
    """Returns the table to show, with only the headline metrics and any plugin's."""
    shown = list(dict.fromkeys(filter(None, [rank_by, *_headlines(table)])))[:MAX_SHOWN]
    shown += [name for name in _plugin_metrics(table) if name not in shown][:MAX_SHOWN]
    metrics = [m for name in shown for m in (name, metric_name(name, "test")) if m in table.columns]
    metrics = metrics or [m for m in table.columns if m.endswith("/top1")]
    rows = [
        [row[field] for field in _fields(table)]
        + [_figure(row[m], row[m + SPREAD]) for m in metrics]
        for row in table.iter_rows(named=True)
    ]
    headings = [m.replace("verification/", "").replace("attributes/", "") for m in metrics]
    return Table(f"Ranked by {rank_by}" if rank_by else "Points", _fields(table) + headings, rows)


def plot_sweep(table: pl.DataFrame, metric: str) -> "Plot":
    """Plots a metric against the backbone's size or the swept number, or else by name."""
    from carjax.report.plot import plotting  # Matplotlib is slow to import.

    fields = _fields(table)
    names = [printable(", ".join(row)) for row in table.select(fields).iter_rows()]
    numbers = table[fields[0]].cast(pl.Float64, strict=False)
    by_size = fields == ["model.backbone"] and table["parameters"].n_unique() > 1
    by_name = not by_size and (len(fields) > 1 or numbers.null_count())
    places = (table["parameters"] if by_size else numbers).to_numpy()
    size = (7, min(1.5 + 0.3 * len(table), 100) if by_name else 4.5)
    with plotting(", ".join(fields), size) as (plot, axes):
        for name in filter(
            table.columns.__contains__, dict.fromkeys([metric, metric_name(metric, "test")])
        ):
            means, spreads = table[name].to_numpy(), table[name + SPREAD].fill_null(0).to_numpy()
            x, y = (means, -np.arange(len(table))) if by_name else (places, means)
            xerr, yerr = (spreads, None) if by_name else (None, spreads)
            axes.errorbar(x, y, yerr, xerr, fmt="o", capsize=3, label=name)
        if by_name:
            axes.set_yticks(-np.arange(len(table)), names)
        else:
            if places.min() > 0 and places.max() > 10 * places.min():
                axes.set_xscale("log")
                axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
            axes.set_xlabel("parameters" if by_size else fields[0])
        for name, place, mean in zip(names if by_size else (), places, table[metric], strict=False):
            axes.annotate(name, (place, mean), (4, 4), textcoords="offset points", fontsize=8)
        axes.grid(alpha=0.3)
        plot.legend(loc="outside lower center")
    return plot


def plotted_metric(table: pl.DataFrame, rank_by: str | None) -> str | None:
    return rank_by or next((m for m in table.columns if m.endswith("/top1")), None)


def write_sweep_report(
    folder: Path,
    table: pl.DataFrame,
    rank_by: str | None,
    failures: Mapping[str, str],
    notice: str | None,
) -> None:
    about = {"rank_by": rank_by, "failures": failures, "notice": notice}
    write_json(folder / SUMMARY, about | {"table": table.to_dicts()})
    write_csv(folder / "sweep.csv", table)
    svg = None
    if metric := plotted_metric(table, rank_by):
        plot = plot_sweep(table, metric)
        for suffix in ("png", "pdf"):
            write_bytes(folder / f"sweep.{suffix}", plot.rendered(suffix))
        svg = plot.rendered("svg")
    shown = {"table": sweep_table(table, rank_by), "plot": svg}
    write_page(folder / "report.html", "sweep.html", failures=failures, notice=notice, **shown)


def rewrite_sweep_report(folder: Path) -> Path:
    saved = read_json(folder / SUMMARY)
    write_sweep_report(folder, pl.DataFrame(saved.pop("table"), infer_schema_length=None), **saved)
    return folder / "report.html"


def _headlines(table: pl.DataFrame) -> list[str]:
    present = [name for name in HEADLINES if name in table.columns]
    return (
        [name for name in present if table[name].n_unique() > 1]
        or present[:1]
        or _plugin_metrics(table)
    )


def _plugin_metrics(table: pl.DataFrame) -> list[str]:
    names = [name for name in table.columns if name.startswith("val/") and name + SPREAD in table]
    others = (t for t in result_tables(dict.fromkeys(names, 0.0)) if t.title.startswith("Other"))
    return [f"val/{name}" for other in others for name, _ in other.rows]


def _fields(table: pl.DataFrame) -> list[str]:
    """Returns the settings that tell the rows apart."""
    fields = table.columns[: table.columns.index("seeds")]
    return [field for field in fields if table[field].n_unique() > 1] or fields


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return "unset" if value is None else str(value)


def _figure(mean: float | None, spread: float | None) -> str:
    if mean is None:
        return ""
    return f"{mean:.4f}" if spread is None else f"{mean:.4f} ± {spread:.4f}"
