"""The commands that take photos: predict, verify, search and embed."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from carjax.cli.printing import print_table
from carjax.cli.records import Record, print_csv, print_json, print_tables
from carjax.config.defaults import DEFAULT_DETECTOR, DEFAULT_MARGIN
from carjax.errors import CarjaxError
from carjax.inference.drawing import draw
from carjax.inference.inputs import each_photo
from carjax.inference.loading import load
from carjax.inference.recognizer import Recognizer
from carjax.inference.saved import SavedModel
from carjax.models.network import Network, Variables
from carjax.models.pretrained import load_backbone
from carjax.progress import progress_bar
from carjax.report.tables import Table, printable
from carjax.storage import atomic_write, fingerprint


def predict(arguments: Namespace) -> int:
    zero_shot = {"labels": arguments.labels, "backbone": arguments.backbone}
    recognizer = _load(arguments, color_run=arguments.color_run, **zero_shot)
    failures = 0

    def records() -> Iterator[Record]:
        nonlocal failures
        for record in recognizer.stream(arguments.photos, arguments.detect):
            failures += "error" in record
            if arguments.draw and "cars" in record:
                record["drawn"] = _save_drawn(record, arguments.draw)
            yield record

    if arguments.json:
        print_json(records())
    elif arguments.csv:
        print_csv(records(), recognizer.answer_names(), recognizer.part_names())
    else:
        print_tables(records())
    return _exit_status(failures)


def verify(arguments: Namespace) -> None:
    first, second = arguments.photos
    verdict = _load(arguments).verify(first, second, arguments.detect, arguments.far)
    if arguments.json:
        print_json([verdict])
    else:
        print("The same model." if verdict["same"] else "Different models.")
        print("Log-likelihood ratio {llr:.2f}, threshold {threshold:.2f}.".format_map(verdict))
        print("Probability of one model: {probability:.3f}.".format_map(verdict))


def search(arguments: Namespace) -> None:
    if not arguments.gallery.is_dir():
        raise CarjaxError(f"--gallery {arguments.gallery} is not a folder.")
    options = (arguments.detect, arguments.top, arguments.far)
    matches = _load(arguments).search(arguments.photo, arguments.gallery, *options)
    if arguments.json:
        print_json(matches)
        return
    rows = [
        [
            printable(m["image"]),
            f"{m['llr']:.2f}",
            f"{m['probability']:.3f}",
            "yes" if m["same"] else "no",
        ]
        for m in matches
    ]
    print_table(Table("Best matches", ["photo", "llr", "probability", "same model"], rows))


def embed(arguments: Namespace) -> int:
    """A photo that fails gets a row of NaN, so that every later row still matches its photo."""
    if arguments.output.suffix != ".npy":
        raise CarjaxError(f"--output should end in .npy, unlike {arguments.output}.")
    photos = list(each_photo(arguments.photos))
    if arguments.run:
        recognizer = _load(arguments)
    else:
        backbone, weights = load_backbone(arguments.backbone)
        backbone = backbone.configured(arguments.precision or "auto", as_published=True)
        headless = SavedModel(Network(backbone, {}), Variables(weights, {}, {}), DEFAULT_MARGIN)
        detector = arguments.detector or DEFAULT_DETECTOR
        recognizer = Recognizer([headless], detector, exact=arguments.precision == "float32")
    shape, failures = (len(photos), recognizer.feature_count()), 0
    with (
        atomic_write(arguments.output) as draft,
        progress_bar("Embedding", len(photos), "photo") as bar,
    ):
        rows = np.lib.format.open_memmap(draft, "w+", np.float32, shape)
        for n, (image, found) in enumerate(recognizer.stream_features(photos, arguments.detect)):
            if isinstance(found, str):
                bar.write(f"{image}: {found}. Its row, {n}, is NaN.", sys.stderr)
                failures += 1
            rows[n] = np.nan if isinstance(found, str) else found
            bar.update()
        rows.flush()
    print(f"Wrote {shape[0]} x {shape[1]} features to {arguments.output}.", file=sys.stderr)
    return _exit_status(failures)


def _load(arguments: Namespace, **options: Any) -> Recognizer:
    detector = arguments.detector or DEFAULT_DETECTOR
    return load(arguments.run, detector=detector, precision=arguments.precision, **options)


def _exit_status(failures: int) -> int:
    if failures:
        print(f"carjax: error: photos that could not be used: {failures}.", file=sys.stderr)
    return int(failures > 0)


def _save_drawn(record: Record, folder: Path) -> str:
    """The name carries a hash of the path, so it overwrites no photo and no other copy."""
    photo = Path(record["image"])
    copy = folder / f"{photo.stem}-{fingerprint(str(photo.resolve()))[:8]}.jpg"
    with atomic_write(copy) as draft:
        draw(photo, record["cars"]).save(draft, "JPEG", quality=92)
    return str(copy)
