"""A model that is loaded on other hardware than it was trained on."""

from dataclasses import replace

import pytest
from fake_hardware import H100, V100, pretend

from carjax.models.hardware import Hardware
from carjax.models.network import Network, Variables
from carjax.models.pretrained import load_backbone
from carjax.models.saved import SavedModel

OLD_CPU = Hardware("cpu", cpu_features=frozenset({"avx"}))
NEW_CPU = Hardware("cpu", cpu_features=frozenset({"avx2", "avx512_bf16"}))


@pytest.fixture(scope="module")
def backbone():
    return load_backbone("tiny_vit")[0]


@pytest.mark.parametrize(
    ("trained", "auto", "hardware", "expected"),
    [
        ("int8", "int8", H100, "bfloat16"),
        ("int8", "int8", OLD_CPU, "float32"),
        ("int8", "int8", NEW_CPU, "int8"),
        ("bfloat16", "bfloat16", V100, "float32"),
        ("bfloat16", "bfloat16", NEW_CPU, "int8"),
        ("float32", "float32", H100, "bfloat16"),
        ("int8", "float32", OLD_CPU, "int8"),  # Chosen by name, on this same hardware.
        ("float32", "bfloat16", NEW_CPU, "float32"),
        ("int8", None, H100, "bfloat16"),  # Format 1 did not record what `auto` meant.
        ("float32", None, H100, "float32"),
    ],
)
def test_a_model_takes_the_precision_that_suits_the_hardware(
    backbone, trained, auto, hardware, expected, monkeypatch
):
    monkeypatch.setattr(type(backbone.architecture), "tolerates_int8", lambda *_: True)
    network = Network(replace(backbone, precision=trained), {})
    trained_on = {"auto_precision": auto, "published": True} if auto else {}
    model = SavedModel(network, Variables({}, {}, {}), 0.1, trained_on=trained_on)
    with pretend(hardware):
        assert model.with_precision(None).network.backbone.precision == expected
        assert model.with_precision("float32").network.backbone.precision == "float32"
