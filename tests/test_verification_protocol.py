from dataclasses import replace

import jax
import numpy as np
import polars as pl
import pytest
from scipy.optimize import brentq
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import normalize
from sklearn.svm import SVC

from carjax import CarjaxError, JointBayesian, load_config
from carjax.data.table import Dataset, examples
from carjax.evaluators.verification_plan import Plan
from carjax.experiment import Experiment
from carjax.verification import svm
from carjax.verification.calibration import Calibrator
from carjax.verification.protocol import Pairs, Problem, Settings, Trial, verify
from carjax.verification.roc import accuracy, roc

SETTINGS = Settings(classes=24, folds=3, pca_sizes=(2, 10), rounds=5, exact=True, smoothing=0.0)
CLASSES = np.repeat(np.arange(24), 8)


def trial(seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(24, 12))[CLASSES] + rng.normal(size=(192, 12)) * np.linspace(
        0.2, 2, 12
    )
    first, second = np.triu_indices(192, 1)
    kept = CLASSES[first] % 3 == CLASSES[second] % 3
    pairs = Pairs(first[kept], second[kept], (CLASSES[first] == CLASSES[second])[kept])
    return Trial(features.astype(np.float32), {"medium": pairs})


@pytest.fixture(scope="module")
def problem():
    return Problem(trial(0), CLASSES, CLASSES % 3, trial(1))


@pytest.mark.parametrize("decimals", [6, 0])
def test_roc_agrees_with_scikit_learn_with_and_without_ties(decimals):
    rng = np.random.default_rng(0)
    same = rng.random(500) < 0.5
    scores = (rng.normal(size=500) + same).round(decimals)
    curve, (far, tar, _) = roc(scores, same), roc_curve(same, scores)
    assert curve.auc() == pytest.approx(roc_auc_score(same, scores), abs=1e-5)
    crossing = brentq(lambda rate: 1 - rate - np.interp(rate, far, tar), 0, 1)
    assert curve.equal_error_rate() == pytest.approx(crossing, abs=1e-4)
    accepted = scores > float(curve.best_threshold())
    assert accepted[same].mean() - accepted[~same].mean() == pytest.approx((tar - far).max())
    assert accuracy(scores, same, curve.best_threshold()) == pytest.approx(
        (accepted == same).mean()
    )


def test_embeddings_to_roc_is_one_jit_with_no_callback(problem):
    with_svm = problem._replace(svm_pairs=problem.validation.pairs["medium"])
    traced = jax.make_jaxpr(lambda problem: verify(problem, SETTINGS))(with_svm)
    assert [equation.primitive.name for equation in traced.eqns] == ["jit"]
    assert "eigh" in str(traced)
    assert "callback" not in str(traced)


def test_scores_are_those_of_a_fit_that_never_saw_the_pair(problem):
    result = verify(problem, SETTINGS)
    assert result.pca_size == 10
    features, (first, second, _) = problem.validation.features, problem.validation.pairs["medium"]
    held = problem.folds[first] == 1
    outside = JointBayesian(10, rounds=5).fit(
        features[problem.folds != 1], CLASSES[problem.folds != 1]
    )
    scores = result.validation["medium"]["joint_bayesian"].scores
    expected = outside.score(features[first[held]], features[second[held]])
    np.testing.assert_allclose(scores[held], expected, atol=5e-3)
    tested = problem.test.features
    expected = (
        JointBayesian(10, rounds=5).fit(features, CLASSES).score(tested[first], tested[second])
    )
    np.testing.assert_allclose(result.test["medium"]["joint_bayesian"].scores, expected, atol=5e-3)


def test_test_pairs_choose_nothing(problem):
    results = [verify(problem._replace(test=trial(seed)), SETTINGS) for seed in (1, 2)]
    first, second = (result.test["medium"]["joint_bayesian"] for result in results)
    assert first.metrics["auc"] != second.metrics["auc"]
    assert (
        first.threshold
        == second.threshold
        == results[0].validation["medium"]["joint_bayesian"].threshold
    )


