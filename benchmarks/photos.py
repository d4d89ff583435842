"""Work that starts from JPEG files: decoding, features, an epoch, and detection."""

import copy
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from PIL import Image
from timm.data import create_loader

from benchmarks.race import Race
from benchmarks.trainers import CLASSES, OurTrainer, TheirTrainer
from benchmarks.twins import BATCH_SIZE, DEVICE, VIT, inference, twins
from carjax.config.defaults import DEFAULT_DETECTOR
from carjax.data.crops import Crops
from carjax.data.files import find_photos
from carjax.data.images import Cropper
from carjax.data.photo import Photo
from carjax.data.table import examples
from carjax.inference.predictor import Predictor
from carjax.models.detector import Detector
from carjax.models.network import Network, Variables
from carjax.models.saved import SavedModel
from carjax.threads import core_count, map_ahead

BOX, CROPPER = (90, 110, 810, 560), Cropper(224, 0.1, "bilinear")


class TimmPhotos(torch.utils.data.Dataset):
    transform: Any

    def __init__(self, files: list[str], box: tuple[int, ...] | None) -> None:
        self.files, self.box = files, box

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, n: int) -> tuple[Any, int]:
        photo = Image.open(self.files[n]).convert("RGB")
        return self.transform(photo.crop(CROPPER.region(self.box, *photo.size))), n % CLASSES


def _timm_loader(files: list[str], box: tuple[int, ...] | None, mean: Any, std: Any) -> Any:
    return create_loader(
        TimmPhotos(files, box),
        (3, 224, 224),
        BATCH_SIZE,
        interpolation="bilinear",
        mean=tuple(np.broadcast_to(mean, 3).tolist()),
        std=tuple(np.broadcast_to(std, 3).tolist()),
        crop_pct=1.0,
        crop_mode="squash",
        num_workers=core_count(),
        device=torch.device(DEVICE),
    )


def _files(folder: Path, count: int) -> list[str]:
    return np.resize(list(find_photos(folder)), count).tolist()


def _our_loader(files: list[str]) -> Callable[[], Iterator[np.ndarray]]:
    edges = dict(zip(("x1", "y1", "x2", "y2"), BOX, strict=True))
    crops = Crops(examples(pl.DataFrame({"image": files}).with_columns(**edges)), CROPPER)
    batches = np.arange(len(files)).reshape(-1, BATCH_SIZE)
    return partial(map_ahead, crops.load, batches)


def decoding(options: Namespace) -> Iterator[Race]:
    files = _files(options.large_photos, 40 * BATCH_SIZE)
    ours = _our_loader(files)
    loader = _timm_loader(files, BOX, 0, 1 / 255).loader  # Without its normalization, as ours is.
    contenders = {  # Each reads every batch, and the last ones are compared.
        "carjax": lambda: list(ours())[-1],
        "timm": lambda: list(loader)[-1][0].permute(0, 2, 3, 1),
    }
    yield Race("decode, crop and resize", len(files), contenders, 0.06)


def features(options: Namespace) -> Iterator[Race]:
    files, pair = (
        _files(options.crops, (8 if DEVICE == "cpu" else 40) * BATCH_SIZE),
        twins(VIT, options.scratch),
    )
    backbone = pair.backbone.configured("auto", as_published=True)
    predictor = Predictor(SavedModel(Network(backbone, {}), Variables(pair.weights, {}, {}), 0))
    peer, loader = (
        inference(pair.peer.eval().bfloat16(), "bfloat16"),
        _timm_loader(files, None, 0.5, 0.5),
    )
    contenders = {
        f"carjax {backbone.precision}": lambda: predictor.embed(files, detect=False),
        "timm bfloat16": lambda: np.concatenate([peer(pixels) for pixels, _ in loader]),
    }
    yield Race(f"{VIT}, features from JPEG files", len(files), contenders, 0.05)


def epoch(name: str, options: Namespace) -> Iterator[Race]:
    precision = "bfloat16" if name == VIT else options.precision
    steps = 40 if DEVICE != "cpu" else 2 if name == VIT else 6
    files, pair = _files(options.large_photos, steps * BATCH_SIZE), twins(name, options.scratch)
    labels = np.arange(len(files)).reshape(-1, BATCH_SIZE) % CLASSES
    ours, theirs = OurTrainer(pair, precision), TheirTrainer(pair, precision)
    our_loader = _our_loader(files)
    their_loader = _timm_loader(files, BOX, pair.backbone.mean, pair.backbone.std)
    contenders = {
        f"carjax {precision}": lambda: ours.train(zip(our_loader(), labels, strict=True)),
        f"timm {precision}": lambda: theirs.train(their_loader),
    }
    yield Race(f"{name}, an epoch from JPEG files", len(files), contenders, 0.05, back_to_back=True)


def detector(options: Namespace) -> Iterator[Race]:
    """With the published weights, and both at the size that carjax uses."""
    from transformers import DetrForObjectDetection, DetrImageProcessor

    ours, peer = (
        Detector(DEFAULT_DETECTOR),
        DetrForObjectDetection.from_pretrained(DEFAULT_DETECTOR),
    )
    peer = peer.eval().to(DEVICE, memory_format=torch.channels_last)
    processor = DetrImageProcessor.from_pretrained(
        DEFAULT_DETECTOR, size={"height": 448, "width": 672}
    )
    size = 2 if DEVICE == "cpu" else BATCH_SIZE  # Of the peer's batches.
    peers = {"float32": peer, "bfloat16": copy.deepcopy(peer).bfloat16()}

    @torch.inference_mode()
    def theirs(peer: torch.nn.Module, photos: list[Image.Image]) -> np.ndarray:
        batches = (photos[n : n + size] for n in range(0, len(photos), size))
        inputs = (processor(b, return_tensors="pt").to(DEVICE, peer.dtype) for b in batches)
        logits = torch.cat([peer(**batch).logits for batch in inputs])
        return logits.float().softmax(-1)[..., ours.vehicles].sum(-1).cpu()

    def scores(photo: Image.Image) -> np.ndarray:
        return ours.forward(ours.resize(Photo.open(photo), coarse=False)[None])[1][0]

    def streamed(photos: list[Image.Image]) -> list[np.ndarray]:
        return list(map_ahead(scores, photos))  # As the commands do.

    for title, count in (("detector, a lone photo", 1), ("detector, a stream", BATCH_SIZE)):
        photos = [Image.open(file).convert("RGB") for file in _files(options.large_photos, count)]
        contenders = {f"carjax {ours.network.precision}": partial(streamed, photos)}
        contenders |= {f"transformers {n}": partial(theirs, p, photos) for n, p in peers.items()}
        yield Race(title, count, contenders, 0.2, back_to_back=True)
