"""python -m benchmarks.interfaces RUN PHOTOS: each command and call, on one photo and on a folder.

Commands are timed from the start of their process, and Python calls on a loaded model. All are
already compiled, and take each whole photo as the car.
"""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import carjax
from benchmarks.processes import timed
from carjax.data.files import find_photos
from carjax.storage import remove


def command(run: Path, name: str, *arguments: object) -> None:
    timed("carjax", name, "--run", run, "--no-detect", *arguments)


def measure(run: Path, many: Path, scratch: Path) -> None:
    photos, model = list(find_photos(many)), carjax.load(run)
    (one := scratch / "one").mkdir()
    photo, cli = shutil.copy(photos[0], one), partial(command, run)
    work: dict[str, Callable[[Path], object]] = {
        "carjax predict": lambda folder: cli("predict", "--json", folder),
        "carjax embed": lambda folder: cli("embed", "--output", scratch / "rows.npy", folder),
        "carjax search": lambda folder: cli("search", "--json", "--gallery", folder, photo),
        "carjax verify": lambda _: cli("verify", photo, photos[-1]),
        ".predict": lambda folder: model.predict(folder, detect=False),
        ".embed": lambda folder: model.embed(folder, detect=False),
        ".search": lambda folder: model.search(photo, folder, detect=False),
        ".verify": lambda _: model.verify(photo, photos[-1], detect=False),
    }

    def seconds(call: Callable[[Path], object], folder: Path) -> str:
        remove(scratch / "cache/features")  # A search would find its gallery there.
        start = time.perf_counter()
        call(folder)
        return f"{time.perf_counter() - start:.3g}"

    print(f"| | One photo, s | {len(photos):,} photos, s |\n| --- | --- | --- |")
    for name, call in work.items():
        call(one)
        cells = [seconds(call, one), "" if name.endswith("verify") else seconds(call, many)]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("photos", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CARJAX_CACHE"] = f"{scratch}/cache"
        measure(options.run, options.photos, Path(scratch))
