import jax
import numpy as np
import polars as pl
import pytest
from scipy.special import softmax
from sklearn.metrics import balanced_accuracy_score, top_k_accuracy_score

from carjax.config import classifier, head
from carjax.data.table import examples
from carjax.evaluators.calibration import calibrate
from carjax.models.forward import Batched
from carjax.models.heads import Categorical, Continuous, Tree
from carjax.models.network import Network, Variables
from carjax.models.registry import BACKBONES
from carjax.models.scaler import Scaler

PATHS = [("A", "x", "1"), ("A", "x", "2"), ("A", "y", None), ("B", "x", "1")]


def table_of(paths):
    return examples(pl.DataFrame(paths, ["make", "model", "year"], orient="row"))


def tree(structure="flat"):
    table = table_of([*PATHS, ("A", "x", None), ("B", None, None), (None, None, None)])
    return Tree.from_table("tree", table, classifier("tree", structure=structure))


def test_only_the_deepest_paths_are_leaves():
    assert list(tree().leaves) == PATHS


def test_a_partial_label_costs_its_summed_probability_and_none_costs_nothing():
    probabilities = np.array([0.1, 0.2, 0.3, 0.4])
    labels = tree().encode(
        table_of([PATHS[1], ("A", "x", None), ("A", None, "2"), (None, None, None)])
    )
    logits = np.log(np.tile(probabilities, (4, 1)))
    np.testing.assert_allclose(
        tree().loss(logits, labels, 0), -np.log([0.2, 0.3, 0.6, 1]), atol=1e-6
    )
    assert not jax.grad(lambda x: tree().loss(x, labels, 0.1).sum())(logits)[3].any()


def test_the_answer_is_the_best_leafs_path_even_against_a_likelier_make():
    predictions = tree().predict(np.log([[0.2, 0.2, 0.2, 0.4], [0.1, 0.1, 0.7, 0.1]]))
    first, second = (
        tree().describe(jax.tree.map(lambda a, n=n: np.asarray(a)[n], predictions)) for n in (0, 1)
    )
    assert [(a["label"], a["probability"]) for a in first.values()] == [
        ("B", 0.4),
        ("x", 0.4),
        ("1", 0.4),
    ]
    assert first["make"]["runners_up"] == [{"label": "A", "name": "A", "probability": 0.6}]
    assert {level: answer["label"] for level, answer in second.items()} == {
        "make": "A",
        "model": "y",
    }


@pytest.mark.parametrize("structure", ["tree", "flat", "independent"])
def test_an_unknown_year_is_left_out_and_an_unseen_one_is_wrong(structure):
    head = tree(structure)
    labels = head.encode(table_of([("A", "x", None), ("A", "x", "9"), ("A", "x", "1")]))
    scores = head.metrics(jax.device_get(head.predict(np.zeros((3, head.width)))), labels)
    assert scores["year/top5"].known.tolist() == [False, True, True]
    assert scores["year/top5"].values.tolist()[1:] == [False, True]
    assert scores["model/top1"].values.all()


def test_a_measure_is_standardized_and_masked():
    table = pl.DataFrame({"speed": [100.0, 300.0, None]})
    speed = Continuous.from_table("speed", table, head("continuous"))
    np.testing.assert_allclose(speed.loss(np.ones((3, 1)), speed.encode(table), 0), [2, 0, 0])
    assert speed.predict(np.ones((1, 1)))["value"] == 300


@pytest.fixture(scope="module")
def noisy():
    """Labels drawn from a softmax that is three times as sharp as the head's."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(2003, 8)).astype(np.float32)
    logits = 2 * features / np.linalg.norm(features, axis=1, keepdims=True)
    truth = (3 * logits + rng.gumbel(size=logits.shape)).argmax(1)
    network = Network(BACKBONES["tiny"].backbone, {"c": Categorical("c", tuple("01234567"))})
    variables = Variables({}, {"c": Scaler(0.0, 2.0)}, {"c": {"kernel": np.eye(8), "bias": 0.0}})
    return network, variables, features, logits, truth


@pytest.mark.parametrize(("batch_size", "workers"), [(7, 3), (256, 1), (5000, 2)])
def test_a_batched_pass_gives_every_row_once_at_any_batch_size(noisy, batch_size, workers):
    features = noisy[2]
    double = Batched(lambda factor, rows: factor * rows, batch_size, workers=workers).bind(2.0)
    np.testing.assert_array_equal(double(features), 2 * features)
    np.testing.assert_array_equal(double.over(features.__getitem__, 2003, ""), 2 * features)


def test_a_lone_photo_does_not_pay_for_an_accelerators_batch(monkeypatch):
    monkeypatch.setattr("carjax.models.forward.on_cpu", lambda: False)
    sizes = []
    run = Batched(lambda _, rows: sizes.append(len(rows)) or rows, 128).bind(None)
    assert [len(run(np.ones(count))) for count in (1, 3, 130)] == [1, 3, 130]
    assert sizes == [1, 4, 128]


def test_metrics_equal_scikit_learns(noisy):
    network, variables, features, logits, truth = noisy
    predictions = network.heads_pass("predict", variables)(features)["c"]
    metrics = network.heads["c"].metrics(predictions, {"class": truth})
    confidence, right = softmax(logits, 1).max(1), logits.argmax(1) == truth
    gaps = np.bincount((confidence * 15).astype(int), right - confidence)
    assert {name: metric.compute() for name, metric in metrics.items()} == pytest.approx(
        {
            "c/top1": right.mean(),
            "c/top5": top_k_accuracy_score(truth, logits, k=5),
            "c/top1_per_class": balanced_accuracy_score(truth, logits.argmax(1)),
            "c/ece": abs(gaps).sum() / 2003,
        },
        abs=1e-6,
    )


def test_calibration_recovers_the_true_temperature(noisy):
    network, _, _, logits, truth = noisy
    calibration = calibrate(network.heads, {"c": logits}, {"c": {"class": truth}})
    assert calibration.temperatures["c"] == pytest.approx(1 / 3, rel=0.08)


def test_a_logarithmic_measure_is_fitted_by_ratios_and_scored_in_its_own_units():
    table = pl.DataFrame({"speed": [100.0, 400.0, None]})
    speed = Continuous.from_table("speed", table, head("continuous", logarithmic=True))
    labels, outputs = speed.encode(table), np.array([[-1.0], [0.0], [1.0]])
    np.testing.assert_allclose(speed.predict(outputs)["value"], [100, 200, 400], rtol=1e-5)
    gradient = jax.grad(lambda x: speed.loss(x, labels, 0).sum())(outputs)
    np.testing.assert_allclose(gradient[:, 0], [0, -1, 0], atol=1e-5)
    assert speed.mean == 250
    with_zero = table.fill_null(0)
    plain = Continuous.from_table("speed", with_zero, head("continuous", logarithmic=True))
    assert plain.geometric_mean is None
