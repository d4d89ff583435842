"""Every network at full size against its PyTorch original, in float32.

`pytest -m slow -n 0 -s tests/test_parity.py` also prints each relative error.
"""

import json

import jax
import numpy as np
import pytest
from parity import seeded
from PIL import Image

from carjax.models.detector import Detector
from carjax.models.pretrained import load_backbone
from carjax.models.text import TextTower

pytestmark = pytest.mark.slow
SIGLIP = "google/siglip2-base-patch16-224"


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch


def assert_close(ours, theirs):
    theirs = np.asarray(theirs)
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    print(f" {error:.0e}", end="")
    assert error < 1e-3


def assert_same_features(torch, photos, name, peer, sizes):
    backbone, weights = load_backbone(name)
    for size in sizes:
        pixels = np.stack([Image.open(photo).resize((size, size)) for photo in photos[:400:399]])
        inputs = (
            torch.tensor((pixels / 255 - backbone.mean) / backbone.std).float().permute(0, 3, 1, 2)
        )
        ours, theirs = jax.jit(backbone.apply)(weights, pixels), peer(inputs)
        assert_close(ours, theirs)
        # Random weights can drown the input, and then any network would pass.
        assert np.linalg.norm(theirs[0] - theirs[1]) > 0.02 * np.linalg.norm(theirs[0])


def fit_batch_statistics(torch, photos, peer, mean=0.5, std=0.25):
    for layer in peer.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    seen = np.stack([Image.open(photo).resize((128, 128)) for photo in photos])
    peer.train()(torch.tensor((seen / 255 - mean) / std).float().permute(0, 3, 1, 2))
    peer.eval()


@pytest.mark.parametrize(("name", "odd"), [(SIGLIP, 161), ("facebook/dinov2-small", 239)])
def test_published_transformers(torch, photos, name, odd):
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name).eval()
    tower, options = (
        (model.vision_model, {"interpolate_pos_encoding": True}) if name == SIGLIP else (model, {})
    )
    assert_same_features(
        torch, photos, name, lambda x: tower(pixel_values=x, **options).pooler_output, (224, odd)
    )


@pytest.mark.parametrize(
    "name",
    [
        *(
            "resnet18.a1_in1k",
            "resnet50.a1_in1k",
            "densenet121.ra_in1k",
            "convnext_tiny.fb_in22k_ft_in1k",
        ),
        *("efficientnet_b0.ra_in1k", "tf_efficientnet_b0.ns_jft_in1k"),
        *("mobilenetv3_large_100.ra_in1k", "mobilenetv3_small_100.lamb_in1k"),
        *("vgg16.tv_in1k", "inception_v4.tf_in1k", "inception_resnet_v2.tf_in1k"),
    ],
)
def test_published_timm_networks(torch, photos, name):
    import timm

    peer = timm.create_model(name, pretrained=True, num_classes=0).eval()
    assert_same_features(torch, photos, f"timm/{name}", peer, (160, 263))


@pytest.mark.parametrize(
    "name",
    [
        "alexnet",
        "googlenet",
        "resnet152",
        "densenet161",
        *(f"mobilenetv1_{n:03}" for n in (25, 50, 75, 100)),
    ],
)
def test_random_weights_with_real_batch_statistics(torch, photos, tmp_path, name):
    import timm
    import torchvision
    from safetensors.torch import save_file

    if name.startswith("mobilenet"):
        width = int(name[-3:]) / 100
        peer = timm.models.efficientnet._gen_mobilenet_v1("mobilenetv1_100", width, num_classes=0)
    else:
        peer = torchvision.models.get_model(
            name, **({"init_weights": False} if name == "googlenet" else {})
        )
    for layer in peer.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.uniform_(0.2, 0.6), layer.bias.normal_(0.1, 0.1)
        elif isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            torch.nn.init.kaiming_normal_(layer.weight)
    fit_batch_statistics(torch, photos[::190], peer)
    save_file(peer.state_dict(), tmp_path / "weights.safetensors")
    if name == "alexnet":
        peer.classifier[6] = torch.nn.Identity()
    elif not name.startswith("mobilenet"):
        peer.fc = peer.classifier = torch.nn.Identity()
    assert_same_features(torch, photos, f"{name}@{tmp_path}/weights.safetensors", peer, (128, 191))


