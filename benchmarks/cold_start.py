"""python -m benchmarks.cold_start STANFORD_DIR: from photos to a tested classifier, once each.

Each side is a new process, with the weights on disk and nothing else cached or compiled.
"""

import argparse
import tempfile
from pathlib import Path

import carjax
from benchmarks.processes import timed
from carjax.config import override
from carjax.data.loading import load_dataset
from carjax.jobs.run_folder import Run
from carjax.models.hub import WEIGHTS_FILE, fetch


def race(root: Path, scratch: Path) -> None:
    config = override(carjax.load_config("stanford_cars"), {"data.root": root})
    fetch(config.model.backbone, WEIGHTS_FILE)
    table = load_dataset(config.data).table.select("image", "class_rank", "split")
    table.write_csv(scratch / "photos.csv", include_header=False)
    ours = timed(
        *("carjax", "train", "--config", "stanford_cars", f"--config.data.root={root}"),
        "--config.eval.report=false",  # The peer draws none.
        *("--workdir", scratch / "run"),
        CARJAX_CACHE=scratch / "cache",
        JAX_COMPILATION_CACHE_DIR=scratch / "compiled",
    )
    top1 = Run.read(scratch / "run").metrics["test/year/top1"]
    print(f"carjax: top-1 {top1:.4f} in {ours.seconds:.0f} s, {ours.gigabytes:.1f} GB", flush=True)
    theirs = timed("benchmarks.usual_probe", config.model.backbone, scratch / "photos.csv")
    print(
        f"transformers and scikit-learn: top-1 {float(theirs.output):.4f} in {theirs.seconds:.0f} s"
    )
    print(f"Ratio: {theirs.seconds / ours.seconds:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--keep", type=Path, help="a new folder, to keep the run and its cache in")
    options = parser.parse_args()
    if options.keep:
        options.keep.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        race(options.root, options.keep or Path(scratch))
