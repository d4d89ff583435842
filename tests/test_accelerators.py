"""What carjax would run on a GPU, checked by lowering for CUDA on any machine."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fake_hardware import H100, V100, lower_for_cuda, pretend, tf32_products

from carjax.models import hardware
from carjax.models.backbone import Backbone
from carjax.models.families.dinov2 import Dinov2
from carjax.models.families.transformer import attend
from carjax.models.precision import has_fused_attention, resolve_precision
from carjax.models.registry import CENTERED


def lower_gradient(architecture, size, precision):
    backbone = Backbone("test", architecture, size, *CENTERED, "bilinear").configured(precision)

    def loss(weights, pixels):
        return backbone.apply(weights, pixels).sum()

    shapes = backbone.weight_shapes(), backbone.pixels(2)
    return lower_for_cuda(jax.value_and_grad(loss), *shapes)


@pytest.mark.parametrize(
    ("platform", "capability", "precision", "cudnn"),
    [
        ("gpu", "9.0", "bfloat16", True),
        ("gpu", "12.0", "bfloat16", True),
        ("gpu", "7.5", "float32", False),
        ("gpu", "gfx942", "float32", False),
        ("tpu", None, "bfloat16", False),
    ],
)
def test_each_accelerators_defaults(monkeypatch, platform, capability, precision, cudnn):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    with pretend(hardware.target.__wrapped__()):
        assert resolve_precision("auto", gains_on_cpu=False) == precision
        assert has_fused_attention("bfloat16", 64) == cudnn


@pytest.mark.parametrize(("queries", "keys"), [(196, 196), (257, 257), (100, 729), (5, 8)])
def test_any_token_count_lowers_to_cudnn(queries, keys):
    query, key = (jax.ShapeDtypeStruct((2, n, 384), jnp.float32) for n in (queries, keys))
    gradient = jax.grad(lambda query, key: attend(query, key, key, 6, "bfloat16").sum(), (0, 1))
    with pretend(H100):
        assert "__cudnn$fmhaSoftmaxBackward" in lower_for_cuda(gradient, query, key)


@pytest.mark.parametrize(("target", "cudnn"), [(H100, True), (V100, False)])
def test_a_transformer_with_a_class_token_can_be_tuned(target, cudnn):
    with pretend(target):
        assert ("__cudnn$fmha" in lower_gradient(Dinov2(16, 1, 1, 2, 28), 28, "auto")) == cudnn


@pytest.mark.parametrize(
    ("queries", "keys", "causal"), [(5, 7, False), (4, 3, False), (5, 5, True)]
)
def test_padding_for_cudnn_changes_no_result(monkeypatch, queries, keys, causal):
    """Running cuDNN takes a GPU, so XLA's kernel stands in for it, with the same arguments."""
    rng, attention = np.random.default_rng(0), jax.nn.dot_product_attention
    inputs = [rng.normal(size=(2, n, 32)).astype(np.float32) for n in (queries, keys, keys)]

    def stand_in(*arrays, implementation, **options):
        assert all(array.shape[1] % 2 == 0 for array in arrays)
        return attention(*arrays, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    with pretend(H100):
        fused, exact = (
            jax.jit(partial(attend, heads=4, precision=name, causal=causal))(*inputs)
            for name in ("bfloat16", "float32")
        )
    assert 0 < np.linalg.norm(fused - exact) < 0.02 * np.linalg.norm(exact)


def test_a_default_product_counts_as_tf32():
    assert len(tf32_products(lower_for_cuda(jnp.dot, *[np.eye(2, dtype=np.float32)] * 2))) == 1
