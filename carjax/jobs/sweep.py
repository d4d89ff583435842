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

from carjax.cluster import supervised
from carjax.config import override
from carjax.config.building import SHORTHANDS, changed_fields, flattened
from carjax.config.checks import checked
from carjax.config.effects import refuse_unused, unused_settings
from carjax.config.loading import run_config_file
from carjax.devices import is_process_zero
from carjax.errors import CarjaxError
from carjax.jobs.evaluate import evaluate
from carjax.jobs.run_folder import METRICS, Run, default_workdir, refuse_foreign_files
from carjax.jobs.setup import training_config
from carjax.jobs.train import TrainingJob
from carjax.report.page import fragment
from carjax.report.summary import read_summary
from carjax.report.sweep import (
    OUTPUTS,
    Row,
    is_sweep_folder,
    plot_sweep,
    plotted_metric,
    summarize,
    sweep_table,
    write_sweep_report,
)
from carjax.storage import fingerprint

log = logging.getLogger(__name__)

Point = Mapping[str, Any]
# Given the finished points, further rows for the table: their names and their metrics.
Conclusion = Callable[[list[tuple[ConfigDict, Run]]], Mapping[str, Mapping[str, float]]]
MAX_POINTS, MAX_NOTICES = 10_000, 3
# As `init_from`, "@0" is the sweep's first point.
EARLIER_POINT = re.compile(r"@(\d+)")


@dataclass(frozen=True)
class Sweep:
    """`table` has a row for each setting, the best on validation first, with means over seeds."""

    workdir: Path
    table: pl.DataFrame
    rank_by: str | None
    failures: dict[str, str]
    notice: str | None = None

    def plot(self, metric: str | None = None) -> Any:
        """Plots a metric on validation and test data. By default, the one that ranks the points."""
        metric = plotted_metric(self.table, metric or self.rank_by)
        if metric is None or metric not in self.table.columns:
            raise CarjaxError(f"No point has {metric or 'a top-1'}. `table` shows the metrics.")
        return plot_sweep(self.table, metric)

    def _repr_html_(self) -> str:
        tables = [sweep_table(self.table, self.rank_by)] if len(self.table) else []
        return fragment("results", {"tables": tables, "notice": self.notice})


def named_sweep(
    config_name: str, name: str, config: ConfigDict
) -> tuple[list[Point], Conclusion | None]:
    """Returns the points of a config file's `sweep_NAME`, and any `conclude_NAME` function."""
    namespace = run_config_file(config_name)
    if (generate := namespace.get(f"sweep_{name}")) is None:
        names = [key.removeprefix("sweep_") for key in namespace if key.startswith("sweep_")]
        raise CarjaxError(
            f"{config_name} has no sweep {name!r}. It has: {', '.join(names) or 'none'}."
        )
    points = generate(config) if inspect.signature(generate).parameters else generate()
    return _limited(points), namespace.get(f"conclude_{name}")


def grid(values: Mapping[str, Sequence[Any]], points: Iterable[Point] = ({},)) -> list[Point]:
    """Returns each of `points`, with every combination of the values."""
    return _limited(
        {**point, **dict(zip(values, chosen, strict=True))}
        for point in points
        for chosen in itertools.product(*values.values())
    )


