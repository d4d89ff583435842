import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from checkpoint_files import write_siglip
from safetensors.numpy import load_file, save_file

from carjax import CarjaxError
from carjax.models import hub
from carjax.models.backbone import Backbone
from carjax.models.pretrained import load_backbone
from carjax.models.registry import BACKBONES
from carjax.models.sizes import size_of
from carjax.models.text import TextTower


def test_overfeat_has_its_papers_layers():
    backbone = BACKBONES["overfeat"].backbone
    weights, x, shapes = backbone.weight_shapes(), backbone.pixels(1), []
    for name in backbone.stages:
        shapes.append((x := jax.eval_shape(backbone.apply, {name: weights[name]}, x)).shape[1:])
    assert shapes == [
        (28, 28, 96),
        (12, 12, 256),
        (12, 12, 512),
        (12, 12, 1024),
        (6, 6, 1024),
        (4096,),
    ]
    assert weights["dense"]["params"]["fc1"]["kernel"].shape == (6 * 6 * 1024, 3072)
    # The paper's 145 million include a classifier over ImageNet's 1,000 classes.
    assert (size_of(backbone).parameters + 4097 * 1000) // 10**6 == 145


def test_sizes_equal_the_published_ones():
    resnet, mobilenet = (
        size_of(BACKBONES[name].backbone) for name in ("resnet18", "mobilenetv1_100")
    )
    assert (resnet.parameters, mobilenet.parameters) == (11_176_512, 3_206_976)
    assert resnet.operations / 2 == pytest.approx(1.81e9, rel=0.08)


@pytest.mark.parametrize("name", BACKBONES)
def test_every_backbone_is_rebuilt_from_its_json(name):
    backbone = BACKBONES[name].backbone
    rebuilt = Backbone.from_json(json.loads(json.dumps(backbone.to_json())))
    assert list(rebuilt.stages) == list(backbone.stages)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("vision_model.head.probe"), "1 missing"),
        (lambda tensors: tensors.update(extra=np.zeros(1)), "1 unexpected"),
        (lambda tensors: tensors.update({"vision_model.head.probe": np.zeros(3)}), "another shape"),
    ],
)
def test_weights_load_strictly(tmp_path, change, message):
    file = write_siglip(tmp_path / "siglip") / "model.safetensors"
    assert load_backbone(f"tiny_vit@{file}")[1].keys() == load_backbone(str(file.parent))[1].keys()
    change(tensors := load_file(file))
    save_file(tensors, file)
    with pytest.raises(CarjaxError, match=message):
        load_backbone(str(file.parent))


@pytest.mark.parametrize("folder", ["me@work", "tiny_vit@2", r"models\siglip"])
def test_a_folder_of_any_name_keeps_its_text_tower(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    write_siglip(Path(folder))
    backbone, _ = load_backbone(folder)
    assert TextTower.of(backbone) is not None
    # As on Windows, where a path has no slash.
    assert TextTower.of(replace(backbone, name=folder)) is not None


def test_a_text_tower_that_cannot_be_used_is_reported(tmp_path, caplog):
    folder = write_siglip(tmp_path / "siglip")
    assert TextTower.of(load_backbone(f"tiny_vit@{folder}/model.safetensors")[0]) is None
    (folder / "tokenizer.json").unlink()
    assert TextTower.of(load_backbone(str(folder))[0]) is None
    assert caplog.text.count("tokenizer.json") == 2


def test_the_size_is_said_before_a_download_and_a_failure_names_the_ways_out(
    cli, monkeypatch, tmp_path
):
    def unreachable(*_, revision):
        raise ConnectionError

    monkeypatch.setattr(
        hub.hub, "get_hf_file_metadata", lambda url: type("Found", (), {"size": 88e6})
    )
    monkeypatch.setattr(hub.hub, "hf_hub_download", unreachable)
    status, _, errors = cli(
        "train", "--config", "compcars:backbone=nobody/nothing", "--workdir", tmp_path
    )
    assert status == 1
    assert errors.index("88 MB") < errors.index("backbone=DIR") < errors.index("backbone=tiny")


def test_the_listing_has_sizes_and_licenses(cli, monkeypatch):
    for name in set(BACKBONES) - {"resnet18", "tiny"}:
        monkeypatch.delitem(BACKBONES, name)
    (line,) = (line for line in cli("backbones")[1].splitlines() if "resnet18" in line)
    assert {"11.18", "timm/resnet18.a1_in1k", "Apache-2.0"} <= set(line.split())


def test_weights_rounded_beforehand_give_the_same_features():
    backbone, weights = load_backbone("tiny_vit")
    backbone = backbone.configured("bfloat16")
    pixels = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    rounded = backbone.for_inference(weights)
    assert rounded["block_0"]["params"]["query"]["kernel"].dtype == "bfloat16"
    np.testing.assert_array_equal(
        backbone.jitted(rounded, pixels), backbone.jitted(weights, pixels)
    )


@pytest.mark.parametrize(("name", "size"), [("alexnet", 32), ("overfeat", 64)])
def test_a_size_too_small_for_the_network_is_refused(name, size):
    backbone = BACKBONES[name].backbone
    with pytest.raises(CarjaxError, match="larger model"):
        backbone.configured("float32", size).feature_count(backbone.weight_shapes())


@pytest.mark.parametrize(
    ("name", "mean"),
    [
        ("siglip2_base_224", 0.5),
        ("inception_v4", 0.5),
        ("inception_resnet_v2", 0.5),
        ("mobilenetv1_100", 0.5),
        ("dinov2_small", 0.485),
        ("resnet50", 0.485),
    ],
)
def test_a_bare_file_of_weights_gets_its_familys_normalization(name, mean):
    assert BACKBONES[name].backbone.mean[0] == mean
