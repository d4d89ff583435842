"""The fast forms of products, convolutions and norms, against the plain ones."""

import json
import re
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import QUICK, small
from fake_hardware import pretend

import carjax
from carjax.models import detr, hardware
from carjax.models.convolution import convolve, max_pool
from carjax.models.families.siglip import Siglip
from carjax.models.hardware import Hardware
from carjax.models.layers import batch_norm
from carjax.models.precision import cast_kernel, dense, einsum
from carjax.models.registry import BACKBONES


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def assert_near(actual, expected, tolerance):
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)


def with_gradients(function, *inputs):
    def both(*inputs):
        result, pull_back = jax.vjp(function, *inputs)
        return result, pull_back(np.cos(*normal(result.shape)))

    return jax.jit(both)(*inputs)


@pytest.mark.parametrize("width", [96, 20, 7])
def test_int8_products_are_near_the_exact_ones(width):
    rows, kernel = normal((9, width), (width, 5))
    rows[0] = 0
    assert_near(dense(rows, cast_kernel(kernel, "int8"), "int8"), rows @ kernel, 0.02)
    assert_near(dense(rows, kernel, "int8"), rows @ kernel, 0.02)


def test_in_int8_a_large_channel_does_not_drown_the_others():
    rows, kernel = normal((50, 256), (256, 40))
    rows[:, 3], kernel[3] = 60, 0
    # Rounded as they are, to steps of 60 / 127, the rows would be off by 0.14.
    assert_near(dense(rows, kernel, "int8"), rows @ kernel, 0.07)


def test_in_int8_a_row_does_not_depend_on_its_neighbors():
    rows, kernel = normal((4, 32), (32, 8))
    louder = rows * np.float32([[1], [1000], [1], [1]])
    np.testing.assert_array_equal(dense(rows, kernel, "int8")[0], dense(louder, kernel, "int8")[0])


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [("npi,io->npo", [(2, 3, 8), (8, 5)]), ("nhqd,nhkd->nhqk", [(2, 3, 4, 8), (2, 3, 5, 8)])],
)
def test_bfloat16_products_have_the_exact_ones_gradients(subscripts, shapes):
    ours = with_gradients(partial(einsum, subscripts, precision="bfloat16"), *normal(*shapes))
    assert_near(ours, with_gradients(partial(jnp.einsum, subscripts), *normal(*shapes)), 0.01)


def fast_and_reference(monkeypatch, function, operation, *inputs):
    """The results and gradients with the CPU kernels on, and then with `lax`'s `operation`."""
    results = []
    for switch in ("1", "0"):
        monkeypatch.setenv("CARJAX_CPU_KERNELS", switch)
        fresh = partial(function)  # JAX remembers the trace of a function that it has seen.
        assert (operation in str(jax.make_jaxpr(fresh)(*inputs))) == (switch == "0")
        results.append(with_gradients(fresh, *inputs))
    return results


@pytest.mark.parametrize(
    ("kernel", "channels", "stride", "padding", "precision"),
    [
        ((3, 3, 1), 4, 1, (1, 1), "float32"),
        ((3, 3, 1), 4, 2, (1, 1), "float32"),
        ((5, 5, 1), 4, 1, (2, 2), "float32"),
        ((2, 2, 4), 4, 2, (0, 0), "float32"),
        ((4, 4, 4), 4, 4, (0, 0), "float32"),
        ((1, 1, 4), 4, 2, (0, 0), "float32"),
        ((3, 3, 80), 80, 2, (1, 1), "bfloat16"),
        ((1, 7, 80), 80, 1, (0, 3), "bfloat16"),
        ((1, 1, 8), 8, 2, (0, 0), "bfloat16"),
    ],
)
def test_cpu_convolutions_equal_laxs(monkeypatch, kernel, channels, stride, padding, precision):
    inputs = normal((3, 9, 8, channels), (*kernel, 4))
    function = partial(convolve, stride=stride, padding=padding, precision=precision)
    fast, reference = fast_and_reference(monkeypatch, function, "conv_general_dilated", *inputs)
    assert_near(fast, reference, 1e-5 if precision == "float32" else 0.01)


