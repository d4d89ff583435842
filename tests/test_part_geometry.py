import itertools

import jax
import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import multivariate_normal
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import NearestNeighbors

from carjax.config.defaults import CONSTRAINTS
from carjax.models.boxes import iou
from carjax.parts.detectors import Detections
from carjax.parts.joint import best_configuration, log_constraint
from carjax.parts.losses import HARD_NEGATIVES, detection_loss
from carjax.parts.priors import MIN_VARIANCE, NEIGHBORS, Mixture, Priors
from carjax.parts.regions import moved, offsets, pool_regions
from carjax.parts.selective_search import selective_search

SLACK, THRESHOLD = 0.03, 0.3


def random_layouts(rng, count, kinds):
    """Large objects, and small parts that often stick out of them."""
    centers = rng.uniform(0.2, 0.8, (count, kinds, 2))
    sizes = rng.uniform(0.1, 0.3, (count, kinds, 2))
    sizes[:, 0] *= 3
    return np.concatenate([centers - sizes / 2, centers + sizes / 2], -1).astype(np.float32)


def relative(part, root):
    size = root[2:] - root[:2]
    shift = (part[:2] + part[2:] - root[:2] - root[2:]) / 2
    return np.r_[shift / size, np.log((part[2:] - part[:2]) / size)]


def densities(constraint, priors, truth, poses, pose):
    """For each part, a function from scipy's Gaussians."""
    for part in range(1, truth.shape[1]):
        if constraint == "mixture":
            weights, means, whiteners = (np.float64(a[part - 1]) for a in priors.mixtures)
            weights, covariances = np.exp(weights), np.linalg.inv(whiteners.mT @ whiteners)
        else:
            shown = np.flatnonzero(~np.isnan(truth[:, part, 0]))
            search = NearestNeighbors(n_neighbors=NEIGHBORS, metric="cosine").fit(poses[shown])
            nearest = shown[search.kneighbors([pose])[1][0]]
            points = np.array([relative(truth[n, part], truth[n, 0]) for n in nearest])
            weights, means = [1], [points.mean(0)]
            covariances = [np.cov(points.T, bias=True) + MIN_VARIANCE * np.eye(4)]
        gaussians = list(map(multivariate_normal, means, covariances))
        yield lambda x, w=weights, g=gaussians: np.dot(w, [each.pdf(x) for each in g])


def brute_force(constraint, boxes, scores, density):
    def worth(choice):
        root, *parts = choice
        total, whole = scores[0, root], boxes[0, root]
        for kind, n in enumerate(parts, 1):
            if n is None:
                total *= THRESHOLD
                continue
            part, total = boxes[kind, n], total * scores[kind, n]
            inside = (part[:2] >= whole[:2] - SLACK).all() and (part[2:] <= whole[2:] + SLACK).all()
            total *= inside or constraint == "null"
            if constraint in ("mixture", "neighbors"):
                total *= density[kind - 1](relative(part, whole)) ** 0.1
        return total

    places = range(scores.shape[1])
    choice = max(itertools.product(places, *[[*places, None]] * (len(boxes) - 1)), key=worth)
    return [np.full(4, np.nan) if n is None else boxes[kind, n] for kind, n in enumerate(choice)]


@pytest.mark.parametrize("constraint", CONSTRAINTS)
def test_joint_inference_equals_a_brute_force_search(constraint):
    rng = np.random.default_rng(0)
    truth, poses = random_layouts(rng, 80, 3), rng.normal(size=(92, 6)).astype(np.float32)
    truth[::3, 2] = np.nan
    poses, queries = np.split(poses / np.linalg.norm(poses, axis=1, keepdims=True), [80])
    priors = jax.device_get(jax.jit(Priors.fitted)(truth, poses))
    boxes = random_layouts(rng, 12 * 4, 3).reshape(12, 4, 3, 4).swapaxes(1, 2)
    logits = rng.normal(-1, 1.5, (12, 3, 4)).astype(np.float32)

    def infer(candidates, pose):
        table = log_constraint(constraint, candidates, priors, pose, SLACK)
        return best_configuration(candidates, table, THRESHOLD).boxes

    found = jax.jit(jax.vmap(infer))(Detections(logits, boxes), queries)
    for n, pose in enumerate(queries):
        density = list(densities(constraint, priors, truth, poses, pose))
        expected = brute_force(constraint, boxes[n], expit(logits[n]), density)
        np.testing.assert_array_equal(found[n], expected)
    assert 0 < np.isnan(found[:, 1:]).mean() < 1


def test_the_mixture_is_scikit_learns_and_ignores_absent_parts():
    rng = np.random.default_rng(1)
    points = (rng.normal(0, 0.1, (4, 60, 4)) + rng.normal(size=(4, 1, 4))).reshape(-1, 4)
    padded, counted = np.r_[points, np.zeros((50, 4))], np.arange(290) < 240
    mixture = jax.jit(Mixture.fitted)(padded, counted)
    expected = GaussianMixture(4, reg_covar=MIN_VARIANCE, random_state=0).fit(points)
    np.testing.assert_allclose(
        mixture.log_density(points), expected.score_samples(points), atol=0.01
    )


def test_a_region_is_the_mean_of_the_cells_under_it():
    grid = np.random.default_rng(2).normal(size=(8, 8, 3))
    pooled = pool_regions(grid, np.array([[0.25, 0, 0.75, 0.75]]), 2)[0]
    np.testing.assert_allclose(pooled, grid[:6, 2:6].reshape(2, 3, 2, 2, 3).mean((1, 3)), atol=1e-6)
    between_cells = pool_regions(grid, np.array([[0.249, 0.062, 0.251, 0.063]]), 1)
    np.testing.assert_allclose(between_cells.ravel(), grid[0, 1:3].mean(0), atol=1e-5)


def test_moving_undoes_offsets():
    boxes, anchors = random_layouts(np.random.default_rng(3), 20, 2).swapaxes(0, 1)
    np.testing.assert_allclose(moved(anchors, offsets(boxes, anchors)), boxes, atol=1e-6)


def test_positives_rise_and_only_the_hardest_negatives_fall():
    logits, overlaps = np.linspace(2, -2, 22), np.r_[0.7, 1, np.linspace(0, 0.3, 20)]
    gradient = jax.grad(detection_loss)(logits, overlaps)
    assert np.sign(gradient).tolist() == [-1] * 2 + [1] * HARD_NEGATIVES + [0] * (
        20 - HARD_NEGATIVES
    )


def test_selective_search_finds_a_plain_shape_and_repeats_itself():
    pixels = np.full((200, 200, 3), 90, np.uint8)
    pixels[40:80, 100:180] = 220, 30, 30
    boxes = selective_search(pixels)
    assert iou(boxes, np.array([0.5, 0.2, 0.9, 0.4])).max() > 0.85
    np.testing.assert_array_equal(boxes, selective_search(pixels))
