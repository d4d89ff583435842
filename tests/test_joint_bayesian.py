import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.metrics import roc_auc_score

from carjax import CarjaxError, JointBayesian
from carjax.verification.joint_bayesian import JointBayesianModel


def clusters(classes=30, dimensions=6, seed=0, most=8):
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(classes), rng.integers(1, most, classes))
    between, within = rng.normal(size=(2, dimensions, dimensions))
    means = rng.normal(size=(classes, dimensions)) @ between
    noise = rng.normal(size=(len(labels), dimensions)) @ (np.eye(dimensions) + within / 8)
    return 3 + means[labels] + 0.6 * noise, labels


def textbook_em(x, labels, rounds, exact):
    groups = [x[labels == label] - x.mean(0) for label in np.unique(labels)]
    means = np.array([group.mean(0) for group in groups])
    between = means.T @ means / len(groups)
    within = sum((g - g.mean(0)).T @ (g - g.mean(0)) for g in groups) / (len(x) - len(groups))
    for _ in range(rounds):
        new_between = new_within = 0
        for group in groups:
            gain = between @ np.linalg.inv(between + within / len(group))
            mu, spread = gain @ group.mean(0), exact * (between - gain @ between)
            new_between += np.outer(mu, mu) + spread
            new_within += (group - mu).T @ (group - mu) + len(group) * spread
        between, within = new_between / len(groups), new_within / len(x)
    return between, within


@pytest.mark.parametrize("exact", [True, False])
def test_fit_equals_em_written_out(exact):
    x, labels = clusters()
    model = JointBayesian(rounds=4, exact=exact).fit(x, labels)
    between, within = textbook_em(x, labels, 4, exact)
    np.testing.assert_allclose(model.between_, between, atol=2e-3)
    np.testing.assert_allclose(model.within_, within, atol=2e-3)


@pytest.mark.parametrize("classes", [30, 4])
def test_scores_are_ratios_of_scipys_joint_densities(classes):
    x, labels = clusters(classes, most=30)
    model = JointBayesian().fit(x, labels)
    b, total = model.between_, model.between_ + model.within_
    first, second = x[:20], x[-20:]
    joined = np.hstack([first - model.mean_, second - model.mean_])
    same = multivariate_normal(cov=np.block([[total, b], [b, total]])).logpdf(joined)
    apart = multivariate_normal(cov=np.block([[total, 0 * b], [0 * b, total]])).logpdf(joined)
    np.testing.assert_allclose(model.score(first, second), same - apart, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(
        np.diag(model.score_all(first, second)), same - apart, rtol=1e-3, atol=1e-3
    )
    np.testing.assert_allclose(model.score(first, second), model.score(second, first), rtol=1e-6)


def test_units_offsets_and_constant_features_change_nothing():
    x, labels = clusters()
    expected = JointBayesian().fit(x, labels).score(x[:-1], x[1:])
    odd = np.hstack([x * np.geomspace(1e-5, 1e5, 6) + 1e4, np.full((len(x), 2), 0.1)])
    model = JointBayesian().fit(odd, labels.astype(str))
    np.testing.assert_allclose(model.score(odd[:-1], odd[1:]), expected, rtol=2e-3, atol=2e-3)


def test_more_dimensions_than_rows_and_repeated_columns():
    x, labels = clusters(12, 150, most=12)
    x = np.hstack([x, x])
    scores = JointBayesian().fit(x[::2], labels[::2]).score_all(x[1::2], x[::2])
    assert roc_auc_score((labels[1::2, None] == labels[::2]).ravel(), scores.ravel()) > 0.99


@pytest.mark.parametrize(
    ("features", "labels", "reason"),
    [
        (np.eye(4), [0, 0, 0, 0], "two classes"),
        (np.eye(4), [0, 1, 2, 3], "two examples"),
        (np.ones((4, 3)), [0, 0, 1, 1], "varies"),
        (np.full((4, 3), np.nan), [0, 0, 1, 1], "NaN"),
        (np.eye(4), [0, 1], "a label a row"),
    ],
)
def test_what_cannot_be_fitted_is_refused(features, labels, reason):
    with pytest.raises(CarjaxError, match=reason):
        JointBayesian().fit(features, labels)


def test_a_normalizing_verifier_ignores_a_features_distance_from_the_center():
    rng = np.random.default_rng(0)
    ratios = np.array([4.0, 1.0, 0.0])
    verifier = JointBayesianModel(np.ones(5), rng.normal(size=(5, 3)), ratios, normalizes=True)
    offsets = rng.normal(size=(6, 5))
    near, far = verifier.project(1 + offsets), verifier.project(1 + 7 * offsets)
    np.testing.assert_allclose(near, far, rtol=1e-4)
    np.testing.assert_allclose(near**2 @ (ratios / (1 + ratios)), 5, rtol=1e-5)
    assert not verifier.project(np.ones(5)).any()
