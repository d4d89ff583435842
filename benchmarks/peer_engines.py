"""OpenVINO and ONNX Runtime, set up as their users would, as functions of photo files."""

from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy.special import softmax

from carjax.config.defaults import DEFAULT_BACKBONE, DEFAULT_DETECTOR, DEFAULT_MARGIN
from carjax.data.images import Cropper
from carjax.models.detector import choose
from carjax.models.pretrained import load_backbone
from carjax.models.registry import IMAGENET
from carjax.onnx.convert import backbone_to_onnx
from carjax.onnx.runtime import Session
from carjax.storage import cache_folder, create_once
from carjax.threads import core_count, map_ahead

Embed = Callable[[Sequence[str]], np.ndarray]
BATCH_SIZE, CROP_SIZE, DETECTOR_SIZE = 2, (224, 224), (672, 448)
COCO_VEHICLES = [3, 6, 8]


def onnx_runtime_int8() -> Embed:
    """Runs carjax's own export, since ONNX Runtime's dynamic int8 ruins this network."""
    session = Session(backbone_to_onnx(*load_backbone(DEFAULT_BACKBONE), "int8"), threads=1)
    return _on_every_core(lambda pixels: session(pixels=pixels)["features"])


def openvino_int8(calibration_files: Sequence[str], batch_size: int = BATCH_SIZE) -> Embed:
    """Runs the PyTorch original, quantized by NNCF's transformer mode."""
    network = _openvino_siglip(calibration_files, batch_size)
    return _on_every_core(lambda pixels: network(_centered(pixels))[1], batch_size)


def openvino_scenes(calibration_files: Sequence[str]) -> Embed:
    """Finds the cars with DETR, in bfloat16 where the processor has it, and embeds each in int8."""
    detector = _compiled("detr", _convert_detr, (1, 3, *DETECTOR_SIZE[::-1]))
    network, (mean, deviation) = _openvino_siglip(calibration_files, 1), np.float32(IMAGENET)
    cropper = Cropper(CROP_SIZE[0], DEFAULT_MARGIN, "bilinear")

    def cars(file: str) -> list[np.ndarray]:
        photo = Image.open(file).convert("RGB")
        pixels = np.float32(photo.resize(DETECTOR_SIZE, Image.Resampling.BILINEAR)) / 255
        logits, boxes = detector(((pixels - mean) / deviation).transpose(2, 0, 1)[None])[:2]
        center, size = np.split(boxes[0], 2, -1)
        corners = np.concatenate([center - size / 2, center + size / 2], -1).clip(0, 1)
        kept = choose(corners, softmax(logits[0], -1)[:, COCO_VEHICLES].sum(-1))
        regions = [cropper.region(box * (photo.size * 2), *photo.size) for box in corners[kept]]
        crops = [photo.resize(CROP_SIZE, Image.Resampling.BILINEAR, box) for box in regions]
        return [network(_centered(np.array(crop)[None]))[1][0] for crop in crops]

    return lambda files: np.array([row for rows in map_ahead(cars, files) for row in rows])


def _pixels(files: Sequence[str]) -> np.ndarray:
    photos = (Image.open(file).convert("RGB") for file in files)
    return np.stack([photo.resize(CROP_SIZE, Image.Resampling.BILINEAR) for photo in photos])


def _centered(pixels: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32) / 127.5 - 1


def _on_every_core(run: Callable[[np.ndarray], np.ndarray], size: int = BATCH_SIZE) -> Embed:
    """Runs a small batch on each core. The last one is padded."""

    def embed(files: Sequence[str]) -> np.ndarray:
        batches = (np.resize(some, size) for some in batched(files, size))
        results = map_ahead(lambda some: run(_pixels(some)), batches)
        return np.concatenate(list(results))[: len(files)]

    return embed


def _openvino_siglip(calibration_files: Sequence[str], batch_size: int) -> Callable:
    """Returns a function that gives the tokens, and then the pooled features."""

    def quantize() -> Any:
        import nncf
        import openvino
        import torch
        from transformers import SiglipVisionModel

        original = SiglipVisionModel.from_pretrained(DEFAULT_BACKBONE).eval()
        example, any_batch = torch.zeros(2, 3, *CROP_SIZE), [{0: torch.export.Dim.AUTO}]
        model = openvino.convert_model(
            torch.export.export(original, (example,), dynamic_shapes=any_batch)
        )
        batches = [_centered(_pixels(some)) for some in batched(calibration_files, 2)]
        mode = nncf.ModelType.TRANSFORMER
        return nncf.quantize(
            model, nncf.Dataset(batches), model_type=mode, subset_size=len(batches)
        )

    return _compiled("siglip-int8", quantize, (batch_size, 3, *CROP_SIZE))


def _convert_detr() -> Any:
    import openvino
    import torch
    from transformers import DetrForObjectDetection

    original = DetrForObjectDetection.from_pretrained(DEFAULT_DETECTOR).eval()
    example = torch.zeros(1, 3, *DETECTOR_SIZE[::-1])
    return openvino.convert_model(torch.export.export(original, (example,)))


def _compiled(name: str, convert: Callable[[], Any], shape: tuple[int, ...]) -> Callable:
    """Converts a model once, and compiles it at a fixed shape with a stream for each core."""
    import openvino

    def save(draft: Path) -> None:
        openvino.save_model(convert(), draft / "model.xml", compress_to_fp16=False)

    folder = cache_folder("benchmarks") / f"{name}-openvino-{openvino.__version__.split('-')[0]}"
    create_once(folder, save)
    core = openvino.Core()
    model = core.read_model(folder / "model.xml")
    model.reshape(list(shape))
    settings = {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": core_count()}
    compiled = core.compile_model(model, "CPU", settings)
    idle = [compiled.create_infer_request() for _ in range(core_count())]

    def run(inputs: np.ndarray) -> list[np.ndarray]:
        request = idle.pop()
        request.start_async(np.ascontiguousarray(inputs))
        request.wait()
        outputs = [tensor.data.copy() for tensor in request.output_tensors[:2]]
        idle.append(request)
        return outputs

    return run