@pytest.mark.parametrize("options", [{"padding": 1}, {"ceil": True}])
def test_cpu_max_pooling_equals_laxs(monkeypatch, options):
    function, inputs = partial(max_pool, **options), normal((2, 9, 8, 3))
    assert_near(*fast_and_reference(monkeypatch, function, "reduce_window", *inputs), 1e-6)


def test_the_cpus_features_are_those_that_linux_reports():
    listing = Path("/proc/cpuinfo")
    flags = listing.exists() and re.search(r"^flags\s*:(.*)", listing.read_text(), re.M)
    if not flags or hardware.target().platform != "cpu":
        pytest.skip("needs an x86 CPU under Linux")
    wanted = {"avx2", "avx512_bf16"}
    assert hardware.target().cpu_features & wanted == set(flags[1].split()) & wanted


@pytest.mark.parametrize("train", [False, True])
def test_batch_norm_equals_flaxs(train):
    x, (scale, bias, mean, deviation) = normal((5, 3, 3, 4), (4, 4))
    weights = {
        "params": {"scale": scale, "bias": bias},
        "batch_stats": {"mean": mean, "var": deviation**2},
    }

    def results(layer):
        run = partial(layer.apply, weights, mutable="batch_stats")
        return run(x + 2), with_gradients(lambda x: run(x)[0], x + 2)

    assert_near(
        results(batch_norm(train, "ours")), results(nn.BatchNorm(not train, momentum=0.9)), 1e-5
    )


def test_in_int8_the_detectors_maps_stay_in_floating_point():
    (x,), size = normal((1, 16, 16, 3)), detr.DetrSize(16, 16, 2, 1, 3, 2, (1,))
    weights = jax.eval_shape(detr.Detr(size, "int8").init, jax.random.key(0), x)
    traced = jax.make_jaxpr(detr.Detr(size, "int8").apply)(weights, x)
    barriers = [e for e in traced.eqns if e.primitive.name == "optimization_barrier"]
    assert barriers
    assert all(jnp.issubdtype(e.outvars[0].aval.dtype, jnp.floating) for e in barriers)


@pretend(Hardware("cpu", cpu_features=frozenset({"avx2"})))
def test_int8_is_the_default_only_where_it_was_measured(monkeypatch):
    base, large = (BACKBONES[f"siglip2_{n}"].backbone for n in ("base_224", "large_256"))
    assert base.configured("auto", as_published=True).precision == "int8"
    for other in (
        base.configured("auto"),
        base.configured("auto", 160, as_published=True),
        base.configured("float32", as_published=True),
        large.configured("auto", as_published=True),
    ):
        assert other.precision == "float32"
    second = {"model_type": "siglip", "vision_config": {}, "text_config": {"vocab_size": 256_000}}
    assert Siglip.from_config(second).tolerates_int8(224)
    assert not Siglip.from_config(second | {"text_config": {}}).tolerates_int8(224)


def test_a_model_records_int8_and_float32_is_still_exact(tmp_path, photos):
    changes = QUICK | {"model.backbone": "tiny_vit", "model.precision": "int8"}
    run = carjax.train(small(changes=changes), tmp_path)
    saved = json.loads((tmp_path / "model/model.json").read_text())
    assert saved["backbone"]["precision"] == "int8"
    lossy, exact = (
        carjax.load(run, precision=name).embed(photos[:5], detect=False)
        for name in (None, "float32")
    )
    assert_near(lossy, exact, 0.05)
    assert abs(lossy - exact).max() > 1e-4
    with pytest.raises(carjax.CarjaxError, match="frozen=all"):
        carjax.train(small(changes=changes | {"model.frozen": "block_0"}), tmp_path / "tuned")
