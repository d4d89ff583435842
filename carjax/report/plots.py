"""The report's plots. Each gives None where the run has nothing to show."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from matplotlib.ticker import MaxNLocator, PercentFormatter

from carjax.data.table import LEVELS
from carjax.data.taxonomy import natural_order
from carjax.models.heads.head import CONFIDENCE_BINS
from carjax.models.heads.tree import TRUSTED
from carjax.report.intervals import wilson
from carjax.report.plot import SIZE, Plot, plotting, short
from carjax.report.predictions import SavedPredictions
from carjax.report.tables import in_order

CURVES = ("/top1", "medium/joint_bayesian/accuracy", "val/parts/neighbors/pcp")
MAX_BARS, MAX_CLASSES, MAX_POINTS, MAX_CATEGORIES = 20, 10, 1000, 15


def losses(by_phase: Mapping[str, Sequence[float]]) -> Plot | None:
    if not by_phase:
        return None
    with plotting("Training loss") as (plot, axes):
        for phase, means in by_phase.items():
            axes.plot(range(1, len(means) + 1), means, ".-", label=phase)
        axes.set(xlabel="epoch", ylabel="mean loss")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    return plot


def validation(history: Sequence[Mapping[str, float]]) -> Plot | None:
    names = dict.fromkeys(name for entry in history for name in entry if name.endswith(CURVES))
    if not names:
        return None
    with plotting("Validation during training") as (plot, axes):
        for name in names:
            epochs, values = np.transpose([(e["epoch"], e[name]) for e in history if name in e])
            axes.plot(epochs, values, "o-", label=name.removeprefix("val/"))
        axes.set(xlabel="epoch", xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend()
    return plot


def accuracy_by(tested: SavedPredictions, group: str) -> Plot | None:
    """Plots top-1 by `level`, or at the finest level by `viewpoint` or `make`."""
    if group == "level":
        answers, title = tested.answers.remove("attribute").with_columns(level="name"), "Top-1"
    else:
        answers, title = tested.answers_to(tested.finest), f"Top-1 of the {tested.finest}"
    groups = answers.drop_nulls(["score", group]).group_by(group, maintain_order=True)
    rates = groups.agg(pl.mean("score"), pl.len())
    if len(rates) < 2:
        return None
    title += f" by {group}" + f", for the {MAX_BARS} commonest" * (len(rates) > MAX_BARS)
    if group != "level":
        rates = rates.top_k(MAX_BARS, by=["len", group]).sort("score", group, descending=True)
    names, rate, count = (column.to_numpy() for column in rates)
    with plotting(title, (SIZE[0], 1 + 0.22 * max(len(rates), 5))) as (plot, axes):
        reach = abs(np.array(wilson(rate, count.astype(float))) - rate)
        axes.errorbar(rate, -np.arange(len(rates)), xerr=reach, fmt="o", capsize=2)
        labels = [f"{short(name)} ({n:,})" for name, n in zip(names, count, strict=True)]
        axes.set_yticks(-np.arange(len(rates)), labels)
        axes.set_ylim(0.5 - len(rates), 0.5)
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="x", alpha=0.3)
    return plot


def reliability(tested: SavedPredictions) -> Plot | None:
    answers = tested.answers_to(tested.finest).drop_nulls(["score", "probability"])
    if answers.is_empty():
        return None
    bin_number = (pl.col("probability") * CONFIDENCE_BINS).floor().clip(0, CONFIDENCE_BINS - 1)
    bins = (
        answers.group_by(bin=bin_number).agg(pl.mean("probability", "score"), pl.len()).sort("bin")
    )
    _, stated, rate, count = (column.to_numpy().astype(float) for column in bins)
    with plotting(f"Reliability of the {tested.finest}'s probability") as (plot, axes):
        axes.plot([0, 1], [0, 1], color="0.7", linestyle="--", label="perfect")
        reach = abs(np.array(wilson(rate, count)) - rate)
        axes.errorbar(stated, rate, reach, fmt="o", capsize=2, label="this model, 95% intervals")
        axes.set(xlabel="stated probability", ylabel="fraction that is right")
        axes.legend()
    return plot


def trust(tested: SavedPredictions) -> Plot | None:
    """Plots how often trusted answers are right against how many are trusted, at each level."""
    by_level = {level: tested.answers_to(level).drop_nulls("score") for level in LEVELS}
    if not (by_level := {level: answers for level, answers in by_level.items() if len(answers)}):
        return None
    with plotting("Trusted answers that are right") as (plot, axes):
        for level, answers in by_level.items():
            ordered = answers.drop_nulls("probability").sort("probability", descending=True)
            counts = np.arange(1, len(ordered) + 1)
            points = np.stack([counts / len(answers), ordered["score"].cum_sum() / counts], -1)
            (line,) = axes.plot(*points[:: len(points) // MAX_POINTS + 1].T, label=level)
            if trusted := int((ordered["probability"] >= TRUSTED).sum()):
                axes.plot(*points[trusted - 1], "o", color=line.get_color())
        axes.set(xlabel=f"trusted (the dots are at a probability of {TRUSTED})", ylabel="right")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
        axes.legend(loc="lower left")
    return plot


def attribute(tested: SavedPredictions, name: str) -> Plot | None:
    """Plots a measure against its truth, or a category's confusion matrix."""
    answers = tested.answers_to(name).drop_nulls("score")
    if answers.is_empty():
        return None
    with plotting(f"{name.replace('_', ' ')}: predicted against true") as (plot, axes):
        if answers["value"].count():
            some = answers.gather_every(len(answers) // MAX_POINTS + 1)
            axes.scatter(some["true_value"], some["value"], 8, alpha=0.3, linewidths=0)
            axes.axline((some["true_value"][0],) * 2, slope=1, color="0.7", linestyle="--")
        else:
            _draw_confusions(axes, answers)
        axes.set(xlabel="true", ylabel="predicted")
    return plot


def _draw_confusions(axes: Any, answers: pl.DataFrame) -> None:
    named = pl.concat([answers["truth"], answers["predicted"]]).drop_nulls()
    common = named.value_counts().top_k(MAX_CATEGORIES, by=["count", "truth"])["truth"]
    names = sorted(common, key=natural_order)
    counts = np.zeros((len(names), len(names)), int)
    for predicted, truth, count in answers.group_by("predicted", "truth").len().iter_rows():
        if predicted in names and truth in names:
            counts[names.index(predicted), names.index(truth)] = count
    fractions = counts / counts.sum(0).clip(1)
    axes.pcolormesh(*[np.arange(len(names))] * 2, fractions, cmap="Blues", vmin=0, vmax=1)
    for y, x in np.argwhere(counts):
        color = "white" if fractions[y, x] > 0.6 else "black"
        axes.text(x, y, counts[y, x], ha="center", va="center", size=7, color=color)
    labels = list(map(short, names))
    slanted = {"rotation": 40, "ha": "right"} if sum(map(len, labels)) > 30 else {}
    axes.set_xticks(range(len(names)), labels, **slanted)
    axes.set_yticks(range(len(names)), labels)


def roc(tested: SavedPredictions, difficulty: str) -> Plot | None:
    curves = tested.roc.filter(difficulty=difficulty)
    if curves.is_empty():
        return None
    with plotting(f"ROC, {difficulty} pairs") as (plot, axes):
        for method in in_order(curves["method"].unique()):
            curve, style = curves.filter(method=method), ":" if method == "euclidean" else "-"
            rates = curve["false_accepts"], curve["true_accepts"]
            axes.plot(*rates, style, label=method.replace("_", " "))
        axes.set(xscale="log", xlim=(1e-3, 1), xlabel="false accepts", ylabel="true accepts")
        axes.set_xticks([0.001, 0.01, 0.1, 1], ["0.1%", "1%", "10%", "100%"])
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
    return plot


def classical_scaling(points: np.ndarray) -> np.ndarray:
    """Projects to two dimensions by classical (Torgerson) multi-dimensional scaling."""
    left, lengths, _ = np.linalg.svd(points - points.mean(0), full_matrices=False)
    return (left * lengths)[:, :2]


def feature_map(tested: SavedPredictions) -> Plot | None:
    level = "model" if tested.finest == "year" else tested.finest
    answers = tested.answers_to(level if level in tested.answers["name"] else tested.finest)
    photos = answers.select("row", name=pl.coalesce("truth", "predicted")).drop_nulls()
    photos = photos.filter(pl.col("row") < len(tested.embeddings))
    names = photos["name"].value_counts().top_k(MAX_CLASSES, by=["count", "name"])["name"].sort()
    photos = photos.filter(pl.col("name").is_in(names.implode()))
    photos = photos.gather_every(len(photos) // MAX_POINTS + 1)
    if len(photos) < 3:
        return None
    positions = classical_scaling(tested.embeddings[photos["row"].to_numpy()])
    title = "Multi-dimensional scaling of the features"
    with plotting(title, (SIZE[0], 4.4)) as (plot, axes):
        groups = (positions[(photos["name"] == name).to_numpy()] for name in names)
        dots = [axes.scatter(group[:, 0], group[:, 1], 12) for group in groups]
        axes.set(xticks=[], yticks=[])
        plot.legend(dots, map(short, names), loc="outside lower left", ncols=2, fontsize=6.5)
    return plot
