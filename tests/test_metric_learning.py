"""The P x K sampler, the metric losses, the projection and the retrieval metrics."""

from collections import Counter
from pathlib import Path

import jax
import numpy as np
import polars as pl
import pytest
from conftest import QUICK, small
from PIL import Image

import carjax
from carjax import CarjaxError
from carjax.data.splits import leaf_numbers, set_last_classes_aside, twins_across_splits
from carjax.data.table import Dataset, examples
from carjax.evaluators.retrieval import retrieval_metrics
from carjax.jobs.setup import stays_published, training_config
from carjax.models.features import cached_features
from carjax.models.network import unit_length
from carjax.models.pretrained import load_backbone
from carjax.training.losses import Batch, Outputs, ProxyAnchor, SupCon
from carjax.training.sampler import Sampler


def clusters(count=60, classes=9, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.r_[rng.integers(classes - 1, size=count - 1), classes - 1]  # The last is alone.
    points = rng.normal(size=(classes, 8))[labels] + rng.normal(size=(count, 8))
    return unit_length(points.astype(np.float32)), labels


def loss_of(loss, embeddings, labels, **params):
    batch = Batch(None, None, {}, labels, None, {})
    return loss(params, Outputs(None, embeddings, {}, {}, {}, 0), batch, None)


def figures(*arrays, batch_size=None):
    return {name: m.compute() for name, m in retrieval_metrics(*arrays, batch_size).items()}


def by_sorting(scores, labels, groups):
    """The retrieval metrics, from their definitions."""
    rows = []
    for query, row in enumerate(scores):
        ranked = [n for n in np.argsort(-row, kind="stable") if groups[n] != groups[query]]
        hits = [labels[n] == labels[query] for n in ranked]
        if r := sum(hits):
            precisions = [np.mean(hits[: n + 1]) for n in range(r) if hits[n]]
            rows.append([*(any(hits[:k]) for k in (1, 2, 4, 8)), sum(precisions) / r])
    names = "recall@1", "recall@2", "recall@4", "recall@8", "map@r"
    return dict(zip(names, np.mean(rows, 0), strict=True))


def test_a_batch_has_whole_classes_in_every_microbatch():
    classes = np.repeat(np.arange(12), [2, *range(8, 19)])
    rows = np.arange(len(classes)) + 100
    sampler, again = (Sampler(rows, 24, 0, False, classes, 4) for _ in range(2))
    for step in range(14):
        batch = sampler.batch(step)[0] - 100
        for microbatch in (batch[::2], batch[1::2]):
            assert list(Counter(classes[microbatch]).values()) == [4, 4, 4]
        assert len(set(batch)) == 24 - 2 * (0 in classes[batch])
    np.testing.assert_array_equal(again.batch(9), sampler.batch(9))


def test_with_few_classes_a_batch_still_has_distinct_photos():
    batch = Sampler(np.arange(60), 24, 0, False, np.arange(60) % 2, 4).batch(0)[0]
    assert (len(set(batch)), (batch % 2).sum()) == (24, 12)


def test_the_losses_follow_their_papers_and_ignore_unknown_classes():
    (points, labels), (proxies, _) = clusters(20, 5), clusters(7, seed=1)
    pairs, cosines = np.exp(points @ points.T / 0.1), points @ proxies.T
    supcon = [
        np.mean(-np.log(np.delete(row, n) / (row.sum() - row[n]))[same]) if same.any() else 0
        for n, row in enumerate(pairs.astype(float))
        for same in [np.delete(labels, n) == labels[n]]
    ]
    pull = [np.log1p(np.exp(-32 * (cosines[labels == c, c] - 0.1)).sum()) for c in set(labels)]
    push = [np.log1p(np.exp(32 * (cosines[labels != c, c] + 0.1)).sum()) for c in range(7)]
    points, labels = np.r_[points, points[:3]], np.r_[labels, -1, -1, -1]
    np.testing.assert_allclose(loss_of(SupCon(None), points, labels), [*supcon, 0, 0, 0], atol=1e-4)
    assert loss_of(ProxyAnchor(None), points, labels, proxies=3 * proxies) == pytest.approx(
        np.mean(pull) + np.mean(push), rel=1e-5
    )


@pytest.mark.parametrize("loss", [SupCon(None), ProxyAnchor(None, scale=500)])
def test_a_batch_with_one_label_has_a_finite_gradient(loss):
    points, labels = clusters(4)[0], np.array([-1, -1, 2, -1])
    gradient = jax.jit(jax.grad(lambda x: loss_of(loss, x, labels, proxies=points).sum()))(points)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize(("count", "batch_size"), [(60, None), (60, 1), (60, 7), (6, None)])
def test_retrieval_is_exact_at_any_batch_size_with_ties_and_copies(count, batch_size):
    points, labels = clusters(count, 2 + count // 10)
    points, groups = np.round(2 * points), np.arange(count).clip(max=count - 3) // 2
    assert figures(points, points, labels, groups, batch_size=batch_size) == pytest.approx(
        by_sorting(points @ points.T, labels, groups)
    )


@pytest.mark.slow
def test_the_losses_and_metrics_agree_with_pytorch_metric_learning():
    import torch
    from pytorch_metric_learning import evaluation, losses

    (points, labels), (proxies, _) = clusters(500, 30), clusters(40, seed=1)
    proxy_anchor = losses.ProxyAnchorLoss(40, 8)
    (weight,) = proxy_anchor.parameters()
    weight.data = torch.tensor(proxies)
    # It averages the contrastive loss over the photos that have a positive, which all but one do.
    for ours, theirs, count in (
        (SupCon(None), losses.SupConLoss(), 499),
        (ProxyAnchor(None), proxy_anchor, 1),
    ):
        tensor = torch.tensor(points, requires_grad=True)
        (expected := theirs(tensor, torch.tensor(labels))).backward()
        value, gradient = jax.value_and_grad(
            lambda x, f=ours, n=count: loss_of(f, unit_length(x), labels, proxies=proxies).sum() / n
        )(jax.numpy.array(points))
        assert value == pytest.approx(expected.item(), rel=1e-5)
        np.testing.assert_allclose(gradient, tensor.grad, atol=1e-5)
    names = {"recall@1": "precision_at_1", "map@r": "mean_average_precision_at_r"}
    expected = evaluation.AccuracyCalculator(tuple(names.values()), k="max_bin_count")
    expected = expected.get_accuracy(torch.tensor(points), torch.tensor(labels))
    found = figures(points, points, labels, np.arange(500), batch_size=64)
    assert [found[n] for n in names] == pytest.approx([expected[n] for n in names.values()])


def test_an_incomplete_label_is_no_class():
    rows = ["A a 1", "A a 2", "A a -", "A - -", "A b -", "B - -", "- - -", "A a 1"]
    table = pl.DataFrame([row.split() for row in rows], ["make", "model", "year"], orient="row")
    table = examples(table.select(pl.all().replace("-", None)))
    assert leaf_numbers(table).tolist() == [0, 1, -1, -1, 2, 3, -1, 0]


def test_the_retrieval_split_follows_the_sources_order_and_keeps_copies_out_of_training():
    ranks, digests = np.arange(200) % 20 + 1, np.arange(200).astype(str)
    columns = {"class_rank": ranks, "make": ranks // 4, "model": 99 - ranks, "digest": digests}
    table = examples(pl.DataFrame(columns | {"split": ["train"] * 100 + ["test"] * 100}))
    table = table.with_columns(group=pl.when(pl.col("id").is_in([0, 19])).then(pl.lit("0+")))
    split = set_last_classes_aside(Dataset("cars", Path(), table), 0.5, 0.2, 0)
    assert split.rows("verification_test").equals(
        table.filter(pl.col("class_rank") > 10).with_columns(split=pl.lit("verification_test"))
    )
    trained, held_out = (set(split.rows(n)["class_rank"]) for n in ("train", "verification_train"))
    assert (len(held_out), trained ^ held_out) == (2, set(range(1, 11)))
    assert (len(split.table), twins_across_splits(split.table)) == (199, 0)


def test_a_projection_shares_the_frozen_backbones_cache_and_is_never_quantized():
    plain, weights = load_backbone("tiny_vit")
    plain = plain.configured("int8")
    projected, all_weights = plain.with_projection(8, weights, 0)
    frozen, tuned = projected.split(all_weights, "all")
    assert (list(tuned), projected.pooled_width) == (["projection"], 8)
    assert projected.cache_key(frozen, 0.1) == plain.cache_key(weights, 0.1)
    np.testing.assert_equal(projected.for_inference(tuned), tuned)
    assert projected.with_projection(0, all_weights, 0)[0] == plain
    config = training_config("compcars:model.projection=8")
    assert not stays_published(config)
    assert not config.train.refit


def test_a_projection_finds_unseen_classes_and_serves_embed_and_search(tmp_path):
    rng = np.random.default_rng(0)
    for number, tint in enumerate(rng.normal(0, 20, (20, 3))):  # Brightness hides a class's tint.
        (folder := tmp_path / f"photos/m{number:02}").mkdir(parents=True)
        for n, gray in enumerate(rng.uniform(60, 200, 12)):
            pixels = (gray + tint + rng.normal(0, 15, (16, 16, 1))).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{n}.png")
    changes = {"data.source": "custom", "data.root": tmp_path / "photos", "data.val_fraction": 0.0}
    changes |= {"data.unseen_classes": 0.25, "data.set_aside": 0.3, "verifier.pca_sizes": (4,)}
    changes |= {"model.projection": 16, "losses": "heads,supcon,proxy_anchor"}
    changes |= {"eval.every": 150, "train.epochs": 150, "train.learning_rate": 0.05}
    changes |= {"heads.tree.backbone_share": 0.0}
    config = small("cars196_retrieval", changes | {"evaluators": "retrieval,verification"})
    run = carjax.train(config, tmp_path / "run")
    model, table = carjax.load(run), carjax.load_table(config).filter(split="verification_test")
    photos, labels, groups = table["image"].to_list(), leaf_numbers(table), range(len(table))
    embeddings = unit_length(model.embed(photos, detect=False))
    assert embeddings.shape == (60, 16)
    projected = model.verifier.project(embeddings)
    llrs = np.array(model.verifier.compact.score_all(projected, projected))
    for method, scores in (("cosine", embeddings @ embeddings.T), ("joint_bayesian", llrs)):
        expected = by_sorting(scores, labels, groups)
        assert {n: run.metrics[f"retrieval/{method}/{n}"] for n in expected} == pytest.approx(
            expected
        )
    found = model.search(photos[0], photos[1:], top=3, detect=False)
    assert [row["image"] for row in found] == [photos[1 + n] for n in np.argsort(-llrs[0, 1:])[:3]]
    backbone, weights = load_backbone("tiny")
    plain = unit_length(cached_features(backbone, weights, 0.1, table, config).features)
    frozen = by_sorting(plain @ plain.T, labels, groups)["map@r"]
    assert run.metrics["retrieval/cosine/map@r"] > frozen + 0.1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"losses": "heads,supcon"}, "only the embeddings.*model.projection"),
        ({"losses": "supcon", "model.projection": 8}, "saved untrained. Add `heads`"),
        ({"model.projection": 999}, "from 2 to tiny's 32 features"),
        ({"model.projection": 8, "model.frozen": "projection"}, "projection of init_from"),
        ({"train.samples_per_class": 5}, "multiple of train.samples_per_class"),
        ({"data.unseen_classes": 0.5}, "own verification models"),
    ],
)
def test_a_config_that_cannot_learn_a_metric_is_refused(tmp_path, changes, message):
    with pytest.raises(CarjaxError, match=message):
        carjax.train(small(changes=QUICK | changes), tmp_path)
