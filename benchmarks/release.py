"""python -m benchmarks.release CHECKOUT PHOTOS: `carjax predict` here and in another checkout.

The two take turns, with warm caches, on the first photos one at a time, and on the whole folder.
The folder's rate leaves out the start of the process, which is what one photo measures.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.processes import timed
from carjax.data.files import find_photos
from carjax.storage import cache_folder


def seconds(checkout: Path, photos: object) -> float:
    """Times the command. With PYTHONSAFEPATH, the working folder's carjax is not imported."""
    where = {"PYTHONPATH": checkout, "PYTHONSAFEPATH": 1, "CARJAX_CACHE": cache_folder()}
    return timed("carjax", "predict", "--json", photos, **where).seconds


def row(title: str, ours: np.ndarray, theirs: np.ndarray) -> str:
    low, middle, high = np.quantile(ours / theirs, [0, 0.5, 1])
    cells = f"{np.median(ours):.2f}", f"{np.median(theirs):.2f}"
    return f"| {title} | {' | '.join(cells)} | {middle:.2f} ({low:.2f} to {high:.2f}) |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--single", type=int, default=10, help="photos to time one at a time")
    options = parser.parse_args()
    files, sides = list(find_photos(options.photos)), (Path(__file__).parents[1], options.checkout)
    for side in sides:
        seconds(side, options.photos)
    one, many = (
        np.transpose([[seconds(side, photos) for side in sides] for photos in turns])
        for turns in (files[: options.single], [options.photos] * options.rounds)
    )
    print("| | Here | The other checkout | Ratio (range) |\n" + "| --- " * 4 + "|")
    print(row("One photo, seconds", *one))
    print(row("A folder, photos a second", *(len(files) - 1) / (many - one[:, :1])))