def test_svm_decides_as_scikit_learns_polynomial_kernel_does():
    rng = np.random.default_rng(0)
    classes = rng.integers(8, size=400)
    features = (rng.normal(size=(8, 4))[classes] + 0.5 * rng.normal(size=(400, 4))) / 2
    first, second = rng.integers(400, size=(2, 6000))
    same = classes[first] == classes[second]
    kept = same | (rng.random(6000) < 0.15)
    first, second, same = first[kept], second[kept], same[kept]
    form = jax.jit(svm.fit)(features, first, second, same, np.ones(len(same), bool))
    joined = np.hstack([features[first], features[second]])
    expected = (
        SVC(kernel="poly", degree=2, gamma=1, coef0=1).fit(joined, same).decision_function(joined)
    )
    assert np.corrcoef(svm.score(form, features[first], features[second]), expected)[0, 1] > 0.99


def test_decision_gives_true_probabilities_and_the_rate_asked_for():
    rng = np.random.default_rng(0)
    same = np.arange(20_000) % 2 == 0
    decision = Calibrator.fitted(5 * (rng.normal(size=20_000) + 2 * same - 1), same, 100)
    assert decision.probability(np.array(5)) == pytest.approx(1 / (1 + np.exp(-2)), abs=0.01)
    assert decision.threshold_at(0.01) == pytest.approx(5 * (2.326 - 1), abs=0.4)
    with pytest.raises(CarjaxError, match="false-accept rate"):
        decision.threshold_at(1e-6)
    with pytest.raises(CarjaxError, match="not measurable from so few"):
        decision._replace(new_classes=10).threshold_at(0.1)


@pytest.mark.parametrize("separation", [-1, 0, 0.5, 50])
def test_the_default_threshold_is_a_probability_of_one_half(separation):
    same = np.arange(400) % 2 == 0
    scores = 300 + np.random.default_rng(0).exponential(1 + same) + separation * same
    calibrator = Calibrator.fitted(scores, same, 100)
    accepted = scores >= calibrator.threshold_at(None)
    np.testing.assert_array_equal(accepted, calibrator.probability(scores) >= 0.5)


def test_with_all_its_weight_on_cosine_it_ranks_as_cosine_about_its_center(problem):
    result = verify(problem, replace(SETTINGS, normalize=True, cosine_weight=1.0))
    first, second, _ = problem.test.pairs["medium"]
    centered = problem.test.features - np.asarray(result.verifier.center)
    scores = result.test["medium"]["joint_bayesian"].scores
    expected = cosine_similarity(centered)[first, second]
    assert np.corrcoef(scores, expected)[0, 1] == pytest.approx(1, abs=1e-5)


def test_no_pca_size_is_too_large_for_a_folds_photos(tmp_path):
    labels = np.repeat(np.arange(5), 16)  # The smaller fit has two models, and 32 photos.
    rows = pl.DataFrame({"model": labels, "digest": np.arange(len(labels)), "split": "train"})
    dataset = Dataset("few", tmp_path, examples(rows))
    plan = Plan.of(Experiment(load_config("custom"), dataset, None, 128, labels < 0))
    assert plan.settings.pca_sizes == (15,)


@pytest.mark.parametrize("models", [4, 5, 30])
def test_a_run_of_few_models_decides_rightly_on_its_own_and_ranks_new_ones(models, tmp_path):
    rng = np.random.default_rng(models)
    spreads = 1 / np.sqrt(np.arange(4, 132))
    means = 0.3 + rng.normal(size=(models + 40, 128)) * rng.permutation(spreads)

    def photos(labels):
        return normalize(means[labels] + 0.9 * spreads * rng.normal(size=(len(labels), 128)))

    def scores_of(labels):
        rows = verifier.project(features := photos(labels))
        pairs, same = np.triu_indices(len(labels), 1), labels[:, None] == labels
        scores = np.asarray(verifier.compact.score_all(rows, rows))
        return scores[pairs], cosine_similarity(features)[pairs], same[pairs]

    labels = np.repeat(np.arange(models), 16)
    rows = pl.DataFrame({"model": labels, "digest": np.arange(len(labels)), "split": "train"})
    dataset = Dataset("few", tmp_path, examples(rows))
    plan = Plan.of(Experiment(load_config("custom"), dataset, None, 128, labels < 0))
    fitted = photos(labels).astype(np.float32)
    verifier = plan.verifier(plan.run(fitted.__getitem__, tested=False))
    scores, _, same = scores_of(labels)
    wrong = (scores >= verifier.calibrator.threshold_at(None)) != same
    assert max(wrong[same].mean(), wrong[~same].mean()) <= 0.05
    scores, cosine, same = scores_of(np.repeat(np.arange(40), 6) + models)
    assert roc_auc_score(same, scores) >= roc_auc_score(same, cosine) - 0.002
