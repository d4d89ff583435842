"""CompCars' web set: make > model > year, the five attributes, and verification.

    python launch.py --config configs/compcars.py --config.data.root=DIR

Without `data.root` it runs on a small synthetic sample. docs/results.md has the figures, and
docs/papers.md says which of the paper's tables each sweep gives.
"""

from collections.abc import Iterator

from ml_collections import ConfigDict

from carjax.config import make_config
from carjax.config.recipes import COMPCARS_PAPER
from carjax.data.sources.compcars import ATTRIBUTES
from carjax.data.table import VIEWPOINTS

NO_ATTRIBUTES: dict = {f"heads.{name}.weight": 0.0 for name in ATTRIBUTES}
BACKBONES = (
    "siglip2_base_224",
    "dinov2_small",
    "convnext_tiny",
    "resnet50",
    "densenet121",
    "inception_v4",
    "vgg16",
    "mobilenetv1_100",
)


def get_config(arg: str | None = None) -> ConfigDict:
    return make_config(
        arg, {"name": "compcars", "data.source": "compcars"}, {"paper": COMPCARS_PAPER}
    )


def sweep_verifier(config: ConfigDict) -> Iterator[dict]:
    """Exact EM against the 2012 paper's update, at both of the paper's PCA sizes, and the SVM."""
    brief = NO_ATTRIBUTES | {"train.refit": False}
    if config.model.frozen == "all":  # The heads then cannot affect the verifier.
        brief |= {"train.epochs": 1, "heads.tree.text_prior": 0.0}
    for size in (20, 200):
        plain = brief | {"verifier.pca_sizes": (size,), "verifier.smoothing": 0.0}
        plain["verifier.normalize"] = False
        for exact in (True, False):
            yield plain | {"verifier.exact": exact}
        yield plain | {"verifier.svm": True}
    yield brief


def sweep_hierarchy() -> Iterator[dict]:
    for structure in ("tree", "flat", "independent"):
        for seed in range(3):
            yield {"heads.tree.structure": structure, "seed": seed, "verifier.enabled": False}


def sweep_viewpoints() -> Iterator[dict]:
    """Classification and attributes, trained and tested on each viewpoint and on all."""
    for viewpoint in (*VIEWPOINTS, None):
        yield {"data.viewpoint": viewpoint, "verifier.enabled": False}


def sweep_networks() -> Iterator[dict]:
    """The paper's three networks. The Hub has no weights for them, so they start from scratch."""
    for backbone in ("alexnet", "overfeat", "googlenet"):
        yield {"model.backbone": backbone}


def sweep_backbones() -> Iterator[dict]:
    """Classification by a backbone of each family whose weights are on the Hub."""
    for backbone in BACKBONES:
        yield {"model.backbone": backbone, "verifier.enabled": False, **NO_ATTRIBUTES}


def sweep_surveillance() -> Iterator[dict]:
    """Trains on web photos, then tests on surveillance photos of the models in both sets."""
    yield {}
    yield {
        "data.source": "compcars_surveillance",
        "init_from": "@0",
        "eval.only": True,
        "eval.known_models_only": True,
    }
