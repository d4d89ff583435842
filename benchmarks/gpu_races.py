"""The races of `benchmarks.gpu`: carjax against timm, eager and compiled, all in bfloat16."""

import copy
import itertools
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import jax
import numpy as np
import torch
from PIL import Image

from benchmarks.gpu import LEFT_OUT, OK, RACES, row
from benchmarks.photos import _timm_loader
from benchmarks.race import Race
from benchmarks.trainers import CLASSES, OurTrainer, TheirTrainer
from benchmarks.twins import DEVICE, VIT, Twins, twins
from carjax.data.files import find_photos
from carjax.inference.embedder import Embedder
from carjax.inference.predictor import Predictor
from carjax.models.forward import ACCELERATOR_BATCH_SIZE, on_cpu
from carjax.models.network import Network, Variables
from carjax.models.saved import SavedModel

PRECISION, TOLERANCE = "bfloat16", 0.05
SMALL = on_cpu()
TRANSFORMER, CONVNET = ("vit_tiny_patch16_224", "resnet18") if SMALL else (VIT, "resnet50")
# Each timing is of several batches, so that the wait for the last one counts for little.
BATCHES, ROUNDS, FILES = (1, 1, 16) if SMALL else (10, 5, 4096)
ROOMY_BYTES = 60e9  # With less, the three trainers of a race do not fit at the full batch size.

_twins = cache(twins)


def rows(name: str, scratch: Path) -> Iterator[str]:
    if torch.cuda.is_available() == SMALL:
        yield row(name, LEFT_OUT, "Only one of JAX and PyTorch can use the GPU.")
        return
    torch.backends.cudnn.benchmark = True
    races = (inference, training, partial(features, scratch), inference, training)
    networks = (TRANSFORMER,) * 3 + (CONVNET,) * 2
    race, network = races[RACES.index(name)], networks[RACES.index(name)]
    for line in race(_twins(network, scratch)).run(ROUNDS):
        ours, theirs, ratio, gap = (cell.strip() for cell in line.split("|")[2:-1])
        details = f"Photos a second: {ours}, {theirs}. Ratio {ratio}. Results differ by {gap}."
        yield row(name, OK, f"On {network}. " * SMALL + details)
    torch.cuda.empty_cache()


def _pixels(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(count, 224, 224, 3), dtype=np.uint8)


def _peers(pair: Twins) -> dict[str, torch.nn.Module]:
    eager = copy.deepcopy(pair.peer).eval().bfloat16()
    return {"timm": eager} | ({} if SMALL else {"compiled timm": torch.compile(eager)})


@torch.inference_mode()
def _their_features(peer: torch.nn.Module, batches: Iterator[torch.Tensor]) -> np.ndarray:
    inputs = (x.to(DEVICE, torch.bfloat16, memory_format=torch.channels_last) for x in batches)
    return torch.cat([peer(x) for x in inputs]).float().cpu().numpy()


def inference(pair: Twins) -> Race:
    """Both sides' photos are on the device already."""
    pixels = _pixels(2 if SMALL else ACCELERATOR_BATCH_SIZE)
    embedder = Embedder(pair.backbone.configured(PRECISION), pair.weights, 0)
    ours = jax.device_put(np.concatenate([pixels] * BATCHES))
    theirs = [pair.normalized(pixels).bfloat16()] * BATCHES
    contenders = {"carjax": partial(embedder, ours)}
    contenders |= {n: partial(_their_features, peer, theirs) for n, peer in _peers(pair).items()}
    return Race("", len(ours), contenders, TOLERANCE, back_to_back=True)


def training(pair: Twins) -> Race:
    if SMALL:
        size = 4
    else:
        size = 128 if torch.cuda.get_device_properties(0).total_memory > ROOMY_BYTES else 32
    pixels, labels = _pixels(size), np.arange(size) % CLASSES
    ours = [jax.device_put((pixels, labels))] * BATCHES
    theirs = [(pair.normalized(pixels), torch.tensor(labels, device=DEVICE))] * BATCHES
    contenders = {"carjax": partial(OurTrainer(pair, PRECISION).train, ours)}
    for name in ("timm",) if SMALL else ("timm", "compiled timm"):
        contenders[name] = partial(TheirTrainer(pair, PRECISION, name != "timm").train, theirs)
    return Race("", size * BATCHES, contenders, TOLERANCE, back_to_back=True)


def features(scratch: Path, pair: Twins) -> Race:
    """From files of 900 x 640 pixels. The host sets this pace, so timm is not compiled."""
    files = []
    for n, photo in enumerate(itertools.islice(find_photos(scratch / "sample/data/image"), 16)):
        files.append(str(scratch / f"{n}.jpg"))
        Image.open(photo).resize((900, 640)).save(files[-1], quality=90)
    files *= FILES // len(files)
    network = Network(pair.backbone.configured(PRECISION), {})
    predictor = Predictor(SavedModel(network, Variables(pair.weights, {}, {}), 0))
    peer, loader = _peers(pair)["timm"], _timm_loader(files, None, 0.5, 0.5)
    contenders = {
        "carjax": partial(predictor.embed, files, detect=False),
        "timm": lambda: _their_features(peer, (pixels for pixels, _ in loader)),
    }
    # The two decode differently: carjax at half the size, and timm in full.
    return Race("", len(files), contenders, 2 * TOLERANCE)
