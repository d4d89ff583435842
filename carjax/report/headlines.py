"""The few figures that a report leads with, each with its confidence interval."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl

from carjax.report.evidence import Evidence
from carjax.report.intervals import bootstrap, wilson
from carjax.report.published import published_figures
from carjax.report.tables import Table, in_order

UNITS = {"max_speed": " km/h", "displacement": " l"}
# A title, the metric's name, its interval, and what it was measured on.
Measure = tuple[str, str, tuple[float, float], str]


@dataclass(frozen=True)
class Headline:
    title: str
    value: str
    interval: str
    basis: str
    published: dict[str, str]


def headlines(summary: dict[str, Any], evidence: Evidence) -> list[Headline]:
    pair_counts = dict(evidence.pairs["difficulty"].value_counts().iter_rows())
    published, found = published_figures(summary["dataset"], pair_counts), []
    measures = *_classes(evidence), *_parts(evidence), *_pairs(evidence), *_attributes(evidence)
    for title, metric, (low, high), basis in measures:
        if (value := summary["metrics"].get(metric)) is None:
            continue
        unit, style = "", "{:.1%}"
        if metric.endswith("/mae"):
            unit, style = UNITS.get(metric.split("/")[1], ""), "{:.3g}" if high < 999 else "{:,.0f}"
        interval = f"{style} to {style}".format(low, high)
        found.append(
            Headline(title, style.format(value) + unit, interval, basis, published.get(metric, {}))
        )
    return found


def headline_table(found: list[Headline]) -> Table:
    rows = [
        [h.title, h.value, h.interval, h.basis, "; ".join(map(": ".join, h.published.items()))]
        for h in found
    ]
    return Table("Headline figures", ["", "test", "95% interval", "on", "published"], rows)


def _classes(evidence: Evidence) -> Iterator[Measure]:
    scored = evidence.answers.remove("attribute").drop_nulls("score")
    rates = scored.group_by("name", maintain_order=True).agg(pl.mean("score"), pl.len())
    for name, rate, count in rates.iter_rows():
        yield f"{name}, top-1", f"test/{name}/top1", wilson(rate, count), f"{count:,} photos"


def _attributes(evidence: Evidence) -> Iterator[Measure]:
    for name in evidence.answers.filter("attribute")["name"].unique(maintain_order=True):
        if len(scored := evidence.answers_to(name).drop_nulls("score")):
            kind, title = ("mae", "mean error") if scored["value"].count() else ("accuracy",) * 2
            metric = f"attributes/{name}/{kind}"
            yield f"{name.replace('_', ' ')}, {title}", metric, *_by_model(scored, "photos")


def _pairs(evidence: Evidence) -> Iterator[Measure]:
    pairs = evidence.pairs.join(evidence.photos, left_on="first", right_on="row")
    pairs = pairs.with_columns(row="first", score=pl.col("same") == pl.col("accepted"))
    for difficulty in in_order(pairs["difficulty"].unique()):
        metric = f"verification/{difficulty}/joint_bayesian/accuracy"
        chosen = pairs.filter(difficulty=difficulty)
        yield f"{difficulty} pairs, accuracy", metric, *_by_model(chosen, "pairs")


def _by_model(scored: pl.DataFrame, noun: str) -> tuple[tuple[float, float], str]:
    """A model's photos are right or wrong together, so models are what is drawn again."""
    group = pl.coalesce("car", pl.col("row").cast(pl.String))
    groups = scored.group_by(group).agg(pl.sum("score"), pl.len()).sort("car")
    interval = bootstrap(groups.select("score").to_numpy(), groups.select("len").to_numpy())
    models = scored["car"].drop_nulls().n_unique()
    return interval, f"{len(scored):,} {noun}" + f" of {models:,} models" * bool(models)


def _parts(evidence: Evidence) -> Iterator[Measure]:
    parts = evidence.parts.filter("main").sort("row", "name")
    if visible := parts["true_x1"].count():
        photos = parts["row"].n_unique()
        shown, correct = parts["true_x1"].is_not_null(), parts["correct"]
        interval = bootstrap(*(c.to_numpy().reshape(photos, -1) for c in (correct, shown)))
        metric, basis = evidence.about["part_metric"], f"{visible:,} parts in {photos:,} photos"
        yield "parts found (PCP)", metric, interval, basis
