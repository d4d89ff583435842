"""Tables on the terminal."""

import sys
from typing import TYPE_CHECKING

import rich.box
import rich.console
import rich.table

from carjax.report.tables import Table, printable, result_tables

if TYPE_CHECKING:
    from carjax.jobs.run_folder import Run

UNBOUNDED_WIDTH = 10_000


def print_table(table: Table) -> None:
    shown = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for n, heading in enumerate(table.headings):
        shown.add_column(printable(heading), justify="right" if n else "left", overflow="fold")
    for row in table.rows:
        shown.add_row(*map(printable, row))
    width = None if sys.stdout.isatty() else UNBOUNDED_WIDTH
    console = rich.console.Console(markup=False, emoji=False, highlight=False, width=width)
    console.print(table.title, style="bold", soft_wrap=True)
    console.print(shown)
    console.print()


def print_run(run: "Run") -> None:
    for table in result_tables(run.metrics):
        print_table(table)
    for notice in filter(None, (run.dataset.get("notice"), run.notice)):
        print(notice)
    print(f"The results are in {run.workdir}")
