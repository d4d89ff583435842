"""python -m benchmarks.server {speed,memory} PHOTOS [OPTIONS OF carjax serve]

`speed` compares the server, in a process of its own, with the same model called on the folder and
on one photo. `memory` follows the server's resident memory, on Linux.
"""

import argparse
import http.client
import io
import itertools
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from carjax.cli.arguments import parse
from carjax.cli.photos import load_predictor
from carjax.data.files import find_photos
from carjax.huge_pages import restart_with_huge_pages

CLIENTS = 16
Post = Callable[[bytes], Any]


@contextmanager
def server(options: list[str]) -> Iterator[tuple[Post, int]]:
    """Yields a function that posts a photo to a new server, and that server's process id."""
    command = [sys.executable, "-m", "carjax", "serve", "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = (re.search(r"Serving at .*:(\d+)/", line) for line in process.stderr)
            yield partial(post_to, int(next(filter(None, lines))[1])), process.pid
        finally:
            process.terminate()


def post_to(port: int, photo: bytes) -> Any:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/predict", photo)
    return json.load(connection.getresponse())["cars"]


def together(post: Post, photos: list[bytes]) -> list[Any]:
    with ThreadPoolExecutor(CLIENTS) as clients:
        return list(clients.map(post, photos))


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def speed(folder: Path, options: list[str], rounds: int) -> None:
    arguments = parse(["serve", *options])
    predict = partial(load_predictor(arguments).predict, detect=arguments.detect)
    photos = [Path(photo).read_bytes() for photo in find_photos(folder)]
    with server(options) as (post, _):
        predict(folder)  # Compiles it.
        for _ in range(rounds):
            own_seconds, records = timed(predict, folder)
            served_seconds, served = timed(together, post, photos)
            same = sum(record["cars"] == cars for record, cars in zip(records, served, strict=True))
            print(
                f"Photos a second: predict {len(photos) / own_seconds:.2f}, {CLIENTS} clients"
                f" {len(photos) / served_seconds:.2f} ({own_seconds / served_seconds:.0%})."
                f" Identical answers: {same} of {len(photos)}.",
                flush=True,
            )
        pairs = [(timed(predict, photo)[0], timed(post, photo)[0]) for photo in photos[:20]]
    alone = 1000 * statistics.median(own for own, _ in pairs)
    low, added, high = statistics.quantiles(1000 * (served - own) for own, served in pairs)
    print(f"One photo: {alone:.0f} ms, and a request adds {added:.1f} ({low:.1f} to {high:.1f}).")


def memory(folder: Path, options: list[str]) -> None:
    photos = itertools.cycle(Path(photo).read_bytes() for photo in find_photos(folder))
    with server(options) as (post, pid):

        def report(title: str) -> None:
            time.sleep(2)  # Memory is given back after the last answer.
            status = Path(f"/proc/{pid}/status").read_text()
            peak, now = (int(kB) / 1000 for kB in re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status))
            print(f"{title}: {now:.0f} MB, and at most {peak:.0f} so far.", flush=True)

        for thousands in range(1, 6):
            together(post, list(itertools.islice(photos, 1000)))
            report(f"After {thousands},000 requests")
        for mode, kind in (("RGB", "JPEG"), ("RGB", "PNG"), ("RGBA", "PNG")):
            Image.new(mode, (16320, 12240), "gray").save(file := io.BytesIO(), kind)
            together(post, [file.getvalue()] * 8)
            report(f"After eight {mode} {kind} files of 200 megapixels at once")


if __name__ == "__main__":
    restart_with_huge_pages()  # As the server does.
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("what", choices=("speed", "memory"))
    parser.add_argument("photos", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    own, rest = parser.parse_known_args()
    if own.what == "speed":
        speed(own.photos, rest, own.rounds)
    else:
        memory(own.photos, rest)
