"""Stores what each PyTorch original computes on seeded weights, for test_stored_parity.py.

    python tests/parity/store_outputs.py [CASE...]

It needs the peers extra. A case's file holds the outputs, the names and shapes of the tensors,
and the JSON files that the original's library saves beside its weights.
"""

import json
import sys
import tempfile
from collections import OrderedDict
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import seeded
import timm
import torch
import torchvision
import transformers
from safetensors.numpy import load_file, save_file
from torch import nn

HE = 2**0.5  # The gain that keeps the variance through a ReLU.
IMAGENET = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
TOWER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
MLP = {"intermediate_size": 24}
PATCHES = {"image_size": 24, "patch_size": 8}
SQUARE = {"height": 24, "width": 24}
TEXT = {"vocab_size": len(seeded.WORDS), "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 1}


def normalized(size):
    pixels = (seeded.pixels(size) / 255 - IMAGENET[0]) / IMAGENET[1]
    return torch.tensor(pixels).float().permute(0, 3, 1, 2)


def state_dict_case(make, size, gain=HE, classifier=None):
    """A network of timm or torchvision, whose features are the input of its classifier."""
    model = make().eval()
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    model.load_state_dict({n: torch.tensor(t) for n, t in seeded.tensors(shapes, gain).items()})
    if classifier:
        model.set_submodule(classifier, nn.Identity())
    elif hasattr(model, "reset_classifier"):
        model.reset_classifier(0)
    return {"shapes": shapes, "gain": gain, "size": size}, {"features": model(normalized(size))}


def folder_case(model, processor, outputs, size, gain=1):
    """A model of transformers, which is saved, given seeded weights, and loaded again."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model.save_pretrained(folder)
        if processor:
            processor.save_pretrained(folder)
        saved = [*folder.glob("config.json"), *folder.glob("*processor_config.json")]
        files = {file.name: json.loads(file.read_text()) for file in saved}
        weights = folder / "model.safetensors"
        shapes = {name: list(tensor.shape) for name, tensor in load_file(weights).items()}
        save_file(seeded.tensors(shapes, gain), weights, {"format": "pt"})
        model = type(model).from_pretrained(folder).eval()
        inputs = normalized(size)
        if processor:
            processor = getattr(processor, "image_processor", processor)
            options = {"do_resize": False, "do_center_crop": False, "return_tensors": "pt"}
            inputs = processor(images=list(seeded.pixels(size)), **options)["pixel_values"]
        checkpoint = {"shapes": shapes, "gain": gain, "size": size, "files": files}
        return checkpoint, outputs(model, inputs)


def tokenizer():
    with tempfile.TemporaryDirectory() as folder:
        seeded.write_tokenizer(Path(folder))
        file = f"{folder}/tokenizer.json"
        return transformers.PreTrainedTokenizerFast(tokenizer_file=file, pad_token="<pad>")


def pooled(model, inputs):
    return {"features": model(inputs, interpolate_pos_encoding=True).pooler_output}


def both_towers(model, inputs):
    length = model.config.text_config.max_position_embeddings
    tokens = tokenizer()(seeded.TEXTS, padding="max_length", max_length=length, return_tensors="pt")
    image = model.get_image_features(inputs, interpolate_pos_encoding=True).pooler_output
    text = model.get_text_features(tokens["input_ids"]).pooler_output
    scale = model.logit_scale.exp()
    return {"features": image, "texts": nn.functional.normalize(text), "logit_scale": scale}


def siglip():
    config = transformers.SiglipConfig(
        vision_config=TOWER | MLP | PATCHES, text_config=TOWER | MLP | TEXT
    )
    processor = transformers.SiglipImageProcessor(size=SQUARE)
    return folder_case(transformers.SiglipModel(config), processor, both_towers, 33)


def siglip_vision():
    model = transformers.SiglipVisionModel(
        transformers.SiglipVisionConfig(**TOWER, **MLP, **PATCHES)
    )
    return folder_case(model, transformers.SiglipImageProcessor(size=SQUARE), pooled, 24)


def clip():
    config = transformers.CLIPConfig(
        vision_config=TOWER | MLP | PATCHES, text_config=TOWER | MLP | TEXT, projection_dim=12
    )
    processor = transformers.CLIPProcessor(
        transformers.CLIPImageProcessor(crop_size=SQUARE), tokenizer()
    )
    return folder_case(transformers.CLIPModel(config), processor, both_towers, 33)


def clip_vision():
    config = transformers.CLIPVisionConfig(**TOWER, **MLP, **PATCHES, hidden_act="gelu")
    processor = transformers.CLIPImageProcessor(crop_size=SQUARE)
    return folder_case(transformers.CLIPVisionModel(config), processor, pooled, 24)


def vit():
    def class_token(model, inputs):
        tokens = model.vit(inputs, interpolate_pos_encoding=True).last_hidden_state
        return {"features": tokens[:, 0]}

    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(**TOWER, **MLP, **PATCHES)
    )
    return folder_case(model, transformers.ViTImageProcessor(size=SQUARE), class_token, 33)


def transformers_resnet():
    def mean(model, inputs):
        return {"features": model.resnet(inputs).pooler_output.flatten(1)}

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[16, 32], depths=[2, 1])
    model = transformers.ResNetForImageClassification(config)
    return folder_case(model, transformers.ConvNextImageProcessor(), mean, 37, HE)


def dinov2():
    model = transformers.Dinov2Model(transformers.Dinov2Config(**TOWER, **PATCHES))
    processor = transformers.BitImageProcessor(crop_size=SQUARE)
    return folder_case(model, processor, pooled, 33)


@mock.patch("timm.create_model", partial(timm.create_model, layers=(1, 1, 1, 1)))
def detr():
    config = transformers.DetrConfig(
        d_model=16,
        **{f"{half}_ffn_dim": 24 for half in ("encoder", "decoder")},
        **{f"{half}_attention_heads": 2 for half in ("encoder", "decoder")},
        **{f"{half}_layers": 2 for half in ("encoder", "decoder")},
        num_queries=3,
        num_labels=4,
    )

    def outputs(model, inputs):
        result = model(inputs[..., :64, :])
        return {"logits": result.logits, "boxes": result.pred_boxes}

    return folder_case(transformers.DetrForObjectDetection(config), None, outputs, 96)


def overfeat():
    """No library has it, so this is table 1 of its paper, under carjax's names."""
    model = nn.Sequential()
    for n, (inputs, outputs, size, stride, padding, pool) in enumerate(
        [
            (3, 96, 11, 4, 0, 2),
            (96, 256, 5, 1, 0, 2),
            (256, 512, 3, 1, 1, 1),
            (512, 1024, 3, 1, 1, 1),
            (1024, 1024, 3, 1, 1, 2),
        ],
        1,
    ):
        convolution = nn.Conv2d(inputs, outputs, size, stride, padding)
        model.add_module(
            f"conv{n}", named(conv=convolution, relu=nn.ReLU(), pool=nn.MaxPool2d(pool))
        )
    dense = named(
        pool=nn.AdaptiveAvgPool2d(6),
        flatten=nn.Flatten(),
        fc1=nn.Linear(36 * 1024, 3072),
        relu1=nn.ReLU(),
        fc2=nn.Linear(3072, 4096),
        relu2=nn.ReLU(),
    )
    model.add_module("dense", dense)
    return model


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


def timm_case(name, size, gain=HE, **options):
    return partial(state_dict_case, partial(timm.create_model, name, **options), size, gain)


CASES = {
    "alexnet": partial(state_dict_case, torchvision.models.alexnet, 99, classifier="classifier.6"),
    "overfeat": partial(state_dict_case, overfeat, 103),
    "vgg16": timm_case("vgg16", 64),
    "googlenet": partial(
        state_dict_case,
        partial(torchvision.models.googlenet, init_weights=False, aux_logits=False),
        50,
        classifier="fc",
    ),
    "inception_v4": timm_case("inception_v4", 107),
    "inception_resnet_v2": timm_case("inception_resnet_v2", 107),
    "resnet_basic": timm_case("resnet18", 37, layers=(2, 1, 1, 1)),
    "resnet_bottleneck": timm_case("resnet50", 37, layers=(2, 1, 1, 1)),
    "densenet": timm_case("densenet121", 37, growth_rate=4, block_config=(2, 2)),
    "convnext": timm_case("convnext_tiny", 67, 1, depths=(2, 1, 1, 1), dims=(4, 8, 16, 32)),
    "mobilenet": partial(
        state_dict_case,
        partial(timm.models.efficientnet._gen_mobilenet_v1, "mobilenetv1_100", 0.25),
        37,
        gain=1.8,  # So that ReLU6 clips.
    ),
    "efficientnet": partial(
        state_dict_case,
        partial(
            timm.models.efficientnet._gen_efficientnet,
            "tf_efficientnet_b0",
            0.3,
            0.3,
            bn_eps=1e-3,
            pad_type="same",
        ),
        38,
        gain=1.7,  # Its gates and SiLU shrink the signal more than ReLU does.
    ),
    "mobilenetv3": timm_case("mobilenetv3_small_050", 37),
    "timm_vit": timm_case(
        "vit_tiny_patch16_224",
        32,
        1,
        img_size=24,
        patch_size=8,
        embed_dim=16,
        depth=2,
        num_heads=2,
        dynamic_img_size=True,
    ),
    "transformers_resnet": transformers_resnet,
    "vit": vit,
    "clip": clip,
    "clip_vision": clip_vision,
    "siglip": siglip,
    "siglip_vision": siglip_vision,
    "dinov2": dinov2,
    "detr": detr,
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        with torch.no_grad():
            checkpoint, outputs = CASES[case]()
        arrays = {name: output.numpy() for name, output in outputs.items()}
        description = np.bytes_(json.dumps(checkpoint))
        np.savez_compressed(Path(__file__).with_name(case), checkpoint=description, **arrays)
        print("Stored", case)
