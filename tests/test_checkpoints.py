"""The ways that a checkpoint is named, laid out and refused."""

import json

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoint_files import write_siglip
from safetensors.numpy import load_file, save_file

from carjax import CarjaxError
from carjax.models.families.architecture import Architecture
from carjax.models.families.efficientnet import EfficientNet, MobileNetV3
from carjax.models.families.vit import TimmVit
from carjax.models.pretrained import _describe, load_backbone
from carjax.models.text import TextTower

TIMM = {"input_size": [3, 32, 32], "mean": [0] * 3, "std": [1] * 3, "interpolation": "bicubic"}
COLORS = {"image_mean": [0.4] * 3, "image_std": [0.2] * 3}


@pytest.fixture
def folder(tmp_path):
    return write_siglip(tmp_path / "siglip")


@pytest.fixture
def repositories(monkeypatch):
    """Stands in for the Hub. It maps a repository and a revision to a folder."""
    folders = {}

    class NotFound(Exception):
        response = type("Response", (), {"status_code": 404})

    def download(repository, filename, revision):
        folder = folders.get((repository, revision))
        if folder is None or not (folder / filename).exists():
            raise NotFound
        return folder / filename

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, revision: None)
    monkeypatch.setattr(
        huggingface_hub, "get_hf_file_metadata", lambda _: type("File", (), {"size": 1})
    )
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return folders


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    index = {name: f"model-{n % 3}.safetensors" for n, name in enumerate(tensors)}
    for file in set(index.values()):
        save_file({name: tensors[name] for name in index if index[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def write_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return str(folder)


def test_shards_give_the_same_towers(folder, repositories):
    backbone, whole = load_backbone(str(folder))
    texts = TextTower.of(backbone).embed(["red audi"])
    shard(folder)
    repositories["me/cars", None] = folder
    for name in (str(folder), "me/cars"):
        backbone, weights = load_backbone(name)
        jax.tree.map(np.testing.assert_array_equal, weights, whole)
        np.testing.assert_array_equal(TextTower.of(backbone).embed(["red audi"]), texts)
    (folder / "model-1.safetensors").write_bytes(b"cut")
    with pytest.raises(CarjaxError, match=r"model-1\.safetensors is damaged"):
        load_backbone(str(folder))
    (folder / "model-1.safetensors").unlink()
    with pytest.raises(CarjaxError, match=r"has no model-1\.safetensors"):
        load_backbone(str(folder))


def test_a_pinned_revision_is_loaded_and_stays_in_the_name(folder, tmp_path, repositories):
    newer = write_siglip(tmp_path / "newer")
    tensors = load_file(newer / "model.safetensors")
    save_file({name: 0 * t for name, t in tensors.items()}, newer / "model.safetensors")
    repositories |= {("me/cars", None): newer, ("me/cars", "refs/pr/1"): folder}
    backbone, weights = load_backbone("me/cars@refs/pr/1")
    assert backbone.name == "me/cars@refs/pr/1"
    assert weights["stem"]["params"]["positions"].any()
    assert not load_backbone("me/cars")[1]["stem"]["params"]["positions"].any()
    assert TextTower.of(backbone).logit_scale == pytest.approx(np.exp(4))


def test_weights_saved_in_bfloat16_load(folder):
    backbone, exact = load_backbone(str(folder))
    texts = TextTower.of(backbone).embed(["red audi"])
    tensors = load_file(file := folder / "model.safetensors")
    save_file({name: t.astype(jnp.bfloat16) for name, t in tensors.items()}, file)
    rounded = load_backbone(str(folder))[1]
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=2**-8), rounded, exact)
    np.testing.assert_allclose(TextTower.of(backbone).embed(["red audi"]), texts, atol=0.02)


@pytest.mark.parametrize(
    ("files", "size", "mean", "interpolation"),
    [
        ({"preprocessor_config": {"size": 48, **COLORS}}, 48, 0.4, "bilinear"),
        (
            {"preprocessor_config": {"size": 64, "crop_size": 48, "resample": 3, **COLORS}},
            48,
            0.4,
            "bicubic",
        ),
        (
            {
                "preprocessor_config": {
                    "size": {"shortest_edge": 48},
                    "crop_size": 40,
                    "do_center_crop": False,
                    "do_normalize": False,
                }
            },
            48,
            0,
            "bilinear",
        ),
        ({"processor_config": {"image_processor": {"size": 48, **COLORS}}}, 48, 0.4, "bilinear"),
        ({"processor_config": {"processor_class": "SiglipProcessor"}}, 32, 0.5, "bilinear"),
    ],
)
def test_preprocessing_is_read_as_transformers_reads_it(folder, files, size, mean, interpolation):
    backbone = _describe(write_json(folder, **files))
    assert (backbone.image_size, backbone.mean[0], backbone.interpolation) == (
        size,
        mean,
        interpolation,
    )


@pytest.mark.parametrize(
    ("file", "message"),
    [("preprocessor_config.json", "image processor"), ("model.safetensors", "Only safetensors")],
)
def test_a_missing_file_is_named_with_the_fix(folder, file, message):
    (folder / file).unlink()
    with pytest.raises(CarjaxError, match=f"{file}.*{message}"):
        load_backbone(str(folder))


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("deit_small_patch16_224", TimmVit(384, 1536, 12, 6)),
        ("vit_large_patch32_384", TimmVit(1024, 4096, 24, 16, 384, 32)),
        ("tf_efficientnet_b7", EfficientNet(2.0, 3.1, tensorflow=True)),
        ("mobilenetv3_large_075", MobileNetV3(large=True, width=0.75)),
    ],
)
def test_timm_names_are_recognized(tmp_path, name, architecture):
    arguments = {"drop_path_rate": 0.1, "global_pool": "token" if "patch" in name else "avg"}
    config = {"architecture": name, "pretrained_cfg": TIMM, "model_args": arguments}
    assert _describe(write_json(tmp_path, config=config)).architecture == architecture


