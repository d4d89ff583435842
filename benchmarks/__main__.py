"""python -m benchmarks [NAME...] prints a Markdown table. It needs the `peers` extra."""

import argparse
import os
import platform
import tempfile
from functools import partial
from pathlib import Path

from carjax.huge_pages import restart_with_huge_pages

restart_with_huge_pages()  # As the launcher does. The peers share the process, and gain too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

import jax
import torch
from PIL import Image

from benchmarks import networks, photos, twins, verifier
from carjax.data.files import find_photos
from carjax.data.sources import sample_folder
from carjax.threads import core_count

BENCHMARKS = {
    "features": photos.features,
    "vit": partial(networks.races, twins.VIT),
    **{name: partial(networks.races, name) for name in networks.CONVOLUTIONAL},
    "epoch": partial(photos.epoch, twins.VIT),
    "resnet18_epoch": partial(photos.epoch, "resnet18"),
    "decoding": photos.decoding,
    "verifier": verifier.verifier,
    "detector": photos.detector,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--precision", default="float32", help="of the convolutional networks")
    parser.add_argument(
        "--compiled", action="store_true", help="add torch.compile and ONNX Runtime"
    )
    parser.add_argument("--photos", type=Path, help="a folder of photos; by default, drawn ones")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {unknown.pop()}")
    torch.set_num_threads(core_count())
    print(
        f"Python {platform.python_version()}, JAX {jax.__version__}, PyTorch {torch.__version__},"
    )
    print(f"{jax.devices()[0].device_kind}, {core_count()} cores.\n")
    print(
        "| Work | Ours, a second | The peer's | Ratio (range) | Disagreement |\n"
        + "| --- " * 5
        + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)
        source = options.photos or sample_folder() / "data/image"
        options.crops = _resized(source, options.scratch / "crops", (224, 224))
        options.large_photos = _resized(source, options.scratch / "large", (900, 640))
        for name in options.names or BENCHMARKS:
            for race in BENCHMARKS[name](options):
                print(*race.run(options.rounds), sep="\n", flush=True)


def _resized(source: Path, folder: Path, size: tuple[int, int]) -> Path:
    folder.mkdir()
    for n, photo in zip(range(50), find_photos(source), strict=False):
        Image.open(photo).convert("RGB").resize(size).save(folder / f"{n}.jpg", quality=90)
    return folder


main()
