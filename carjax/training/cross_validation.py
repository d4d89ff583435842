"""Calibrates the classifiers by cross-validation, where the validation split is too small."""

import logging
from dataclasses import replace

import jax
import numpy as np
import polars as pl

from carjax.data.masks import REFIT, SplitMask
from carjax.data.splits import class_columns, class_folds, class_numbers
from carjax.data.table import VAL
from carjax.evaluators.calibration import Calibration, calibrate
from carjax.training.task import Phase, Task
from carjax.training.trainer import PhaseSetup

log = logging.getLogger(__name__)

# A validation split of this size calibrates alone. Folds are trained until they have held out as
# many photos as the second number.
ENOUGH_VALIDATION_PHOTOS, ENOUGH_HELD_OUT_PHOTOS = 200, 500


def cross_validated(task: Task) -> Calibration | None:
    """Trains the heads again without each fold, and calibrates on what they say of that fold.

    Returns None if that is not needed, or would mean training more than heads on cached features.
    """
    experiment, config = task.experiment, task.experiment.config
    table, mask = experiment.dataset.table, experiment.masks[REFIT]
    whole = Phase("Cross-validating", mask, config.train.epochs)
    inputs, network = task.inputs(whole), experiment.network
    heads = {name: head for name, head in network.heads.items() if not head.attribute}
    is_needed = heads and experiment.masks[VAL].classes.sum() < ENOUGH_VALIDATION_PHOTOS
    if not is_needed or not config.eval.calibration_folds or inputs.frozen or inputs.tuned:
        return None
    rows = np.flatnonzero(mask.classes)
    # With more folds than a class has photos, each fold would handicap some classes and not others.
    usual_size = int(np.median(np.unique_counts(class_numbers(table[rows])).counts))
    count = min(config.eval.calibration_folds, max(usual_size, 2))
    folds = class_folds(table[rows], count, config.data.split_seed)
    # A class must stay in training, or its held-out photos would be of an unknown car.
    by_class = (
        table[rows]
        .with_columns(_fold=folds)
        .select(pl.col("_fold").n_unique().over(class_columns(table)) > 1)
    )
    held_out: list[np.ndarray] = []
    setup, outputs = None, []
    for fold in np.unique(folds):
        held = rows[(folds == fold) & by_class.to_series().to_numpy()]
        if not len(held) or sum(each.size for each in held_out) >= ENOUGH_HELD_OUT_PHOTOS:
            continue
        kept = ~np.isin(np.arange(len(table)), held)
        phase = replace(whole, mask=SplitMask(mask.classes & kept, mask.attributes & kept))
        setup = replace(setup or PhaseSetup.of(task, phase), phase=phase)  # It compiles once.
        state = setup.initial_state(task.init_heads(phase))
        for state, _ in setup.run(state):  # noqa: B007, B020
            pass
        held_out.append(held)
        outputs.append(network.heads_pass(None, state.result())(inputs.source.load(held)))
    if not held_out:
        return None
    rows = np.concatenate(held_out)
    log.info("Calibrated on %d photos, held out in %d folds.", len(rows), len(held_out))
    labels = jax.tree.map(lambda array: array[rows], experiment.labels(mask))
    return calibrate(heads, jax.tree.map(lambda *each: np.concatenate(each), *outputs), labels)
