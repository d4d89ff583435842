"""The commands that look at data or backbones, and train nothing."""

import json
from argparse import Namespace

from carjax.cli.configs import config_of
from carjax.cli.printing import print_table
from carjax.report.tables import Table, printable

EXAMPLES_SHOWN = 10


def audit(arguments: Namespace) -> None:
    from carjax.jobs.audit import audit

    report = audit(config_of(arguments), arguments.labels, arguments.workdir, not arguments.quick)
    if arguments.json:
        print(json.dumps(report))
        return
    levels = [name for name in ("makes", "models", "years", "colors") if report[name]]
    rows = [
        [split, f"{size:,}", *(f"{report['levels'][split][name]:,}" for name in levels)]
        for split, size in report["splits"].items()
    ]
    print_table(
        Table(f"{report['dataset']}, {report['split']} split", ["", "photos", *levels], rows)
    )
    for problem in report["problems"]:
        print(f"{problem['message']}: {problem['count']:,}")
        for item in problem["items"][:EXAMPLES_SHOWN]:
            print("  " + printable(item if isinstance(item, str) else " = ".join(item[:3])))
        if problem["count"] > EXAMPLES_SHOWN:
            print("  and more, which --json lists")
    if not report["problems"]:
        print("No problems found." if report["photos_read"] else "No problems in the annotations.")
    if suspects := report.get("suspects"):
        print(f"Likely label errors: {suspects['contact_sheet']}\nMark them in {suspects['table']}")


def prepare(arguments: Namespace) -> None:
    from carjax.data.tfds_builders import prepare

    folder = prepare(config_of(arguments).data, arguments.output)
    print(f"Prepared. Train on it with --config.data.root={folder}")


def backbones(arguments: Namespace) -> None:
    from carjax.models.registry import BACKBONES
    from carjax.models.sizes import size_of
    from carjax.progress import progress_bar

    rows = []
    with progress_bar("Counting, once", len(BACKBONES), "backbone") as bar:
        for name, entry in BACKBONES.items():
            size = size_of(entry.backbone)
            counts = [f"{size.parameters / 1e6:.2f}", f"{size.operations / 1e9:.2f}"]
            weights = [entry.hub_id or "none: from scratch", entry.license or ""]
            rows.append([name, str(entry.backbone.image_size), *counts, *weights])
            bar.update()
    headings = [
        "name",
        "pixels",
        "parameters (M)",
        "operations (GFLOP)",
        "weights",
        "their license",
    ]
    print_table(Table("Backbones", headings, rows))
