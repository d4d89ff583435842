"""python -m benchmarks.int8 CONFIG DIR: what int8 costs against float32, on training photos.

A backbone takes int8 by default only if it passes here. The test photos play no part.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold

import carjax
from carjax.config import override
from carjax.data.loading import load_dataset
from carjax.data.splits import class_numbers
from carjax.data.table import TRAIN
from carjax.evaluators.verification_plan import Plan
from carjax.experiment import Experiment
from carjax.models.features import cached_features
from carjax.models.network import Network, unit_length
from carjax.models.pretrained import load_backbone
from carjax.models.scaler import Scaler
from carjax.progress import show_progress

MOST_COST = 0.002
FOLDS = StratifiedKFold(5, shuffle=True, random_state=0)


def classification_error(embeddings: np.ndarray, classes: np.ndarray, prior: float) -> float:
    """Of a whitened linear head, with the default head's penalty, over five folds of photos."""
    wrong = 0
    for fitted, held_out in FOLDS.split(embeddings, classes):
        scaled = np.asarray(Scaler.fitted(embeddings[fitted], classes[fitted])(embeddings))
        head = LogisticRegression(C=1 / prior).fit(scaled[fitted], classes[fitted])
        wrong += (head.predict(scaled[held_out]) != classes[held_out]).sum()
    return wrong / len(classes)


def errors(config: ConfigDict, precision: str) -> dict[str, float]:
    dataset = load_dataset(config.data)
    dataset = dataset.with_table(table := dataset.rows(TRAIN))
    backbone, weights = load_backbone(config.model.backbone)
    features = cached_features(
        backbone.configured(precision), weights, config.data.margin, table, config
    )
    embeddings = np.asarray(unit_length(features.features))
    top1 = classification_error(embeddings, class_numbers(table), config.heads.tree.prior)
    rates = {}
    if config.verifier.enabled:
        untuned = np.zeros(len(table), bool)
        experiment = Experiment(
            config, dataset, Network(backbone, {}), embeddings.shape[1], untuned
        )
        for pairs, methods in (
            Plan.of(experiment).run(embeddings.__getitem__, False).validation.items()
        ):
            rates[f"{pairs} pairs, equal error rate"] = methods["joint_bayesian"].metrics["eer"]
    return {"top-1 error": top1, **rates}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="such as stanford_cars:backbone=NAME, or color")
    parser.add_argument("root", type=Path)
    options = parser.parse_args()
    show_progress()
    config = override(carjax.load_config(options.config), {"data.root": options.root})
    lossy, exact = (errors(config, precision) for precision in ("int8", "float32"))
    for figure in exact:
        print(f"{figure}: float32 {exact[figure]:.4f}, int8 {lossy[figure]:.4f}")
    if any(lossy[figure] - exact[figure] > MOST_COST for figure in exact):
        sys.exit(f"int8 costs more than {MOST_COST}.")
