"""A run's metrics.json."""

from pathlib import Path
from typing import Any

from carjax import migrations
from carjax.errors import CarjaxError
from carjax.storage import read_json

METRICS, REPORT = "metrics.json", "report.html"


def read_summary(workdir: Path) -> dict[str, Any]:
    if not (workdir / METRICS).is_file():
        raise CarjaxError(f"{workdir} is not a finished run: it has no {METRICS}.")
    summary = read_json(workdir / METRICS)
    if not isinstance(summary, dict) or not {"dataset", "metrics"} <= summary.keys():
        raise CarjaxError(f"{workdir / METRICS} was not written by carjax.")
    return summary | {"lower_is_better": migrations.lower_is_better(summary)}
