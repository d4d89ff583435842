"""python -m benchmarks.growth COMPCARS_DIR: time and memory on a share of the photos, and on all.

It trains on a copy in which every listed photo has bytes of its own, so that a set made of a few
stand-in photos is embedded in full too. The copy takes about 7 GB of the temporary folder.
"""

import argparse
import tempfile
from pathlib import Path

import polars as pl

import carjax
from benchmarks.processes import timed
from carjax.config import override
from carjax.data.loading import load_dataset

EVERY = (4, 1)


def distinct_copy(root: Path, copy: Path) -> list[str]:
    dataset = load_dataset(
        override(carjax.load_config("compcars"), {"data.root": root}).data, False
    )
    copy.mkdir()
    for folder in ("label", "misc", "train_test_split"):
        (copy / folder).symlink_to(dataset.root / folder)
    images = dataset.table["image"].unique(maintain_order=True)
    paths = [copy / Path(image).relative_to(dataset.root) for image in images]
    for n, (image, path) in enumerate(zip(images, paths, strict=True)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(Path(image).read_bytes() + str(n).encode())  # Past the JPEG's end.
    return list(map(str, paths))


def measure(root: Path, backbone: str, scratch: Path) -> None:
    images = distinct_copy(root, scratch / "data")
    print("| Photos | Seconds | Milliseconds a photo | Most memory, GB |\n" + "| --- " * 4 + "|")
    for every in EVERY:
        left_out = [image for n, image in enumerate(images) if n % every]
        pl.DataFrame({"image": left_out}).write_csv(scratch / "left_out.csv")
        seconds, gigabytes, _ = timed(
            *("carjax", "train", "--config", f"compcars:backbone={backbone},eval.report=false"),
            *(f"--config.data.root={scratch / 'data'}", "--workdir", scratch / f"run{every}"),
            *[f"--config.data.exclude={scratch / 'left_out.csv'}"] * bool(left_out),
            CARJAX_CACHE=scratch / f"cache{every}",
        )
        count = len(images) - len(left_out)
        print(f"| {count:,} | {seconds:.0f} | {1000 * seconds / count:.1f} | {gigabytes:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--backbone", default="tiny")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(options.root, options.backbone, Path(scratch).resolve())
