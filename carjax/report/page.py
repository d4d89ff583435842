"""Self-contained HTML pages."""

from pathlib import Path
from typing import Any

import jinja2

from carjax.report.tables import result_tables
from carjax.storage import written_whole

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("carjax.report"), autoescape=True, undefined=jinja2.StrictUndefined
)


def write_page(path: Path, template: str, **values: Any) -> None:
    with written_whole(path) as draft:
        draft.write_text(TEMPLATES.get_template(template).render(**values), "utf-8")


def write_report(path: Path, summary: dict[str, Any]) -> None:
    """`summary` is what metrics.json holds."""
    write_page(path, "run.html", run=summary, tables=result_tables(summary["metrics"]))
