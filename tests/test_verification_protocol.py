import jax
import numpy as np
import pytest
from scipy.optimize import brentq
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.svm import SVC

from carjax import CarjaxError, JointBayesian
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
    decision = Calibrator.fitted(5 * (rng.normal(size=20_000) + 2 * same - 1), same, np.array(0))
    assert decision.probability(np.array(5)) == pytest.approx(1 / (1 + np.exp(-2)), abs=0.01)
    assert decision.threshold_at(0.01) == pytest.approx(5 * (2.326 - 1), abs=0.4)
    with pytest.raises(CarjaxError, match="false-accept rate"):
        decision.threshold_at(1e-6)
