"""The videos among the files of `predict`."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

from carjax.cli.records import Record
from carjax.inference.predictor import Predictor
from carjax.video import track

TRACK_COLUMNS = (
    "track",
    "first_frame",
    "last_frame",
    "first_time",
    "last_time",
    "best_frame",
    "best_time",
)
TABLE_ROWS = 100


def video_records(
    predictor: Predictor, video: str, drawn: Path | None, arguments: Namespace
) -> Iterator[Record]:
    """Yields a record a vehicle for JSON. For CSV and tables, they are the `cars` of a photo."""
    records = track(predictor, video, drawn, arguments.detect_every)
    if arguments.json:
        yield from records
        return
    group: tuple[Record, ...] = ()
    for group in batched(records, 1 if arguments.csv else TABLE_ROWS):
        if cars := [record for record in group if "error" not in record]:
            yield {"image": video, "cars": sorted(cars, key=lambda car: car["track"])}
        if "error" in group[-1]:
            yield {"image": video, "error": group[-1]["error"]}
    if not group:
        yield {"image": video, "cars": []}
