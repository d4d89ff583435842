"""python -m benchmarks.export DATA --run RUN --export DIR

Tests an export's model.onnx on Stanford Cars, beside the run in carjax.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl
from ml_collections import ConfigDict

import carjax
from carjax.config import override
from carjax.data.crops import Crops
from carjax.data.loading import load_dataset
from carjax.data.table import LEVELS, TEST
from carjax.data.taxonomy import class_name
from carjax.huge_pages import restart_with_huge_pages
from carjax.models.features import cached_features
from carjax.models.network import unit_length
from carjax.onnx.runtime import Session
from carjax.progress import progress_bar, show_progress
from carjax.storage import read_json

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


if __name__ == "__main__":
    restart_with_huge_pages()  # As the command does.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Stanford Cars")
    parser.add_argument("--run", type=Path, required=True)
    parser.add_argument("--export", type=Path, required=True, metavar="DIR")
    parser.add_argument("--closed-set", action="store_true", help="if the export was made so")
    parser.add_argument("--save", type=Path, metavar="FILE.npz", help="the export's outputs")
    options = parser.parse_args()
    show_progress()
    config = override(carjax.load_config("stanford_cars"), {"data.root": options.data})
    accuracy(config, load_dataset(config.data).rows(TEST), options)
