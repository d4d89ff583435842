"""python -m benchmarks.engines DATA --run RUN [--scenes DIR]: against OpenVINO and ONNX Runtime.

DATA is Stanford Cars as box crops, and RUN a `recipe=light` run on it. All contenders take turns on
parts of the test photos, from the files to the names. The peers' features go to the run's heads.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import carjax
from benchmarks import peer_engines
from benchmarks.race import SETTLING_SECONDS
from carjax.data.files import find_photos
from carjax.data.loading import load_dataset
from carjax.data.table import LEVELS, TEST, TRAIN
from carjax.data.taxonomy import class_name
from carjax.huge_pages import restart_with_huge_pages

Contenders = dict[str, Callable[[Sequence[str]], list[Any]]]
REFERENCE, CALIBRATION_PHOTOS = "OpenVINO, int8", 128


def take_turns(contenders: Contenders, parts: Sequence[Sequence[str]]) -> dict[str, Any]:
    """Returns each contender's results, and its photos a second on each part."""
    results: dict[str, Any] = {name: ([], []) for name in contenders}
    for work in contenders.values():
        work(parts[0][:64])
    for files in parts:
        for name, work in contenders.items():
            time.sleep(SETTLING_SECONDS)
            start = time.perf_counter()
            results[name][0].extend(work(files))
            results[name][1].append(len(files) / (time.perf_counter() - start))
    return results


def print_table(results: dict[str, Any], heading: str, cell: Callable[[list], str]) -> None:
    print(f"| Engine | {heading} | Photos a second | Against OpenVINO (range) |")
    print("| --- " * 4 + "|")
    for name, (answers, rates) in results.items():
        low, middle, high = np.quantile(np.divide(rates, results[REFERENCE][1]), [0, 0.5, 1])
        ratio = f"{middle:.2f} ({low:.2f} to {high:.2f})"
        print(f"| {name} | {cell(answers)} | {np.median(rates):.1f} | {ratio} |", flush=True)


def ours(run: Path, detect: bool) -> Contenders:
    def cars(model: Any) -> Callable:
        return lambda files: [car for r in model.stream(files, detect) for car in r["cars"]]

    return {
        "carjax": cars(carjax.load(run, cascade=0)),
        "carjax, `recipe=light`": cars(carjax.load(run)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--run", type=Path, required=True)
    parser.add_argument("--scenes", type=Path, help="time these whole photos instead")
    parser.add_argument("--photos", type=int, help="by default, all test photos")
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    config = carjax.override(carjax.load_config("stanford_cars"), {"data.root": options.data})
    dataset, classify = load_dataset(config.data), carjax.load(options.run).classify
    calibration = dataset.rows(TRAIN).sample(CALIBRATION_PHOTOS, seed=0)["image"].to_list()

    def named(embed: peer_engines.Embed) -> Callable:
        return lambda files: classify(embed(files))

    contenders = ours(options.run, detect=bool(options.scenes))
    if options.scenes:
        contenders[REFERENCE] = named(peer_engines.openvino_scenes(calibration))
        results = take_turns(contenders, [list(find_photos(options.scenes))] * options.rounds)
        print_table(results, "Cars found", lambda cars: str(len(cars) // options.rounds))
        return
    contenders[REFERENCE] = named(peer_engines.openvino_int8(calibration))
    contenders["ONNX Runtime, int8"] = named(peer_engines.onnx_runtime_int8())
    table = dataset.rows(TEST)
    table = table.sample(options.photos or len(table), shuffle=True, seed=0)
    parts = [part.tolist() for part in np.array_split(table["image"].to_numpy(), options.rounds)]
    truth = np.array([class_name(row) for row in table.select(LEVELS).iter_rows()])
    results = take_turns(contenders, parts)
    print_table(results, "Top-1", lambda cars: f"{np.mean([c['name'] for c in cars] == truth):.4f}")


if __name__ == "__main__":
    restart_with_huge_pages()  # As the commands do. The peers share the process, and gain too.
    main()
