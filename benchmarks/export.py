"""python -m benchmarks.export {accuracy --run RUN --export DIR, speed} DATA

`accuracy` tests an export's model.onnx on Stanford Cars, beside the run in carjax.
`speed` times the backbone in carjax, in ONNX Runtime and, if it is installed, in OpenVINO.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import polars as pl
from ml_collections import ConfigDict

import carjax
from carjax.config import override
from carjax.data.crops import Crops
from carjax.data.loading import load_dataset
from carjax.data.table import LEVELS, TEST, TRAIN
from carjax.data.taxonomy import class_name
from carjax.huge_pages import restart_with_huge_pages
from carjax.models.backbone import Backbone, Weights
from carjax.models.features import cached_features
from carjax.models.forward import Batched
from carjax.models.network import unit_length
from carjax.models.pretrained import load_backbone
from carjax.onnx.convert import backbone_to_onnx
from carjax.onnx.runtime import Session
from carjax.progress import progress_bar, show_progress
from carjax.storage import read_json
from carjax.threads import core_count, map_ahead

BATCH_SIZE = 2


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (unit_length(first) * unit_length(second)).sum(-1)


def accuracy(config: ConfigDict, table: pl.DataFrame, options: argparse.Namespace) -> None:
    predictor = carjax.load(options.run, closed_set=options.closed_set)
    embedder, labels = predictor.embedder, read_json(options.export / "labels.json")
    if labels != predictor.class_names:
        raise SystemExit("The export has other classes. Give --closed-set only if it had that.")
    arguments = embedder.backbone, embedder.weights, embedder.margin
    features = cached_features(*arguments, table, config).features
    session, crops = Session(options.export / "model.onnx"), Crops(table, embedder.cropper)
    batches = []
    with progress_bar("ONNX Runtime", len(table), "photo") as bar:
        for rows in np.array_split(np.arange(len(table)), len(table) // BATCH_SIZE):
            batches.append(session(pixels=crops.load(rows)))
            bar.update(len(rows))
    exported = {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}
    if options.save:
        np.savez(options.save, **exported)
    similarity = cosines(exported["features"], features)
    print(f"Cosine to carjax: mean {similarity.mean():.4f}, lowest {similarity.min():.4f}")
    cars = predictor.classify(features, probabilities=True)
    for depth, level in enumerate(LEVELS, 1):
        truth = np.array([class_name(row) for row in table.select(LEVELS[:depth]).iter_rows()])
        ours = [class_name([car.get(n, {}).get("label") for n in LEVELS[:depth]]) for car in cars]
        theirs = np.array([*labels[level], ""])[exported[f"{level}/answer"]]
        gap = abs(exported[level] - [car["probabilities"][level] for car in cars]).max()
        print(
            f"{level}: top-1 {np.mean(ours == truth):.4f} in carjax and"
            f" {np.mean(theirs == truth):.4f} exported, the same answer for"
            f" {np.mean(ours == theirs):.4f}, probabilities within {gap:.1e}"
        )


def engines(backbone: Backbone, weights: Weights, precision: str) -> Iterator[tuple[str, Callable]]:
    """Yields each engine's name, and its function from crops to features, which uses every core."""
    configured = backbone.configured(precision)
    forward = Batched(configured.apply).bind(configured.for_inference(weights))
    yield "carjax", lambda crops: forward.over(crops.__getitem__, len(crops), "carjax")

    def side_by_side(run: Callable[[np.ndarray], np.ndarray]) -> Callable:
        def embed(crops: np.ndarray) -> np.ndarray:
            batches = np.array_split(crops, len(crops) // BATCH_SIZE)
            return np.concatenate(list(map_ahead(run, batches, core_count())))

        return embed

    model = backbone_to_onnx(backbone, weights, precision)
    session = Session(model, threads=1)
    yield "ONNX Runtime", side_by_side(lambda crops: session(pixels=crops)["features"])
    if find_spec("openvino"):
        import openvino

        core = openvino.Core()
        network = core.read_model(model.SerializeToString())
        network.reshape(list(backbone.pixels(BATCH_SIZE).shape))
        settings = {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": core_count()}
        if precision == "float32":  # It would choose bfloat16 wherever the processor has it.
            settings["INFERENCE_PRECISION_HINT"] = "f32"
        compiled = core.compile_model(network, "CPU", settings)

        def in_openvino(crops: np.ndarray) -> np.ndarray:
            request = compiled.create_infer_request()
            request.start_async(crops)
            request.wait()
            return request.get_output_tensor().data.copy()

        yield "OpenVINO", side_by_side(in_openvino)


def speed(config: ConfigDict, table: pl.DataFrame, options: argparse.Namespace) -> None:
    backbone, weights = load_backbone(config.model.backbone)
    table = table.sample(options.photos // BATCH_SIZE * BATCH_SIZE, seed=0)
    crops = Crops(table, backbone.cropper(config.data.margin)).load(np.arange(len(table)))
    exact = cached_features(backbone, weights, config.data.margin, table, config).features
    rows = ["| Engine | Precision | Photos a second | Cosine to float32 |", "| --- " * 4 + "|"]
    for precision in ("float32", "int8"):
        for engine, embed in engines(backbone, weights, precision):
            embed(crops[: BATCH_SIZE * core_count()])
            start = time.perf_counter()
            features = embed(crops)
            rate = len(crops) / (time.perf_counter() - start)
            similarity = cosines(features, exact).mean()
            rows.append(f"| {engine} | {precision} | {rate:.1f} | {similarity:.4f} |")
    print("\n".join(rows))


if __name__ == "__main__":
    restart_with_huge_pages()  # As the command does.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("accuracy", "speed"))
    parser.add_argument("data", type=Path, help="Stanford Cars")
    parser.add_argument("--run", type=Path)
    parser.add_argument("--export", type=Path, metavar="DIR")
    parser.add_argument("--closed-set", action="store_true", help="if the export was made so")
    parser.add_argument("--save", type=Path, metavar="FILE.npz", help="the export's outputs")
    parser.add_argument("--photos", type=int, default=48, help="to time")
    options = parser.parse_args()
    show_progress()
    config = override(carjax.load_config("stanford_cars"), {"data.root": options.data})
    dataset = load_dataset(config.data)
    if options.what == "accuracy":
        accuracy(config, dataset.rows(TEST), options)
    else:
        speed(config, dataset.rows(TRAIN), options)
