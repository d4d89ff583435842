"""Every network against its PyTorch original, in float32."""

import json

import jax
import numpy as np
import pytest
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
    assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)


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
            layer.momentum = 1
        elif isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            torch.nn.init.kaiming_normal_(layer.weight)
    seen = np.stack([Image.open(photo).resize((128, 128)) for photo in photos[::190]]) / 64 - 2
    peer.train()(torch.tensor(seen).float().permute(0, 3, 1, 2))
    save_file(peer.eval().state_dict(), tmp_path / "weights.safetensors")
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
