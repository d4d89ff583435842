"""Writes tiny random checkpoints, laid out as the Hub's are."""

import json
from dataclasses import replace

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from carjax.models import detr
from carjax.models.families.siglip import Siglip, SiglipText
from carjax.models.registry import BACKBONES
from carjax.models.torch_weights import checkpoint_name

TOWER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
WORDS = ["<pad>", "<eos>", "<unk>", "audi", "rover", "a4", "a6", "red", "blue", "van", "2012"]


def random_tensors(shapes, renames):
    rng, tensors = np.random.default_rng(0), {}
    for key, array in flatten_dict(shapes).items():
        tensor = rng.normal(key[-1] in ("scale", "var"), 0.1, array.shape).astype(np.float32)
        if key[-1] == "kernel":
            tensor = tensor.transpose((1, 0) if tensor.ndim == 2 else (3, 2, 0, 1))
        tensors[checkpoint_name(key, renames)] = np.ascontiguousarray(tensor)
    return tensors


def write_siglip(folder, size=32, patch_size=8):
    folder.mkdir()
    vision = TOWER | {"image_size": size, "patch_size": patch_size}
    config = {"model_type": "siglip", "vision_config": vision, "text_config": TOWER}
    processor = {
        "size": {"height": size},
        "resample": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    encoder = SiglipText.from_config(config, "float32")
    shapes = jax.eval_shape(
        encoder.init, jax.random.key(0), np.zeros((1, encoder.length, 32)), None
    )
    image_names = (*Siglip.checkpoint_names, ("^", Siglip.optional_prefix))
    family = Siglip.from_config(config)
    backbone = replace(BACKBONES["tiny_vit"].backbone, architecture=family, image_size=size)
    tensors = random_tensors(backbone.weight_shapes(), image_names)
    tensors |= random_tensors(shapes, encoder.checkpoint_names)
    tensors[encoder.vocabulary] = (
        np.random.default_rng(0).normal(size=(len(WORDS), 32)).astype(np.float32)
    )
    save_file(tensors | {"logit_scale": np.array([4.0], np.float32)}, folder / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_detr(folder):
    """It finds one car in the middle of any photo."""
    folder.mkdir()
    config = {
        "model_type": "detr",
        "d_model": 8,
        "encoder_ffn_dim": 8,
        "encoder_attention_heads": 2,
    }
    config |= {"encoder_layers": 1, "num_queries": 3, "id2label": {"0": "cat", "1": "car"}}
    (folder / "config.json").write_text(json.dumps(config))
    network = detr.Detr(detr.DetrSize(8, 8, 2, 1, 3, 2), "float32")
    shapes = jax.eval_shape(network.init, jax.random.key(0), np.zeros((1, 32, 32, 3)))
    tensors = {name: 0 * t for name, t in random_tensors(shapes, detr.CHECKPOINT_NAMES).items()}
    tensors["class_labels_classifier.bias"][1] = 5
    save_file(tensors, folder / "model.safetensors")
    return folder
