"""The few figures that a report leads with, each with its confidence interval."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from carjax.report.intervals import bootstrap, wilson
from carjax.report.predictions import SavedPredictions
from carjax.report.published import published_figures
from carjax.report.tables import Table, in_order

UNITS = {"max_speed": " km/h", "displacement": " l"}


class Measure(NamedTuple):
    """A test metric as the sums behind it, from which its confidence interval follows.

    `sums` and `counts` are [unit, column]. A unit is what a bootstrap resamples: a photo, or a car
    model with all its photos. The metric is the mean over columns of total sum over total count.
    """

    title: str
    metric: str
    sums: np.ndarray
    counts: np.ndarray
    basis: str

    def interval(self) -> tuple[float, float]:
        if self.metric.endswith("/top1"):
            return wilson(self.sums.mean(), len(self.sums))
        return bootstrap(self.sums, self.counts)


@dataclass(frozen=True)
class Headline:
    title: str
    value: str
    interval: str
    basis: str
    published: dict[str, str]


def headlines(summary: dict[str, Any], tested: SavedPredictions) -> list[Headline]:
    pair_counts = dict(tested.pairs["difficulty"].value_counts().iter_rows())
    published, found = published_figures(summary["dataset"], pair_counts), []
    for measure in measures(tested):
        (title, metric, _, _, basis), (low, high) = measure, measure.interval()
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


def measures(tested: SavedPredictions) -> list[Measure]:
    return [*_classes(tested), *_parts(tested), *_pairs(tested), *_attributes(tested)]


def _classes(tested: SavedPredictions) -> Iterator[Measure]:
    scored = tested.answers.remove("attribute").drop_nulls("score")
    for (name,), answers in scored.group_by("name", maintain_order=True):
        right, basis = answers.sort("row").select("score").to_numpy(), f"{len(answers):,} photos"
        yield Measure(f"{name}, top-1", f"test/{name}/top1", right, np.ones_like(right), basis)


def _attributes(tested: SavedPredictions) -> Iterator[Measure]:
    for name in tested.answers.filter("attribute")["name"].unique(maintain_order=True):
        if len(scored := tested.answers_to(name).drop_nulls("score")):
            kind, title = ("mae", "mean error") if scored["value"].count() else ("accuracy",) * 2
            metric = f"attributes/{name}/{kind}"
            yield _by_model(f"{name.replace('_', ' ')}, {title}", metric, scored, "photos")


def _pairs(tested: SavedPredictions) -> Iterator[Measure]:
    pairs = tested.pairs.join(tested.photos, left_on="first", right_on="row")
    pairs = pairs.with_columns(row="first", score=pl.col("same") == pl.col("accepted"))
    for difficulty in in_order(pairs["difficulty"].unique()):
        metric = f"verification/{difficulty}/joint_bayesian/accuracy"
        chosen = pairs.filter(difficulty=difficulty)
        yield _by_model(f"{difficulty} pairs, accuracy", metric, chosen, "pairs")


def _by_model(title: str, metric: str, scored: pl.DataFrame, noun: str) -> Measure:
    """Sums the scores by car model, since one model's photos tend to be right or wrong together."""
    group = pl.coalesce("car", pl.col("row").cast(pl.String))
    groups = scored.group_by(group).agg(pl.sum("score"), pl.len()).sort("car")
    models = scored["car"].drop_nulls().n_unique()
    basis = f"{len(scored):,} {noun}" + (f" of {models:,} models" if models else "")
    return Measure(title, metric, groups[["score"]].to_numpy(), groups[["len"]].to_numpy(), basis)


def _parts(tested: SavedPredictions) -> Iterator[Measure]:
    parts = tested.parts.filter("main").sort("row", "name")
    if visible := parts["true_x1"].count():
        photos = parts["row"].n_unique()
        columns = parts["correct"], parts["true_x1"].is_not_null()
        correct, shown = (column.to_numpy().reshape(photos, -1) for column in columns)
        basis = f"{visible:,} parts in {photos:,} photos"
        yield Measure("parts found (PCP)", tested.about["part_metric"], correct, shown, basis)
