"""The commands that take photos: predict, verify, search and embed."""

import itertools
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from carjax.cli.printing import print_table
from carjax.cli.records import Record, print_csv, print_json, print_tables
from carjax.cli.videos import TRACK_COLUMNS, video_records
from carjax.config.defaults import DEFAULT_DETECTOR
from carjax.data.files import DRAWN_SUFFIX
from carjax.errors import CarjaxError
from carjax.inference.drawing import draw
from carjax.inference.inputs import each_photo
from carjax.inference.loading import load, load_features_only
from carjax.inference.predictor import Predictor
from carjax.progress import progress_bar
from carjax.report.tables import Table, printable
from carjax.storage import atomic_write, cache_folder, file_stamp, fingerprint, write_bytes
from carjax.video import check_video_options, is_video


def load_predictor(arguments: Namespace) -> Predictor:
    """Opens the model that the options of `predict` describe."""
    names = ("color_run", "labels", "backbone", "closed_set", "cascade")
    return _load(arguments, **{name: getattr(arguments, name) for name in names})


def predict(arguments: Namespace) -> int:
    if has_video := any(map(is_video, arguments.photos)):
        check_video_options(arguments.detect_every)
        if not arguments.detect:
            raise CarjaxError("A video's vehicles are tracked by detection. Drop --no-detect.")
        if arguments.largest or arguments.min_size:
            raise CarjaxError("--largest and --min-size are for photos, and not for videos.")
    predictor = load_predictor(arguments)
    failures = 0

    def records() -> Iterator[Record]:
        nonlocal failures
        for are_videos, paths in itertools.groupby(arguments.photos, is_video):
            read = _video_records if are_videos else _photo_records
            for record in read(predictor, list(paths), arguments):
                failures += "error" in record
                yield record

    if arguments.json:
        print_json(records())
    elif arguments.csv:
        print_csv(records(), predictor, TRACK_COLUMNS if has_video else ())
    else:
        print_tables(records())
    return _exit_status(failures, "files" if has_video else "photos")


def _photo_records(
    predictor: Predictor, paths: list[str], arguments: Namespace
) -> Iterator[Record]:
    chosen = {"largest": arguments.largest, "min_size": arguments.min_size}
    for record in predictor.stream(paths, arguments.detect, **chosen):
        if arguments.draw and "cars" in record:
            record["drawn"] = _save_drawn(record, arguments.draw)
        yield record


def _video_records(
    predictor: Predictor, paths: list[str], arguments: Namespace
) -> Iterator[Record]:
    for video in paths:
        drawn = arguments.draw and _drawn_path(video, arguments.draw).with_suffix(".mp4")
        yield from video_records(predictor, video, drawn, arguments)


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
            m["image"],
            f"{m['llr']:.2f}",
            f"{m['probability']:.3f}",
            "yes" if m["same"] else "no",
        ]
        for m in matches
    ]
    print_table(Table("Best matches", ["photo", "llr", "probability", "same model"], rows))


def embed(arguments: Namespace) -> int:
    """Writes a row for each photo. One that fails gets NaN, so that later rows stay in step."""
    output = arguments.output
    if output.suffix != ".npy":
        raise CarjaxError(f"--output should end in .npy, unlike {output}.")
    if output.exists() and not arguments.overwrite and not _receipt(output).exists():
        raise CarjaxError(
            f"{output} exists, and is not an earlier output of this command. Choose another"
            " --output, or add --overwrite."
        )
    for given in arguments.photos:
        if not Path(given).exists() and not Path(given).suffix:
            raise CarjaxError(f"There is no folder {given}.")
    photos = list(each_photo(arguments.photos))
    options = arguments.detector or DEFAULT_DETECTOR, arguments.precision
    predictor = (
        _load(arguments) if arguments.run else load_features_only(arguments.backbone, *options)
    )
    shape, failures = (len(photos), predictor.feature_count), 0
    with (
        atomic_write(output) as draft,
        draft.open("wb") as file,
        progress_bar("Embedding", len(photos), "photo") as bar,
    ):
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for n, scene in enumerate(predictor.stream_features(photos, arguments.detect)):
            if scene.error:
                bar.write(
                    f"{printable(photos[n])}: {scene.error}. Its row, {n}, is NaN.", sys.stderr
                )
                failures += 1
            row = np.full(shape[1], np.nan) if scene.error else scene.features
            file.write(row.astype("<f4").tobytes())
            bar.update()
        if failures == len(photos):
            raise CarjaxError(f"No photo could be embedded, so {output} was not written.")
    write_bytes(_receipt(output), b"")
    print(f"Wrote {shape[0]} x {shape[1]} features to {output}.", file=sys.stderr)
    return _exit_status(failures)


def _receipt(output: Path) -> Path:
    """Returns the file in the cache that exists if carjax wrote `output` as it now is."""
    return cache_folder("outputs") / fingerprint(str(output.resolve()), file_stamp(output))


def _load(arguments: Namespace, **options: Any) -> Predictor:
    detector = arguments.detector or DEFAULT_DETECTOR
    return load(arguments.run, detector=detector, precision=arguments.precision, **options)


def _exit_status(failures: int, what: str = "photos") -> int:
    if failures:
        print(f"carjax: error: {what} that could not be used: {failures}.", file=sys.stderr)
    return int(failures > 0)


def _drawn_path(original: str, folder: Path) -> Path:
    """Returns a name that has a hash of the original's path, so that it replaces no other file."""
    path = Path(original)
    return folder / f"{path.stem}-{fingerprint(str(path.resolve()))[:8]}{DRAWN_SUFFIX}"


def _save_drawn(record: Record, folder: Path) -> str:
    copy = _drawn_path(record["image"], folder)
    with atomic_write(copy) as draft:
        draw(record["image"], record["cars"]).save(draft, "JPEG", quality=92)
    return str(copy)
