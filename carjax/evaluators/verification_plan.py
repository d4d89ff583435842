"""Sets up verification for a data set: which photos fit it, the folds, and all the pairs."""

from dataclasses import dataclass
from typing import Self

import jax
import numpy as np
import polars as pl
from ml_collections import ConfigDict

from carjax.data.pairs import draw_pairs
from carjax.data.splits import model_folds, model_numbers
from carjax.data.table import TRAIN, VAL, VERIFICATION_TRAIN, Dataset, in_split
from carjax.models.backbone import weights_digest
from carjax.verification.calibration import Calibrator
from carjax.verification.estimator import largest_size
from carjax.verification.protocol import Outcomes, Pairs, Problem, Result, Settings, Trial, verify

VALIDATION_PAIRS, SVM_PAIRS = 10_000, 50_000  # Of each kind.
FEWEST_MODELS, MOST_PHOTOS = 4, 50_000
# A sweep over the heads' settings poses the same problem at every point.
_latest: dict[tuple, Result] = {}


class NoVerifier(Exception):
    """Says why a run has none."""


@dataclass(frozen=True)
class Verification:
    """In `problem`, both trials hold rows of the table where their features will go."""

    problem: Problem
    settings: Settings

    @classmethod
    def plan(
        cls, dataset: Dataset, config: ConfigDict, tuned_on: np.ndarray, dimensions: int
    ) -> Self:
        """`tuned_on` marks the table's rows whose photos have shaped the backbone."""
        tuned = tuned_on.any()
        settings, seed = config.verifier, config.data.split_seed
        if not settings.enabled:
            raise NoVerifier("verifier.enabled is false")
        table = dataset.table.with_row_index("row")
        unseen = VERIFICATION_TRAIN in table["split"]
        # With no models of its own, it takes photos that have not shaped the backbone.
        splits = (VERIFICATION_TRAIN,) if unseen else (VAL,) if tuned else (TRAIN, VAL)
        photos = table.filter(in_split(*splits), pl.col("model").is_not_null())
        photos = photos.gather_every(len(photos) // MOST_PHOTOS + 1)
        models = model_numbers(photos)
        sizes = np.bincount(models)
        if (usable := (sizes > 1).sum()) < FEWEST_MODELS:
            raise NoVerifier(
                f"it needs {FEWEST_MODELS} models with two photos or more in {' or '.join(splits)},"
                f" and the data has {usable}"
            )
        fold_count = min(settings.folds, int(usable) // 2)
        folds = model_folds(photos, fold_count, seed)
        drawn = draw_pairs(photos, models, VALIDATION_PAIRS, seed, folds)
        if drawn.is_empty():
            raise NoVerifier("no two different photos of one model could be paired")
        paired = pl.concat([dataset.pairs["first"], dataset.pairs["second"]]).implode()
        tested = table.filter(pl.col("id").is_in(paired))
        svm_pairs = draw_pairs(photos, models, SVM_PAIRS, seed) if settings.svm else drawn.clear()
        problem = Problem(
            Trial(photos["row"].to_numpy(), _by_difficulty(drawn, photos)),
            models,
            folds,
            Trial(tested["row"].to_numpy(), _by_difficulty(dataset.pairs, tested)),
            _by_difficulty(svm_pairs, photos).get("medium"),
        )
        largest = min(dimensions, largest_size(len(photos), len(sizes)))
        pca_sizes = tuple(sorted({min(size, largest) for size in settings.pca_sizes}))
        fitting = (settings.rounds, settings.exact, settings.smoothing, settings.normalize)
        return cls(problem, Settings(len(sizes), fold_count, pca_sizes, *fitting))

    def rows(self, tested: bool) -> np.ndarray:
        fitted = self.problem.validation.features
        return np.union1d(fitted, self.problem.test.features) if tested else fitted

    def run(self, rows: np.ndarray, embeddings: np.ndarray, tested: bool) -> Result:
        """`embeddings` are those of `rows`, which are sorted and include `self.rows(tested)`."""

        def filled(trial: Trial) -> Trial:
            return trial._replace(features=embeddings[np.searchsorted(rows, trial.features)])

        test = filled(self.problem.test) if tested else Trial(embeddings[:0], {})
        problem = self.problem._replace(validation=filled(self.problem.validation), test=test)
        key = (weights_digest(problem._asdict()), str(jax.tree.structure(problem)), self.settings)
        if key not in _latest:
            _latest.clear()
            _latest[key] = jax.device_get(verify(problem, self.settings))
        return _latest[key]

    def calibrator(self, result: Result) -> Calibrator:
        """By the medium pairs, which are any two photos."""
        outcome = result.validation["medium"]["joint_bayesian"]
        same = self.problem.validation.pairs["medium"].same
        return Calibrator.fitted(outcome.scores, np.asarray(same), outcome.threshold)


def verification_metrics(outcomes: Outcomes, prefix: str) -> dict[str, float]:
    return {
        f"{prefix}verification/{difficulty}/{method}/{name}": float(value)
        for difficulty, methods in outcomes.items()
        for method, outcome in methods.items()
        for name, value in outcome.metrics.items()
    }


def _by_difficulty(pairs: pl.DataFrame, photos: pl.DataFrame) -> dict[str, Pairs]:
    """Pairs as places among `photos`. A set with only one kind of pair has no ROC."""
    places = pl.col("first", "second").replace_strict(
        photos["id"], pl.int_range(len(photos), eager=True)
    )
    return {
        str(difficulty): Pairs(*(column.to_numpy() for column in group.select(places, "same")))
        for (difficulty,), group in pairs.group_by("difficulty")
        if group["same"].n_unique() == 2
    }
