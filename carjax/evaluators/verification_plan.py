"""Sets up verification for a data set: which photos fit it, the folds, and all the pairs."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np
import polars as pl

from carjax.data.pairs import draw_pairs
from carjax.data.splits import model_folds, model_numbers
from carjax.data.table import TRAIN, VAL, VERIFICATION_TRAIN, in_split
from carjax.experiment import Experiment
from carjax.verification.calibration import Calibrator
from carjax.verification.estimator import largest_size
from carjax.verification.protocol import Pairs, Problem, Result, Settings, Trial, verify
from carjax.verification.verifier import Verifier

log = logging.getLogger(__name__)

VALIDATION_PAIRS, SVM_PAIRS = 10_000, 50_000  # Of each kind.
FEWEST_MODELS, MOST_PHOTOS = 4, 50_000
# With fewer models, a fold holds too few pairs of them, so negative pairs cross the folds.
MODELS_FOR_PAIRS_WITHIN_FOLDS = 20


class NoVerifier(Exception):
    """Says why a run has none."""


@dataclass(frozen=True)
class Plan:
    """In `problem`, both trials hold rows of the table where their features will go.

    `new_models` counts the fitted models, or is zero if the features were trained on any of them.
    """

    problem: Problem
    settings: Settings
    new_models: int

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        dataset = experiment.dataset
        settings, seed = experiment.config.verifier, experiment.config.data.split_seed
        if not settings.enabled:
            raise NoVerifier("verifier.enabled is false")
        table = dataset.table.with_row_index("_row").with_columns(_tuned=experiment.tuned_on)
        table = table.with_columns(_known=pl.col("_tuned").any().over("make", "model"))
        splits = (VERIFICATION_TRAIN,) if VERIFICATION_TRAIN in table["split"] else (TRAIN, VAL)
        photos = table.filter(in_split(*splits), pl.col("model").is_not_null(), ~pl.col("_tuned"))
        photos = photos.gather_every(len(photos) // MOST_PHOTOS + 1)
        models = model_numbers(photos)
        sizes = np.bincount(models)
        if (usable := (sizes > 1).sum()) < FEWEST_MODELS:
            raise NoVerifier(
                f"it needs {FEWEST_MODELS} models with two photos or more in {' or '.join(splits)}"
                f" that the backbone was not tuned on, and the data has {usable}"
                + ". Set data.set_aside"
                * bool(experiment.tuned_on.any())
            )
        fold_count = min(settings.folds, int(usable) // 2)
        folds = model_folds(photos, fold_count, seed)
        within_folds = folds if len(sizes) >= MODELS_FOR_PAIRS_WITHIN_FOLDS else None
        drawn = draw_pairs(photos, models, VALIDATION_PAIRS, seed, within_folds)
        if drawn.is_empty():
            raise NoVerifier("no two different photos of one model could be paired")
        paired = pl.concat([dataset.pairs["first"], dataset.pairs["second"]]).implode()
        tested = table.filter(pl.col("id").is_in(paired))
        svm_pairs = draw_pairs(photos, models, SVM_PAIRS, seed) if settings.svm else drawn.clear()
        problem = Problem(
            Trial(photos["_row"].to_numpy(), _by_difficulty(drawn, photos)),
            models,
            folds,
            Trial(tested["_row"].to_numpy(), _by_difficulty(dataset.pairs, tested)),
            _by_difficulty(svm_pairs, photos).get("medium"),
        )
        if not problem.test.pairs:
            log.info(
                "The verifier is not tested, as the data has no pairs. data.set_aside makes some."
                " Its validation figures are from the photos that chose its settings."
            )
        # A fold's fit has fewer photos. Were its W singular, its scores would be on another scale.
        fitted = [models[folds != fold] for fold in range(fold_count)]
        supported = (largest_size(len(rows), len(np.unique(rows))) for rows in fitted)
        largest = min(experiment.feature_count, *supported)
        pca_sizes = tuple(sorted({min(size, largest) for size in settings.pca_sizes}))
        fitting = (settings.rounds, settings.exact, settings.smoothing, settings.normalize)
        cosine_weight = 1 - min(len(sizes) / max(settings.cosine_below, 1), 1) ** 2
        return cls(
            problem,
            Settings(len(sizes), fold_count, pca_sizes, *fitting, cosine_weight),
            0 if photos["_known"].any() else len(sizes),
        )

    def run(self, embed: Callable[[np.ndarray], np.ndarray], tested: bool) -> Result:
        """Fits the verifier, and scores the test pairs if `tested`. `embed` takes table rows."""
        validation, test = self.problem.validation, self.problem.test
        test = test if tested else Trial(test.features[:0], {})
        validation, test = (t._replace(features=embed(t.features)) for t in (validation, test))
        problem = self.problem._replace(validation=validation, test=test)
        return jax.device_get(verify(problem, self.settings))

    def verifier(self, result: Result) -> Verifier:
        """Returns the fitted model, calibrated on the medium pairs, which are any two photos."""
        outcome = result.validation["medium"]["joint_bayesian"]
        same = np.asarray(self.problem.validation.pairs["medium"].same)
        return Verifier(result.verifier, Calibrator.fitted(outcome.scores, same, self.new_models))


def _by_difficulty(pairs: pl.DataFrame, photos: pl.DataFrame) -> dict[str, Pairs]:
    """Returns pairs as row numbers of `photos`. A set of one kind has no ROC, and is left out."""
    places = pl.col("first", "second").replace_strict(
        photos["id"], pl.int_range(len(photos), eager=True)
    )
    return {
        str(difficulty): Pairs(*(column.to_numpy() for column in group.select(places, "same")))
        for (difficulty,), group in pairs.group_by("difficulty")
        if group["same"].n_unique() == 2
    }