def test_a_timm_vit_tuned_at_another_size_has_that_many_positions(tmp_path):
    config = {"architecture": "vit_tiny_patch16_224", "model_args": {"img_size": [32, 32]}}
    backbone = _describe(write_json(tmp_path, config=config | {"pretrained_cfg": TIMM}))
    assert backbone.architecture.image_size == backbone.image_size == 32


def test_a_family_of_the_users_says_how_it_is_recognized(folder, monkeypatch):
    monkeypatch.setattr(Architecture, "families", dict(Architecture.families))

    class Mine(Architecture):
        @classmethod
        def from_config(cls, config):
            return cls() if config.get("model_type") == "mine" else None

        def stages(self, precision):
            return {}

    assert isinstance(
        _describe(write_json(folder, config={"model_type": "mine"})).architecture, Mine
    )


@pytest.mark.parametrize(
    ("config", "suggestion"),
    [
        ({"architecture": "efficientnetv2_rw_s"}, "efficientnet_b"),
        ({"architecture": "vit_base_patch16_clip_224"}, "vit_base_patch16_224"),
        ({"architecture": "mobilenetv2_050"}, r"mobilenetv\w+_100"),
        ({"architecture": "resnet50", "model_args": {"act_layer": "silu"}}, "resnet50"),
        ({"architecture": "resnet18", "model_args": {"global_pool": "max"}}, "resnet18"),
        ({"model_type": "resnet", "downsample_in_bottleneck": True}, "resnet"),
        ({"model_type": "convnext"}, "convnext_"),
        ({"model_type": "swin"}, "siglip2_base_224"),
    ],
)
def test_an_unknown_network_is_refused_with_the_nearest_that_loads(tmp_path, config, suggestion):
    with pytest.raises(CarjaxError, match=f"nearest that it can is {suggestion}"):
        load_backbone(write_json(tmp_path, config=config))


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("resnet_50", "resnet50"),
        ("ResNet18@weights.safetensors", "resnet18"),
        ("google/vit-base-patch16-244", "google/vit-base-patch16-224"),
        ("clip", "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"),
        ("someone/clip-vit-base-patch32", None),
        ("facebook/dinov2-small@no-such-tag", None),
    ],
)
def test_a_misspelt_name_is_refused_with_the_one_meant(repositories, name, meant):
    with pytest.raises(CarjaxError) as refusal:
        load_backbone(name)
    assert str(refusal.value).partition("Did you mean ")[2] == (f"{meant}?" if meant else "")
