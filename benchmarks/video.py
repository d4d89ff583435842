"""python -m benchmarks.video {tracking SCENES, speed CLIP} [--run RUN | --labels FILE]

`tracking` composes clips from a folder of labelled photos, and counts the cars that get exactly
one track, and the right name. `speed` times a clip, beside the two networks' own rates.
"""

import argparse
import itertools
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import carjax
from benchmarks import clips
from carjax.huge_pages import restart_with_huge_pages
from carjax.inference.predictor import Predictor
from carjax.video import DETECT_EVERY
from carjax.video.decoding import Clip


def tracking(model: Predictor, options: argparse.Namespace) -> None:
    counts: Counter[str] = Counter()
    for seed in range(options.clips):
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "clip.mp4")
            cars = clips.compose(options.input, options.split, seed, path)
            records = list(carjax.track(model, path, detect_every=options.detect_every))
        stills = model.predict([car.photo for car in cars])
        for n, tracks in enumerate(clips.tracks_by_car(records, cars)):
            longest = max(tracks, key=lambda t: t["last_frame"] - t["first_frame"], default={})
            counts["cars"] += 1
            counts["with exactly one track"] += len(tracks) == 1
            counts["which follows it throughout"] += len(tracks) == 1 and clips.is_followed(
                n, cars, longest
            )
            counts["named right in video"] += longest.get("name") == cars[n].name
            counts["in its photo"] += any(c["name"] == cars[n].name for c in stills[n]["cars"][:1])
        counts["tracks in all"] += len(records)
        print(", ".join(f"{name}: {count}" for name, count in counts.items()), flush=True)


def speed(model: Predictor, options: argparse.Namespace) -> None:
    def rate(count: int, work: Callable[[], object]) -> str:
        start = time.perf_counter()
        work()
        return f"{count / (time.perf_counter() - start):.1f}"

    def run(**drawing: Path) -> None:
        list(carjax.track(model, options.input, detect_every=options.detect_every, **drawing))

    count = sum(1 for _ in Clip(options.input))
    frames = [frame.rgb() for frame in itertools.islice(Clip(options.input), 8)]
    detect = partial(model.detect, wide=True)
    detect(frames[0]), model.predict(frames[0], detect=False)  # Compiles them.
    print("The detector alone:", rate(len(frames), lambda: detect(frames)), "frames a second")
    print("The backbone alone:", rate(2 * len(frames), lambda: model.embed(2 * frames, False)))
    print("The clip:", rate(count, run), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        print("With drawing:", rate(count, lambda: run(draw=Path(scratch, "drawn.mp4"))))


if __name__ == "__main__":
    restart_with_huge_pages()  # As the command does.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("tracking", "speed"))
    parser.add_argument("input", type=Path)
    parser.add_argument("--run", type=Path)
    parser.add_argument("--labels", type=Path)
    parser.add_argument("--detect-every", type=float, default=DETECT_EVERY)
    parser.add_argument("--split", choices=("tuning", "test"), default="test")
    parser.add_argument("--clips", type=int, default=6)
    options = parser.parse_args()
    model = carjax.load(options.run, labels=options.labels)
    (tracking if options.what == "tracking" else speed)(model, options)
