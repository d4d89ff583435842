"""`recipe=light`: a coarse pass answers first, and hands on its doubts."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from checkpoint_files import write_siglip
from conftest import NO_VERIFIER, QUICK, small

import carjax
from carjax import CarjaxError
from carjax.models.families.siglip import COARSE_GRID, REGISTERS, Siglip

PATCH = 4


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    """A run on a tiny SigLIP that has the default backbone's grid of 14 x 14 patches."""
    folder = tmp_path_factory.mktemp("light")
    changes = {"model.backbone": write_siglip(folder / "siglip", 14 * PATCH, PATCH)}
    changes |= {"train.epochs": 10, "model.cascade": 0.09, "data.crop": "none"}
    changes |= {"model.precision": "float32", "data.viewpoint": "front"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Siglip, "_is_default", lambda self, size: True)
        yield carjax.train(small("compcars:recipe=light", QUICK | changes), folder / "run")


def probabilities(cars):
    return np.array([car["year"]["probability"] for car in cars])


def predicted(model, photos, **options):
    return [record["cars"][0] for record in model.predict(photos, detect=False, **options)]


def test_coarse_tokens_are_the_full_grids_in_its_middle_and_at_its_registers(light):
    embedder = carjax.load(light).embedder
    stem = {"stem": embedder.weights["stem"]}
    gray = np.full((1, 14 * PATCH, 14 * PATCH, 3), 200, np.uint8)  # Resizing leaves it as it is.
    full = np.reshape(embedder.backbone.apply(stem, gray), (14, 14, -1))
    (coarse,) = replace(embedder.backbone, coarse=True).apply(stem, gray)
    expected = [*full[4:11, 2:12].reshape(np.prod(COARSE_GRID), -1), *(full[r] for r in REGISTERS)]
    np.testing.assert_allclose(coarse, expected, atol=1e-4)


def test_only_doubts_get_the_full_networks_answers(light, photos):
    photos = photos[::20]
    full, coarse = (
        probabilities(predicted(carjax.load(light, cascade=p), photos)) for p in (0, 1e-9)
    )
    threshold = np.sort(coarse)[len(coarse) // 2 :][:2].mean()
    assert abs(full - coarse).max() > 0.01
    both = probabilities(predicted(carjax.load(light, cascade=threshold), photos))
    np.testing.assert_allclose(both, np.where(coarse < threshold, full, coarse), atol=1e-4)


def test_a_runs_test_predictions_are_those_of_predict(light, sample, cli):
    table = pl.read_csv(light.workdir / "predictions.csv")
    files = [sample / "data" / name for name in table["image"]]
    lines = cli("predict", "--run", light.workdir, "--no-detect", "--json", *files)[1].splitlines()
    ours = probabilities(json.loads(line)["cars"][0] for line in lines)
    np.testing.assert_allclose(ours, table["year_probability"], atol=1e-3)
    full = probabilities(predicted(carjax.load(light, cascade=0), files))
    assert 0 < np.isclose(ours, full, atol=1e-4).mean() < 1


def test_features_are_always_the_full_networks(light, photos):
    model = carjax.load(light, cascade=1e-9)
    expected = carjax.load(light, cascade=0).embed(photos[:3], detect=False)
    np.testing.assert_array_equal(model.embed(photos[:3], detect=False), expected)
    cars = predicted(model, photos[:3], features=True)
    np.testing.assert_array_equal([car["features"] for car in cars], expected)


def test_other_backbones_and_thresholds_are_refused(light, tmp_path):
    with pytest.raises(CarjaxError, match="recipe=light, needs google/siglip2"):
        carjax.train(small("compcars:recipe=light", NO_VERIFIER), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    for threshold in (70, True, "0.7", float("nan")):
        with pytest.raises(CarjaxError, match=f"from 0 to 1, not {threshold!r}"):
            carjax.load(light, cascade=threshold)
