"""The commands that take photos: predict, verify, search and embed."""

import csv
import json
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from carjax.cli.printing import print_table, printable
from carjax.config.defaults import DEFAULT_DETECTOR
from carjax.data.table import BOX
from carjax.errors import CarjaxError
from carjax.inference.drawing import draw, trusted_name
from carjax.inference.embedder import Embedder, embed_largest
from carjax.inference.photos import each_photo
from carjax.inference.recognizer import Recognizer, load
from carjax.inference.zero_shot import MARGIN
from carjax.models.detector import Detector
from carjax.models.pretrained import load_backbone
from carjax.progress import progress_bar
from carjax.report.tables import Table, as_text
from carjax.storage import fingerprint, written_whole

Record = dict[str, Any]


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
        _print_json(records())
    elif arguments.csv:
        _print_csv(records(), recognizer.answer_names())
    else:
        _print_lines(records())
    return _exit_status(failures)


def verify(arguments: Namespace) -> None:
    first, second = arguments.photos
    verdict = _load(arguments).verify(first, second, arguments.detect, arguments.far)
    if arguments.json:
        _print_json([verdict])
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
        _print_json(matches)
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
        embedder = _load(arguments).embedders[0]
    else:
        backbone, weights = load_backbone(arguments.backbone)
        embedder = Embedder(backbone.configured(arguments.precision or "auto"), weights, MARGIN)
    detector = Detector(arguments.detector or DEFAULT_DETECTOR) if arguments.detect else None
    shape, failures = (len(photos), embedder.backbone.feature_count(embedder.weights)), 0
    with (
        written_whole(arguments.output) as draft,
        progress_bar("Embedding", len(photos), "photo") as bar,
    ):
        rows = np.lib.format.open_memmap(draft, "w+", np.float32, shape)
        for n, (image, found) in enumerate(embed_largest(photos, embedder, detector)):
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
    with written_whole(copy) as draft:
        draw(photo, record["cars"]).save(draft, "JPEG", quality=92)
    return str(copy)


def _print_json(records: Iterable[Record]) -> None:
    for record in records:
        print(json.dumps(record), flush=True)


def _answers(car: Record) -> dict[str, Record]:
    named = {key: value for key, value in car.items() if isinstance(value, dict)}
    return named.pop("attributes", {}) | named


def _print_csv(records: Iterable[Record], names: list[str]) -> None:
    """A row a car, and a row for a photo that has none."""
    pairs = [column for name in names for column in (name, f"{name}_probability")]
    columns = ["image", *BOX, *pairs, "level", "unfamiliar", "error"]
    writer = csv.DictWriter(sys.stdout, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for record in records:
        for car in record.get("cars") or [{}]:
            row = record | car | dict(zip(BOX, car.get("box", ()), strict=False))
            for name, answer in _answers(car).items():
                row[name] = answer.get("label", answer.get("value"))
                row[f"{name}_probability"] = answer.get("probability")
            writer.writerow({k: as_text(v) if isinstance(v, str) else v for k, v in row.items()})


def _print_lines(records: Iterable[Record]) -> None:
    """A small table for each photo as it comes, since one table would wait for the last."""
    for record in records:
        image = printable(record["image"])
        if not record.get("cars"):
            print(f"{image}: {'error: ' + record['error'] if 'error' in record else 'no car'}")
        for car in record.get("cars", ()):
            title = (
                f"{image}: {printable(trusted_name(car))} at {[round(edge) for edge in car['box']]}"
            )
            print_table(Table(title, ["", "answer", "probability", "runner-up"], _rows(car)))
            if car.get("unfamiliar"):
                print("This car looks like none that the model was trained on.")
            if car.get("level") == "make":
                print("Only the make can be trusted.")


def _rows(car: Record) -> list[list[str]]:
    answers = _answers(car)
    return [
        [
            name.replace("_", " "),
            printable(str(answer.get("label", answer.get("value")))),
            f"{answer['probability']:.3f}" if "probability" in answer else "",
            "".join(
                printable(f"{r['label']} {r['probability']:.3f}")
                for r in answer.get("runners_up", [])[:1]
            ),
        ]
        for name, answer in sorted(answers.items(), key=lambda item: item[0] not in car)
    ]
