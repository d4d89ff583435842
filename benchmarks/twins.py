"""One network with the same random weights in timm and in carjax. Nothing is downloaded."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from safetensors.torch import save_file

from carjax.models.backbone import Backbone, Weights
from carjax.models.pretrained import load_backbone

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH_SIZE = 16 if DEVICE == "cpu" else 256
VIT = "siglip2_base_224"
TIMM_NAMES = {VIT: "vit_base_patch16_siglip_224"}


@dataclass(frozen=True)
class Twins:
    peer: torch.nn.Module
    backbone: Backbone
    weights: Weights

    def normalized(self, pixels: np.ndarray) -> torch.Tensor:
        values = (pixels / 255 - self.backbone.mean) / self.backbone.std
        return torch.tensor(values, dtype=torch.float32, device=DEVICE).permute(0, 3, 1, 2)


def twins(name: str, scratch: Path) -> Twins:
    torch.manual_seed(0)
    options = {"act_layer": "gelu_tanh"} if name == VIT else {}
    peer = timm.create_model(TIMM_NAMES.get(name, name), num_classes=0, **options)
    tensors = _as_published(peer.state_dict()) if name == VIT else peer.state_dict()
    save_file(tensors, file := scratch / f"{name}.safetensors")
    peer = peer.to(DEVICE, memory_format=torch.channels_last)
    return Twins(peer, *load_backbone(f"{name}@{file}"))


def autocast(precision: str) -> AbstractContextManager[Any]:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bfloat16")


def inference(network: Callable[..., Any], precision: str) -> Callable[[torch.Tensor], np.ndarray]:
    """For a network whose weights are already at `precision`, which is faster than autocast."""

    @torch.inference_mode()
    def run(inputs: torch.Tensor) -> np.ndarray:
        inputs = inputs.to(DEVICE, getattr(torch, precision), memory_format=torch.channels_last)
        return network(inputs).float().cpu().numpy()

    return run


def _as_published(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """timm's SigLIP under the names of Google's checkpoints."""
    tensors = dict(tensors)
    tensors["embeddings.position_embedding.weight"] = tensors.pop("pos_embed")[0]
    for leaf in ("weight", "bias"):
        pieces = [tensors.pop(f"attn_pool.{name}.{leaf}") for name in ("q", "kv")]
        tensors[f"head.attention.in_proj_{leaf}"] = torch.cat(pieces)
    for name in [name for name in tensors if ".qkv." in name]:
        for letter, piece in zip("qkv", tensors.pop(name).chunk(3), strict=True):
            tensors[name.replace("qkv", f"{letter}_proj")] = piece.clone()
    renames = (
        (r"patch_embed\.proj", "embeddings.patch_embedding"),
        (r"attn_pool\.latent", "head.probe"),
        (r"attn_pool\.proj", "head.attention.out_proj"),
        (r"attn_pool\.norm", "head.layernorm"),
        (r"attn_pool", "head"),
        (r"attn\.proj", "attn.out_proj"),
        (r"\.attn\.", ".self_attn."),
        (r"\.norm(\d)", r".layer_norm\1"),
        (r"^blocks", "encoder.layers"),
        (r"^norm", "post_layernorm"),
        (r"^", "vision_model."),
    )
    for pattern, replacement in renames:
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors
