"""The translation to ONNX: each rule against JAX, and each network against PyTorch's outputs."""

from collections import Counter

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from parity import seeded
from test_stored_parity import FOLDERS, STATE_DICTS, assert_matches, error, stored  # noqa: F401

from carjax import CarjaxError
from carjax.models import cpu_kernels, detr
from carjax.models.backbone import Backbone
from carjax.models.convolution import max_pool
from carjax.models.families.branches import avg_pool_3x3
from carjax.models.families.siglip import Siglip
from carjax.models.layers import adaptive_mean_pool
from carjax.models.pretrained import load_backbone
from carjax.models.registry import BACKBONES, CENTERED, IMAGENET, register_backbone
from carjax.models.torch_weights import read_torch_weights
from carjax.onnx import int8
from carjax.onnx.convert import backbone_to_onnx, to_onnx
from carjax.onnx.runtime import Session

SEGMENTS = np.array([2, 0, -1, 2, 1, 2])  # JAX drops the -1.
WEIGHTS = seeded.noise("weights", (6, 4, 3))
# These take most of the time, and have no layer that is not tested elsewhere in this file.
LARGE = ("alexnet", "overfeat", "vgg16", "inception_resnet_v2", "inception_v4", "googlenet")


def rows_of(x):
    return jnp.arange(len(x))[:, None]


def best_tokens(x):
    return jax.lax.top_k(x.sum(-1), 3)[1]


def almost_gelu(x):
    return x * (0.5 * (1 + jnp.tanh(0.8 * (x + 0.044715 * x**3))))


# Functions of [batch, 6, 4].
FUNCTIONS = {
    "pruned": lambda x: jnp.take_along_axis(x, best_tokens(x)[..., None], 1),
    "pruned_by_rows": lambda x: x[rows_of(x), best_tokens(x)],
    "pruned_by_vmap": lambda x: jax.vmap(lambda row, kept: row[kept])(x, best_tokens(x)),
    "merged": lambda x: jax.vmap(lambda row: jax.ops.segment_sum(row, row.argmax(-1), 3))(x),
    "segment_sum": lambda x: jax.ops.segment_sum(x[..., 0].T, SEGMENTS, 3).T,
    "segment_max": lambda x: jax.ops.segment_max(x[..., 0].T, SEGMENTS, 3).T,
    "set": lambda x: x.at[:, 0].set(x[:, 3]).at[:, 1, 2].multiply(3),
    "columns": lambda x: x[:, SEGMENTS],
    "grid": lambda x: jnp.stack(divmod(x.sum(-1).argmax(-1) - 2, 4), 1),
    "lookup": lambda x: jnp.asarray(SEGMENTS)[x.argmin(1)],
    "filled": lambda x: jnp.take(x, x[:, 0].argmax(-1)[0] * 0 + np.array([1, 9]), 1, fill_value=7),
    "sorted": lambda x: jnp.sort(x, 1),
    "ties": lambda x: jnp.argsort(x.round(), 1, descending=True),
    "median": lambda x: (nn.softmax(x, 1).cumsum(1) >= 0.5).argmax(1),
    "slices": lambda x: jnp.stack([x[:, ::2], x[:, :2:-1], *jnp.split(x, 2, 1)], 2),
    "padded": lambda x: jnp.tile(
        jnp.pad(x, [(0, 0), (1, 2), (0, 1)], constant_values=3), (1, 2, 1)
    ),
    "einsum": lambda x: jnp.einsum("ntc,tco->no", x, WEIGHTS),
    "weights_first": lambda x: jnp.einsum("tco,ntc->ton", WEIGHTS, x),
    "gram": lambda x: jnp.einsum("nqc,nkc->nqk", x, x),
    "logs": lambda x: nn.log_softmax(x) + nn.logsumexp(x, 1, keepdims=True) + nn.softplus(x),
    "logic": lambda x: jnp.where(
        (x > 0).any(-1) & ~(x != x.max()).all(-1), 1, x[..., 0].clip(0, 1)
    ),
    "one_hot": lambda x: nn.one_hot(x.argmax(-1), 4),
    "activations": lambda x: (
        nn.gelu(x, False) + nn.hard_swish(3 * x) + nn.relu6(5 * x) + nn.silu(x)
    ),
    "almost_gelu": almost_gelu,
    "mean_pool": lambda x: avg_pool_3x3(x[..., None]),
    "max_pool": lambda x: max_pool(x[..., None], ceil=True),
    "adaptive_pool": lambda x: adaptive_mean_pool(x[..., None], 4, 5),
    "norms": lambda x: nn.LayerNorm(0.5, use_bias=False).apply(
        {"params": {"scale": WEIGHTS[0, :, 0]}}, x
    ),
}


def operators(model):
    return Counter(node.op_type for node in model.graph.node)


