"""Sweeps: a list of changes to one config, each trained as a point, and one table for all."""

import copy
import inspect
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
from ml_collections import ConfigDict

from carjax.config import override
from carjax.config.checks import checked
from carjax.config.loading import run_config_file
from carjax.config.overrides import flattened
from carjax.devices import on_process_zero
from carjax.errors import CarjaxError
from carjax.jobs.run_folder import METRICS, Run, default_workdir
from carjax.jobs.train import train
from carjax.progress import show_progress
from carjax.report.sweep import (
    Row,
    plot_sweep,
    plotted_metric,
    summarize,
    sweep_table,
    write_sweep_report,
)
from carjax.storage import fingerprint, read_json

log = logging.getLogger(__name__)

Point = Mapping[str, Any]
# Given the finished points, further rows for the table: their names and their metrics.
Conclusion = Callable[[list[tuple[ConfigDict, Run]]], Mapping[str, Mapping[str, float]]]
MOST_POINTS = 10_000
# As `init_from`, "@0" is the sweep's first point.
EARLIER_POINT = re.compile(r"@(\d+)")


@dataclass(frozen=True)
class Sweep:
    """`table` has a row for each setting, the best on validation first, with means over seeds."""

    workdir: Path
    table: pl.DataFrame
    rank_by: str | None
    failures: dict[str, str]

    def plot(self, metric: str | None = None) -> Any:
        """A Matplotlib figure of a metric and its test twin. By default, of the ranking one."""
        metric = plotted_metric(self.table, metric or self.rank_by)
        if metric is None or metric not in self.table.columns:
            raise CarjaxError(f"No point has {metric or 'a top-1'}. `table` shows the metrics.")
        return plot_sweep(self.table, metric)

    def _repr_html_(self) -> str | None:
        return sweep_table(self.table, self.rank_by)._repr_html_() if len(self.table) else None


def named_sweep(
    config_name: str, name: str, config: ConfigDict
) -> tuple[list[Point], Conclusion | None]:
    """A config file's `sweep_NAME`, which may take the config, and any `conclude_NAME`."""
    namespace = run_config_file(config_name)
    if (generate := namespace.get(f"sweep_{name}")) is None:
        names = [key.removeprefix("sweep_") for key in namespace if key.startswith("sweep_")]
        raise CarjaxError(
            f"{config_name} has no sweep {name!r}. It has: {', '.join(names) or 'none'}."
        )
    points = generate(config) if inspect.signature(generate).parameters else generate()
    return _limited(points), namespace.get(f"conclude_{name}")


def grid(values: Mapping[str, Sequence[Any]], points: Iterable[Point] = ({},)) -> list[Point]:
    """Each of `points`, with every combination of the values."""
    return _limited(
        {**point, **dict(zip(values, chosen, strict=True))}
        for point in points
        for chosen in itertools.product(*values.values())
    )


def sweep(
    config: ConfigDict | str,
    points: Iterable[Point],
    workdir: str | os.PathLike[str] | None = None,
    index: int | None = None,
    rank_by: str | None = None,
    conclude: Conclusion | None = None,
) -> Sweep:
    """Trains the unfinished points, or only the one at `index`, and tabulates all so far."""
    config = checked(config)
    show_progress()
    points = _limited(points)
    if index is not None and not 0 <= index < len(points):
        raise CarjaxError(f"--sweep_index is from 0 to {len(points) - 1}, not {index}.")
    if rank_by and not rank_by.startswith("val/"):
        raise CarjaxError(f"A sweep is ranked by a val/ metric, never by {rank_by}.")
    workdir = Path(workdir or default_workdir(config, "sweep", fingerprint(repr(points))[:6]))
    workdir = workdir.expanduser().absolute()
    # Every point's config is made first, so that a typo in the last costs no training.
    configs, settings, folders = _laid_out(config, points, workdir)
    failures = {}
    for n in range(len(points)) if index is None else [index]:
        log.info("Point %d of %d: %s", n + 1, len(points), describe(settings[n]))
        try:
            train(configs[n], folders[n], lean=True)
        except Exception as error:  # One point's fault, even a lack of memory, spares the rest.
            log.error(
                "Point %d failed: %s", n + 1, error, exc_info=not isinstance(error, CarjaxError)
            )
            failures[f"{describe(settings[n])} (--sweep_index {n})"] = str(error)
            folders[n] = Path(os.devnull)
    finished = [n for n, folder in enumerate(folders) if (folder / METRICS).exists()]
    summaries = [read_json(folders[n] / METRICS) for n in finished]
    rows = [
        Row(settings[n], s["metrics"], s["parameters"])
        for n, s in zip(finished, summaries, strict=True)
    ]
    if conclude and len(finished) == len(points):
        further = conclude([(configs[n], Run.read(folders[n])) for n in finished])
        rows += [
            Row(dict.fromkeys(settings[0], name), metrics) for name, metrics in further.items()
        ]
    table, rank_by = summarize(rows, rank_by)
    notice = next(filter(None, (s["dataset"].get("notice") for s in summaries)), None)
    if rows:
        on_process_zero(lambda: write_sweep_report(workdir, table, rank_by, failures, notice))
    return Sweep(workdir, table, rank_by, failures)


def describe(point: Point) -> str:
    return ", ".join(f"{path}={value}" for path, value in point.items()) or "the config as it is"


def _laid_out(
    config: ConfigDict, points: list[Point], workdir: Path
) -> tuple[list[ConfigDict], list[Point], list[Path]]:
    """Each point's config, its value of every field that the sweep changes, and its folder."""
    paths = dict.fromkeys(path for point in points for path in point)
    configs: list[ConfigDict] = []
    settings: list[Point] = []
    folders: list[Path] = []
    for point in points:
        changed = override(copy.deepcopy(config), point)
        fields = flattened(changed)
        settings.append({path: fields.get(path) for path in paths})
        own = {path: fields.get(path) for path in point}
        name = re.sub(r"[^\w.=]+", "_", describe(own))[:80]
        folders.append(workdir / f"{name}-{fingerprint(own)[:6]}")
        if earlier := EARLIER_POINT.fullmatch(changed.init_from or ""):
            if int(earlier[1]) >= len(configs):
                raise CarjaxError(f"init_from={earlier[0]} names no earlier point of the sweep.")
            changed.init_from = str(folders[int(earlier[1])])
        configs.append(checked(changed))
    return configs, settings, folders


def _limited(points: Iterable[Point]) -> list[Point]:
    listed = list(itertools.islice(points, MOST_POINTS + 1))
    if not 0 < len(listed) <= MOST_POINTS:
        raise CarjaxError(f"A sweep has from 1 to {MOST_POINTS:,} points.")
    return listed
