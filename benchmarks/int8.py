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
from carjax.devices import Devices
from carjax.evaluators.loop import Passes
from carjax.evaluators.verification_plan import Verification, verification_metrics
from carjax.models.network import unit_length
from carjax.models.pretrained import load_backbone
from carjax.models.scaler import Scaler
from carjax.progress import show_progress
from carjax.training.feature_cache import cached_features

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
    (backbone, weights), rows = load_backbone(config.model.backbone), np.arange(len(table))
    passes = Passes.for_config(config, Devices.dividing())
    features = cached_features(
        backbone.configured(precision), weights, config.data.margin, table, passes
    )
    embeddings = np.asarray(unit_length(features[rows]))
    top1 = classification_error(embeddings, class_numbers(table), config.heads.tree.prior)
    metrics = {}
    if config.verifier.enabled:
        plan = Verification.plan(dataset, config, np.zeros(len(table), bool), embeddings.shape[1])
        metrics = verification_metrics(plan.run(rows, embeddings, False).validation, "")
    rates = {name: rate for name, rate in metrics.items() if name.endswith("joint_bayesian/eer")}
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