def test_primitives_equal_jaxs_at_any_batch_size():
    def everything(x):
        return {name: function(x) for name, function in FUNCTIONS.items()}

    x = seeded.noise("x", (5, 6, 4)) + seeded.noise("ties", (5, 6, 4)) / 300
    model = to_onnx(everything, x=x)
    onnx.checker.check_model(model, full_check=True)
    session = Session(model)
    for batch in (x, x[:1]):
        ours = session(x=batch)
        for name, expected in jax.jit(everything)(batch).items():
            np.testing.assert_allclose(ours[name], expected, atol=1e-5, err_msg=name, strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jax.named_scope("stage")(jnp.arctan)(x), "JAX's `atan`, which stage uses"),
        (lambda x: x[..., None].repeat(3, -1)[:, SEGMENTS, 1:], "`gather` of partial slices"),
        (lambda x: jax.lax.map(jnp.exp, x), "`scan`"),
        (lambda x: x + np.arange(len(x))[:, None], "a row for each photo"),
    ],
)
def test_what_has_no_rule_is_named(function, message):
    with pytest.raises(CarjaxError, match=message):
        to_onnx(lambda x: {"y": function(x)}, x=np.zeros((1, 2), np.float32))
    assert cpu_kernels.enabled()


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[pytest.mark.slow] * (case in LARGE))
        for case in STATE_DICTS | FOLDERS
    ],
)
def test_every_family_equals_pytorch(case, stored, tmp_path, monkeypatch):  # noqa: F811
    size, outputs = stored
    name = str(tmp_path)
    if case in STATE_DICTS:
        monkeypatch.setitem(BACKBONES, "case", None)
        register_backbone("case", STATE_DICTS[case])
        name = f"case@{tmp_path / 'model.safetensors'}"
    backbone, weights = load_backbone(name)
    model = backbone_to_onnx(backbone.configured("bfloat16", size), weights)
    assert_matches(Session(model)(pixels=seeded.pixels(size))["features"], outputs["features"])


@pytest.mark.parametrize("case", ["detr"])
def test_the_detector_equals_pytorch(stored, tmp_path):  # noqa: F811
    size, outputs = stored
    network = detr.Detr(detr.DetrSize(16, 24, 2, 2, 3, 4, (1, 1, 1, 1)), "float32")
    x = np.float32((seeded.pixels(size)[:, :64] / 255 - IMAGENET[0]) / IMAGENET[1])
    shapes = jax.eval_shape(network.init, jax.random.key(0), x)
    weights = read_torch_weights(tmp_path / "model.safetensors", shapes, detr.CHECKPOINT_NAMES, "")
    model = to_onnx(
        lambda x: dict(zip(("logits", "boxes"), network.apply(weights, x), strict=True)), x=x
    )
    for name, ours in Session(model)(x=x).items():
        assert_matches(ours, outputs[name])


@pytest.fixture(scope="module")
def transformer():
    backbone = Backbone("wide", Siglip(192, 384, 2, 3, 32, 8), 32, *CENTERED, "bilinear")

    def seed(path, array):
        values = seeded.tensor(jax.tree_util.keystr(path), array.shape[::-1], 1).T
        return values + (path[-1].key == "scale")

    return backbone, jax.tree.map_with_path(seed, backbone.weight_shapes())


def test_a_transformer_is_made_of_the_operators_that_engines_fuse(transformer):
    counts = operators(backbone_to_onnx(*transformer))
    assert [counts[name] for name in ("LayerNormalization", "Softmax", "Gelu")] == [6, 3, 3]
    assert counts["Reshape"] <= 10  # Four in each block's attention, and none around a dense layer.
    assert not counts.keys() & {"Exp", "Tanh", "ReduceSum", "Shape", "Expand"}


def test_int8_is_small_close_and_the_same_in_any_batch(transformer):
    exact, small = (backbone_to_onnx(*transformer, precision) for precision in ("float32", "int8"))
    assert small.ByteSize() < 0.35 * exact.ByteSize()
    pixels, session = seeded.pixels(32), Session(small)
    features = session(pixels=pixels)["features"]
    assert 1e-4 < error(features, Session(exact)(pixels=pixels)["features"]) < 0.04
    assert error(session(pixels=pixels[1:])["features"], features[1:]) < 1e-5


def test_int8_sums_do_not_saturate():
    """Without VNNI, a processor adds two products in 16 bits. Here every one is the largest."""
    x = np.zeros((1, 256), np.float32)
    x[:, :: int8.ROTATED_CHANNELS] = 1  # The rotation makes these rows constant.
    kernel = x.T * np.tile(np.float32([1, -1]), 128)
    product = jax.named_scope(int8.SCOPE)(lambda x: {"y": x @ kernel})
    model = to_onnx(product, x=x)
    assert operators(model)["QuantizeLinear"] == 1
    np.testing.assert_allclose(Session(model)(x=x)["y"], x @ kernel, rtol=1e-4)
