"""The `export` command."""

from argparse import Namespace

from carjax.config.defaults import DEFAULT_DETECTOR
from carjax.exporting.export import export as export_model


def export(arguments: Namespace) -> None:
    export_model(
        arguments.run,
        arguments.output,
        arguments.format,
        precision=arguments.precision,
        detector=(arguments.detector or DEFAULT_DETECTOR) if arguments.detect else None,
        labels=arguments.labels,
        backbone=arguments.backbone,
        closed_set=arguments.closed_set,
    )
