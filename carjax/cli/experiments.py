"""The commands that take a config."""

import sys
from argparse import Namespace
from contextlib import AbstractContextManager

import carjax
from carjax import cluster
from carjax.cli.configs import config_of
from carjax.cli.printing import print_run, print_table
from carjax.devices import is_process_zero
from carjax.errors import CarjaxError
from carjax.jobs.sweep import Point, grid, named_sweep, sweep
from carjax.report.sweep import is_sweep_folder, rewrite_sweep_report, sweep_table


def train(arguments: Namespace) -> int:
    with _on_all_hosts(arguments):
        if arguments.sweep or arguments.grid:
            return _sweep(arguments)
        if arguments.sweep_index is not None or arguments.rank_by:
            raise CarjaxError("--sweep_index and --rank_by go with --sweep or --grid.")
        run = carjax.train(config_of(arguments), arguments.workdir)
    if is_process_zero():
        print_run(run)
    return 0


def evaluate(arguments: Namespace) -> None:
    with _on_all_hosts(arguments):
        run = carjax.evaluate(arguments.run, config_of(arguments), arguments.workdir)
    if is_process_zero():
        print_run(run)


def report(arguments: Namespace) -> None:
    if is_sweep_folder(arguments.run):
        print(f"Wrote {rewrite_sweep_report(arguments.run)}")
    else:
        print(f"Wrote {carjax.Report(arguments.run, arguments.root).write()}")


def compare(arguments: Namespace) -> None:
    comparison = carjax.compare(*arguments.runs)
    for table in comparison.tables():
        print_table(table)
    if comparison.notice:
        print(comparison.notice)


def _sweep(arguments: Namespace) -> int:
    config = config_of(arguments)
    points: list[Point] = [{}]
    conclude = None
    if arguments.sweep:
        points, conclude = named_sweep(arguments.config, arguments.sweep, config)
    points = grid(dict(arguments.grid), points)
    result = sweep(
        config, points, arguments.workdir, arguments.sweep_index, arguments.rank_by, conclude
    )
    if is_process_zero() and len(result.table):
        print_table(sweep_table(result.table, result.rank_by))
        if result.notice:
            print(result.notice)
        print(f"sweep.csv, sweep.png and report.html are in {result.workdir}")
    for point, reason in result.failures.items():
        print(f"carjax: error: the point {point} failed: {reason}", file=sys.stderr)
    return int(bool(result.failures))


def _on_all_hosts(arguments: Namespace) -> AbstractContextManager[None]:
    """Joins any other hosts, and returns the context in which they all run the command."""
    place = (arguments.coordinator, arguments.num_processes, arguments.process_id)
    if arguments.distributed or place != (None, None, None):
        cluster.join(*place)
    return cluster.supervised()
