"""Measures the search for copies of photos: `python -m benchmarks.duplicates DIR`.

DIR is a folder of photos. The search's thresholds were chosen on Stanford Cars' training photos,
with copies that Pillow resized smoothly and saved once as JPEG. The copies here are made otherwise.
"""

import io
import sys
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from carjax.data.duplicates import SHAPE, cluster_copies, make_thumbnail
from carjax.data.files import find_photos
from carjax.data.photo import Photo

SIZES = (10_000, 100_000)


def saved(image: Image.Image, kind: str, **options: int) -> bytes:
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def by_opencv(image: Image.Image, scale: float, interpolation: int, quality: int) -> bytes:
    pixels = cv2.resize(np.asarray(image)[..., ::-1], None, None, scale, scale, interpolation)
    return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def saved_three_times(image: Image.Image) -> bytes:
    for scale, quality in ((1.3, 70), (0.6, 50), (1.1, 80)):
        content = saved(ImageOps.scale(image, scale), "JPEG", quality=quality)
        image = Photo(content).image()
    return content


COPIES: dict[str, Callable[[Image.Image], bytes]] = {
    "JPEG at quality 15": lambda image: saved(image, "JPEG", quality=15),
    "JPEG, resized and saved three times": saved_three_times,
    "WebP at quality 40": lambda image: saved(image, "WEBP", quality=40),
    "AVIF, mirrored": lambda image: saved(ImageOps.mirror(image), "AVIF", quality=40, speed=10),
    "GIF": lambda image: saved(image, "GIF"),
    "30%, by area, mirrored": lambda im: by_opencv(ImageOps.mirror(im), 0.3, cv2.INTER_AREA, 75),
    "45%, not antialiased": lambda image: by_opencv(image, 0.45, cv2.INTER_LINEAR, 85),
    "70%, nearest neighbor": lambda image: by_opencv(image, 0.7, cv2.INTER_NEAREST, 85),
    "330%, mirrored": lambda image: by_opencv(ImageOps.mirror(image), 3.3, cv2.INTER_CUBIC, 60),
}


def thumbnails_of(paths: list[str]) -> list[bytes]:
    return [make_thumbnail(Photo.open(path)) for path in paths]


def accuracy(paths: list[str], thumbnails: list[bytes]) -> tuple[dict[str, float], float]:
    """Copies each photo in one way, and returns each way's recall and the fraction wrongly joined.

    A photo counts as wrongly joined if it is clustered with another of the folder's photos whose
    bytes differ. The folder may hold true copies, so that is an upper bound.
    """
    ways = np.resize(list(COPIES), len(paths))
    copies = [
        make_thumbnail(Photo(COPIES[way](Photo.open(path).image())))
        for way, path in zip(ways, paths, strict=True)
    ]
    originals, copied = np.split(cluster_copies(thumbnails + copies), 2)
    recalls = {way: float((originals == copied)[ways == way].mean()) for way in COPIES}
    files: dict[int, set[int]] = {}
    for path, *clusters in zip(paths, originals, copied, strict=True):
        for cluster in clusters:
            files.setdefault(cluster, set()).add(hash(Path(path).read_bytes()))
    return recalls, float(np.mean([len(files[cluster]) > 1 for cluster in originals]))


def growth(thumbnails: list[bytes]) -> dict[str, list[float]]:
    """Returns the CPU seconds to cluster each of `SIZES` made-up thumbnails, of several kinds."""
    rng, count = np.random.default_rng(0), max(SIZES)
    real = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, *SHAPE).astype(np.int16)
    first, second = (real[rng.integers(len(real), size=count)] for _ in range(2))
    noise = rng.integers(-1, 2, first.shape, np.int16)
    # One background, and in each frame three patches of other photos in place of cars.
    frames = real[0] + noise
    for index, corners in enumerate(rng.integers(14, size=(count, 3, 2))):
        for y, x in corners:
            frames[index, y : y + 3, x : x + 3] = first[index, y : y + 3, x : x + 3]
    kinds = {
        "blends of two photos": (first + second) // 2,
        "50 photos repeated": real[rng.integers(50, size=count)],
        "blank, with noise": 128 + noise,
        "a fixed camera": frames,
    }
    return {kind: [_seconds(pixels[:size]) for size in SIZES] for kind, pixels in kinds.items()}


def _seconds(pixels: np.ndarray) -> float:
    thumbnails = [thumbnail.tobytes() for thumbnail in pixels.clip(0, 255).astype(np.uint8)]
    start = time.process_time()
    cluster_copies(thumbnails)
    return time.process_time() - start


def main(folder: str) -> None:
    paths = list(find_photos(Path(folder)))
    thumbnails = thumbnails_of(paths)
    sizes = np.bincount(cluster_copies(thumbnails))
    print(f"{len(paths):,} photos, {sizes[sizes > 1].sum()} in groups of at most {sizes.max()}")
    recalls, wrong = accuracy(paths, thumbnails)
    print(f"Copies found: {np.mean(list(recalls.values())):.2%}")
    for way, recall in recalls.items():
        print(f"  {way}: {recall:.2%}")
    print(f"Photos joined with another file: {wrong:.2%}")
    print(f"CPU seconds for {SIZES[0]:,} and {SIZES[1]:,} photos:")
    for kind, (few, many) in growth(thumbnails).items():
        print(f"  {kind}: {few:.2f} and {many:.2f}")


if __name__ == "__main__":
    main(sys.argv[1])
