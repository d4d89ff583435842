"""Fits the verifier and computes its ROC curves, in one jitted function.

Folds of held-out classes choose the PCA size and the thresholds. The test pairs choose nothing.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from carjax.verification import joint_bayesian, svm
from carjax.verification.joint_bayesian import JointBayesianModel
from carjax.verification.roc import Roc, accuracy, roc
from carjax.verification.statistics import class_statistics, exactly, principal_axes

NO_FOLD = -1
# NumPy's on the way in and out, and traced in between.
Array = Any


@partial(
    jax.tree_util.register_dataclass,
    meta_fields=("classes", "folds", "pca_sizes", "cosine_weight"),
    data_fields=("rounds", "exact", "smoothing", "normalize"),
)
@dataclass(frozen=True)
class Settings:
    """A sweep over `rounds`, `exact`, `smoothing` or `normalize` compiles only once."""

    classes: int
    folds: int
    pca_sizes: tuple[int, ...]
    rounds: int
    exact: bool
    smoothing: float
    normalize: bool = False
    cosine_weight: float = 0.0


class Pairs(NamedTuple):
    first: Array
    second: Array
    same: Array


class Trial(NamedTuple):
    """Named sets of pairs, as row numbers of `features`."""

    features: Array
    pairs: dict[str, Pairs]


class Problem(NamedTuple):
    """The verifier is fitted on the validation features, which have `classes` and `folds`.

    A validation pair is scored by the fit that left out the fold of its first row.
    """

    validation: Trial
    classes: Array
    folds: Array
    test: Trial
    svm_pairs: Pairs | None = None


class Outcome(NamedTuple):
    scores: Array
    curve: Roc
    threshold: Array
    metrics: dict[str, Array]


# Both are by set of pairs, then by method.
Scores = dict[str, dict[str, jax.Array]]
Outcomes = dict[str, dict[str, Outcome]]


class Result(NamedTuple):
    verifier: JointBayesianModel
    pca_size: jax.Array
    validation: Outcomes
    test: Outcomes


@jax.jit
def verify(problem: Problem, settings: Settings) -> Result:
    with exactly():
        sizes = jnp.array(settings.pca_sizes)
        by_size = _cross_validate(problem, settings, sizes)
        best = jnp.argmin(jax.lax.map(partial(_total_error, problem.validation), by_size))
        validation = _outcomes(problem.validation, jax.tree.map(lambda s: s[best], by_size), {})
        verifier, scores = _Fit(problem, settings, NO_FOLD).score(problem.test, sizes[best])
        return Result(
            verifier, sizes[best], validation, _outcomes(problem.test, scores, validation)
        )


class _Fit:
    """The statistics of all folds but one, from which verifiers of each PCA size are fitted."""

    def __init__(self, problem: Problem, settings: Settings, fold: jax.Array | int) -> None:
        self.problem, self.settings, self.included = problem, settings, problem.folds != fold
        statistics = partial(
            class_statistics, problem.validation.features, problem.classes, settings.classes
        )
        self.statistics = statistics(self.included)
        self.axes = principal_axes(self.statistics, max(settings.pca_sizes))
        # From all folds, so that every fit's scores are on the final one's scale.
        self.cosine = joint_bayesian.isotropic(statistics(jnp.ones_like(self.included)))

    def score(self, trial: Trial, size: jax.Array) -> tuple[JointBayesianModel, Scores]:
        # Axes past the size are zeroed, not cut, so that every size has one shape.
        axes = self.axes * (jnp.arange(self.axes.shape[1]) < size)
        verifier = joint_bayesian.fit(
            self.statistics, axes, self.settings.rounds, self.settings.exact
        )
        verifier = verifier.smoothed(self.settings.smoothing)
        if self.settings.cosine_weight:
            verifier = verifier.mixed(self.cosine, self.settings.cosine_weight)
        verifier = verifier._replace(normalizes=self.settings.normalize)
        methods = {"joint_bayesian": (verifier.score, verifier.project(trial.features))}
        if self.problem.svm_pairs is not None:
            axes /= jnp.sqrt(jnp.trace(self.statistics.along(axes).covariance()))
            fitted, scored = (
                (features - self.statistics.center) @ axes
                for features in (self.problem.validation.features, trial.features)
            )
            first, second, same = self.problem.svm_pairs
            form = svm.fit(
                fitted, first, second, same, self.included[first] & self.included[second]
            )
            methods["svm"] = (partial(svm.score, form), scored)
        return verifier, {
            name: {method: score(rows[a], rows[b]) for method, (score, rows) in methods.items()}
            for name, (a, b, _) in trial.pairs.items()
        }


def _cross_validate(problem: Problem, settings: Settings, sizes: jax.Array) -> Scores:
    """Returns the validation pairs' out-of-fold scores, for each PCA size."""

    def score_without(fold: jax.Array) -> Scores:
        fit = _Fit(problem, settings, fold)
        return jax.lax.map(lambda size: fit.score(problem.validation, size)[1], sizes)

    by_fold = jax.lax.map(score_without, jnp.arange(settings.folds))
    return {
        name: {
            method: scores[problem.folds[first], :, jnp.arange(len(first))].T
            for method, scores in by_fold[name].items()
        }
        for name, (first, _, _) in problem.validation.pairs.items()
    }


def _total_error(trial: Trial, scores: Scores) -> jax.Array:
    curves = [
        roc(scores[name]["joint_bayesian"], pairs.same) for name, pairs in trial.pairs.items()
    ]
    return jnp.stack([curve.equal_error_rate() for curve in curves]).sum()


def _outcomes(trial: Trial, learned: Scores, validation: Outcomes) -> Outcomes:
    """Adds the baselines, and measures each method at its threshold in `validation`, if given."""
    outcomes: Outcomes = {}
    for name, (first, second, same) in trial.pairs.items():
        methods = learned[name] | _baselines(trial.features[first], trial.features[second])
        # A set that no validation pairs could be drawn for borrows another's thresholds.
        chosen = validation.get(name) or next(reversed(validation.values()), None)
        thresholds = jnp.stack([chosen[m].threshold for m in methods]) if chosen else None
        judged = jax.vmap(_outcome, (0, None, 0))(
            jnp.stack(list(methods.values())), same, thresholds
        )
        outcomes[name] = {
            method: jax.tree.map(lambda array, n=n: array[n], judged)
            for n, method in enumerate(methods)
        }
    return outcomes


def _baselines(first: jax.Array, second: jax.Array) -> dict[str, jax.Array]:
    lengths = jnp.linalg.norm(first, axis=-1) * jnp.linalg.norm(second, axis=-1)
    return {
        "cosine": (first * second).sum(-1) / jnp.maximum(lengths, 1e-30),
        "euclidean": -jnp.linalg.norm(first - second, axis=-1),
    }


def _outcome(scores: jax.Array, same: jax.Array, threshold: jax.Array | None) -> Outcome:
    curve = roc(scores, same)
    threshold = curve.best_threshold() if threshold is None else threshold
    metrics = {
        "accuracy": accuracy(scores, same, threshold),
        "auc": curve.auc(),
        "eer": curve.equal_error_rate(),
    }
    return Outcome(scores, curve, threshold, metrics)