@supervised()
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
    points = _limited(points)
    if index is not None and not 0 <= index < len(points):
        raise CarjaxError(f"--sweep_index is from 0 to {len(points) - 1}, not {index}.")
    if rank_by and not rank_by.startswith("val/"):
        raise CarjaxError(f"A sweep is ranked by a val/ metric, never by {rank_by}.")
    workdir = Path(workdir or default_workdir(config, "sweep", fingerprint(repr(points))[:6]))
    workdir = workdir.expanduser().absolute()
    # Every point's config is made first, so that a typo in the last costs no training.
    configs, settings, folders = _lay_out(config, points, workdir)
    _refuse_unused_settings(configs)
    # The files are looked for first, since another job of an array may be writing them now.
    present = [name for name in OUTPUTS if (workdir / name).exists()]
    if not is_sweep_folder(workdir):
        refuse_foreign_files(workdir, present, "sweep")
    failures, notices = {}, []
    for n in range(len(points)) if index is None else [index]:
        log.info("Point %d of %d: %s", n + 1, len(points), describe(settings[n]))
        try:
            with supervised():
                if configs[n].eval.only:
                    run = evaluate(configs[n].init_from, configs[n], folders[n])
                else:
                    run = TrainingJob(configs[n], folders[n], swept=points[n]).run()
            notices += [f"{describe(settings[n])}: {run.notice}"] if run.notice else []
        except Exception as error:  # If a point fails, even for lack of memory, the rest go on.
            log.error(
                "Point %d failed: %s", n + 1, error, exc_info=not isinstance(error, CarjaxError)
            )
            failures[f"{describe(settings[n])} (--sweep_index {n})"] = str(error)
            folders[n] = Path(os.devnull)
    finished = [n for n, folder in enumerate(folders) if (folder / METRICS).exists()]
    summaries = [read_summary(folders[n]) for n in finished]
    rows = [
        Row(settings[n], summary["metrics"], summary["parameters"], summary["lower_is_better"])
        for n, summary in zip(finished, summaries, strict=True)
    ]
    if conclude and len(finished) == len(points):
        further = conclude([(configs[n], Run.read(folders[n])) for n in finished])
        rows += [
            Row(dict.fromkeys(settings[0], name), metrics) for name, metrics in further.items()
        ]
    table, rank_by = summarize(rows, rank_by)
    sources = {summary.get("code", {}).get("source") for summary in summaries}
    if len(sources) > 1 and not notices:
        notices.append("The points were not all made by the same version of carjax.")
    of_data = list(dict.fromkeys(filter(None, (s["dataset"].get("notice") for s in summaries))))
    notice = " ".join(of_data + notices[:MAX_NOTICES]) or None
    if rows and is_process_zero():
        write_sweep_report(workdir, table, rank_by, failures, notice)
    return Sweep(workdir, table, rank_by, failures, notice)


def _refuse_unused_settings(configs: list[ConfigDict]) -> None:
    """Refuses a setting that has no effect at any of the points that have it."""
    changed = [changed_fields(config) for config in configs]
    unused = [unused_settings(config) for config in configs]
    used = {
        p
        for fields, its in zip(changed, unused, strict=True)
        for p in fields
        if fields[p] and p not in its
    }
    refuse_unused({path: why for its in unused for path, why in its.items() if path not in used})


def describe(point: Point) -> str:
    return ", ".join(f"{path}={value}" for path, value in point.items()) or "the config as it is"


def _lay_out(
    config: ConfigDict, points: list[Point], workdir: Path
) -> tuple[list[ConfigDict], list[Point], list[Path]]:
    """Returns each point's config, its value of every swept field, and its folder."""
    points = [{SHORTHANDS.get(path, path): v for path, v in point.items()} for point in points]
    paths = dict.fromkeys(path for point in points for path in point)
    configs: list[ConfigDict] = []
    settings: list[Point] = []
    folders: list[Path] = []
    for point in points:
        changed = training_config(override(copy.deepcopy(config), point))
        fields = flattened(changed)
        settings.append({path: fields.get(path) for path in paths})
        own = {path: fields.get(path) for path in point}
        name = re.sub(r"[^\w.=]+", "_", describe(own))[:80]
        folders.append(workdir / f"{name}-{fingerprint(own)[:6]}")
        if earlier := EARLIER_POINT.fullmatch(changed.init_from or ""):
            if int(earlier[1]) >= len(configs):
                raise CarjaxError(f"init_from={earlier[0]} names no earlier point of the sweep.")
            changed.init_from = str(folders[int(earlier[1])])
        configs.append(changed)
    return configs, settings, folders


def _limited(points: Iterable[Point]) -> list[Point]:
    listed = list(itertools.islice(points, MAX_POINTS + 1))
    if not 0 < len(listed) <= MAX_POINTS:
        raise CarjaxError(f"A sweep has from 1 to {MAX_POINTS:,} points.")
    return listed