@pytest.mark.parametrize("family", ["siglip", "dinov2"])
def test_other_sizes_of_transformer_from_a_folder(torch, photos, tmp_path, family):
    import transformers

    shape = {
        "hidden_size": 96,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "image_size": 384,
        "patch_size": 14,
    }
    if family == "siglip":
        text = {"hidden_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
        model = transformers.SiglipModel(
            transformers.SiglipConfig(
                text_config=text, vision_config=shape | {"intermediate_size": 200}
            )
        )
    else:
        model = transformers.Dinov2Model(transformers.Dinov2Config(**shape, initializer_range=0.1))
    model.eval().save_pretrained(tmp_path)
    processor = {
        "size": {"height": 384},
        "resample": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    tower = getattr(model, "vision_model", model)
    assert_same_features(
        torch, photos, str(tmp_path), lambda x: tower(pixel_values=x).pooler_output, (384, 383)
    )


def test_the_published_vit_of_transformers(torch, photos):
    from transformers import AutoModel

    name = "google/vit-base-patch16-224"
    model = AutoModel.from_pretrained(name).eval()

    def class_token(x):
        return model(x, interpolate_pos_encoding=True).last_hidden_state[:, 0]

    assert_same_features(torch, photos, name, class_token, (224, 161))


def test_the_published_vit_of_timm(torch, photos):
    import timm

    name = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"
    peer = timm.create_model(f"hf-hub:{name}", True, num_classes=0, dynamic_img_size=True).eval()
    assert_same_features(torch, photos, name, peer, (224, 160, 288))


def test_the_published_resnet_of_transformers_at_a_pinned_revision(torch, photos):
    from transformers import AutoModel

    name, revision = "microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19"
    model = AutoModel.from_pretrained(name, revision=revision).eval()
    assert_same_features(
        torch, photos, f"{name}@{revision}", lambda x: model(x).pooler_output.flatten(1), (224, 161)
    )


@pytest.mark.parametrize(
    "name",
    [
        *(f"tf_efficientnet_b{n}" for n in range(9)),
        *("mobilenetv3_large_075", "mobilenetv3_small_075", "tf_mobilenetv3_large_100"),
    ],
)
def test_other_sizes_from_timm_on_seeded_weights(torch, photos, tmp_path, name):
    import timm
    from timm.models._hub import save_for_hf

    peer = timm.create_model(name, num_classes=0)
    for key, tensor in peer.state_dict().items():
        tensor.copy_(torch.tensor(seeded.tensor(key, tensor.shape, 1)))
    # These include the photos compared. On others, the deepest blow up, even in PyTorch.
    settings = peer.pretrained_cfg
    fit_batch_statistics(torch, photos[:400:133], peer, settings["mean"], settings["std"])
    save_for_hf(peer, tmp_path, safe_serialization=True)
    assert_same_features(torch, photos, str(tmp_path), peer, (128,))


def test_clip_at_full_size_from_shards(torch, photos, tmp_path):
    """Its weights are random, and its tokenizer is CLIP's own, with a token for each byte."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    letters = sorted(ByteLevel.alphabet())
    words = [*letters, *(f"{c}</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(vocab={w: n for n, w in enumerate(words)}, merges=[])
    text = {"vocab_size": len(words), "bos_token_id": 512, "eos_token_id": 513}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text)).eval()
    model.save_pretrained(tmp_path, max_shard_size="200MB")
    processor = transformers.CLIPProcessor(transformers.CLIPImageProcessor(), tokenizer)
    processor.save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1

    def image_features(x):
        return model.get_image_features(x, interpolate_pos_encoding=True).pooler_output

    assert_same_features(torch, photos, str(tmp_path), image_features, (224, 161))
    texts = ["a photo of a Citroën 2CV 1970.", "red", "too long " * 20]
    tokens = tokenizer(texts, padding=True, truncation=True, max_length=77, return_tensors="pt")
    theirs = torch.nn.functional.normalize(model.get_text_features(**tokens).pooler_output)
    assert_close(TextTower.of(load_backbone(str(tmp_path))[0]).embed(texts), theirs)


def test_the_text_tower(torch):
    from transformers import AutoModel, AutoTokenizer

    texts = ["a photo of a citroën 2cv 1970.", "red"]
    tokens = AutoTokenizer.from_pretrained(SIGLIP)(
        texts, padding="max_length", max_length=64, return_tensors="pt"
    )
    theirs = AutoModel.from_pretrained(SIGLIP).text_model(tokens["input_ids"]).pooler_output
    assert_close(
        TextTower.of(load_backbone(SIGLIP)[0]).embed(texts), torch.nn.functional.normalize(theirs)
    )


def test_the_detector(torch):
    from transformers import DetrForObjectDetection

    detector = Detector("facebook/detr-resnet-50", "float32")
    pixels = torch.randn(1, 3, 224, 301)
    theirs = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()(pixels)
    logits, boxes = jax.jit(detector.network.apply)(
        detector.weights, pixels.permute(0, 2, 3, 1).numpy()
    )
    assert_close(logits, theirs.logits)
    assert_close(boxes, theirs.pred_boxes)
