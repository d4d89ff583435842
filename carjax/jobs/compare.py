"""`carjax compare`: what differs between finished runs, and whether their results really do."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from carjax.config.building import default_config, flattened
from carjax.errors import CarjaxError
from carjax.jobs.run_folder import CONFIG, MACHINE_FIELDS
from carjax.report.headlines import Measure, measures
from carjax.report.intervals import bootstrap
from carjax.report.page import fragment
from carjax.report.predictions import FOLDER, SavedPredictions
from carjax.report.summary import read_summary
from carjax.report.tables import Table
from carjax.storage import read_json

# Figures that only metrics.json and the report show, as patterns of their names.
LEFT_OUT = ("/mean_guess_mae", "/euclidean/", "/given_box/")


@dataclass(frozen=True)
class Comparison:
    """Every later run against the first.

    Attributes:
      settings: each differing field's value in every run.
      metrics: each test metric's value in every run, or None where a run lacks it.
      intervals: by metric and run number, the paired 95% interval of the difference from run 0.
    """

    runs: list[Path]
    settings: dict[str, list[Any]]
    metrics: dict[str, list[float | None]]
    intervals: dict[tuple[str, int], tuple[float, float]]
    lower_is_better: set[str]
    notice: str | None

    def tables(self) -> list[Table]:
        common = Path(os.path.commonpath([run.absolute().parent for run in self.runs]))
        names = [str(run.absolute().relative_to(common)) for run in self.runs]
        settings = [[path, *map(_text, values)] for path, values in self.settings.items()]
        headings = [
            names[0],
            *(h for name in names[1:] for h in (name, "difference (95% interval)")),
        ]
        return [
            Table("Settings that differ", ["", *names], settings or [["none", *[""] * len(names)]]),
            Table(
                "Test metrics",
                ["", *headings],
                [[name, *self._cells(name)] for name in self.metrics],
            ),
        ]

    def _cells(self, name: str) -> Iterator[str]:
        first = self.metrics[name][0]
        for n, value in enumerate(self.metrics[name]):
            yield "" if value is None else f"{value:.4f}"
            if n and (value is None or first is None):
                yield ""
            elif n and value is not None and first is not None:
                yield f"{value - first:+.4f}{self._interval(name, n)}"

    def _interval(self, name: str, n: int) -> str:
        if (name, n) not in self.intervals:
            return ""
        low, high = self.intervals[name, n]
        verdict = " better" if (high < 0) == (name in self.lower_is_better) else " worse"
        return f" ({low:+.4f} to {high:+.4f})" + ("" if low <= 0 <= high else verdict)

    def _repr_html_(self) -> str:
        return fragment("results", {"tables": self.tables(), "notice": self.notice})


def compare(*runs: str | os.PathLike[str]) -> Comparison:
    """Compares two or more finished runs or evaluations, each later one with the first."""
    if len(runs) < 2:
        raise CarjaxError("Give at least two runs to compare.")
    folders = [Path(run).expanduser() for run in runs]
    summaries = list(map(read_summary, folders))
    settings = _side_by_side([_settings(*run) for run in zip(folders, summaries, strict=True)])
    metrics = _side_by_side([summary["metrics"] for summary in summaries])
    tested = [SavedPredictions.load(f) if (f / FOLDER).is_dir() else None for f in folders]
    intervals: dict[tuple[str, int], tuple[float, float]] = {}
    unpaired = []
    for n, other in enumerate(tested[1:], 1):
        if tested[0] and other and _same_photos(tested[0], other):
            paired = _paired_intervals(measures(tested[0]), measures(other))
            intervals |= {(name, n): interval for name, interval in paired.items()}
        else:
            unpaired.append(str(folders[n]))
    notice = (
        f"No intervals for {', '.join(unpaired)}: the test photos are not those of {folders[0]},"
        " or one of the two is a sweep's point, which keeps no predictions."
    )
    return Comparison(
        folders,
        {
            path: values
            for path, values in settings.items()
            if values.count(values[0]) < len(values)
        },
        {name: values for name, values in metrics.items() if _is_shown(name)},
        intervals,
        {name for summary in summaries for name in summary["lower_is_better"]},
        notice if unpaired else None,
    )


def _settings(folder: Path, summary: dict[str, Any]) -> dict[str, Any]:
    """Returns the config, and the other things that can make two runs differ."""
    defaults = {
        p: list(v) if isinstance(v, tuple) else v for p, v in flattened(default_config()).items()
    }
    fields = defaults | flattened(read_json(folder / CONFIG))
    code = summary.get("code", {"version": "0.1.0", "source": "", "plugins": {}})
    return {path: value for path, value in fields.items() if path not in MACHINE_FIELDS} | {
        "data (hash)": summary["dataset"]["hash"][:8],
        "backbone": summary["backbone"],
        "precision": summary["precision"],
        "carjax": f"{code['version']} {code['source'][:8]}",
        **{f"plugin {name}": digest[:8] for name, digest in code["plugins"].items()},
    }


def _side_by_side(mappings: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return {key: [mapping.get(key) for mapping in mappings] for key in keys}


def _is_shown(name: str) -> bool:
    is_of_one_part = name.startswith("parts/") and name.count("/") > 2
    return not (name.startswith("val/") or is_of_one_part or any(w in name for w in LEFT_OUT))


def _same_photos(first: SavedPredictions, second: SavedPredictions) -> bool:
    """Whether the test photos are the same. Those of attributes and pairs are checked by count."""
    own, other = (p.photos.filter(split="test").select("image", "car") for p in (first, second))
    return own.equals(other)


def _paired_intervals(
    first: list[Measure], second: list[Measure]
) -> dict[str, tuple[float, float]]:
    baselines = {measure.metric: measure for measure in first}
    return {
        measure.metric: bootstrap(measure.sums.astype(float) - baseline.sums, measure.counts)
        for measure in second
        if (baseline := baselines.get(measure.metric))
        and np.array_equal(baseline.counts, measure.counts)
    }


def _text(value: Any) -> str:
    return (
        ",".join(map(str, value))
        if isinstance(value, list)
        else "unset"
        if value is None
        else str(value)
    )
