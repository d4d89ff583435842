"""Cars196 retrieval: learn from the first 98 classes of Stanford Cars, and search the last 98.

    python launch.py --config configs/cars196_retrieval.py --config.data.root=DIR

It trains a projection of the frozen backbone's cached features. Some of the first 98 classes are
set aside, for validation and for the verifier. The usual figure is `retrieval/cosine/recall@1`.
"""

from collections.abc import Iterator

from ml_collections import ConfigDict

from carjax.config import make_config


def get_config(arg: str | None = None) -> ConfigDict:
    changes = {
        "name": "cars196_retrieval",
        "data.source": "stanford_cars",
        "data.root": "hf://tanganke/stanford_cars",
        "data.unseen_classes": 0.5,
        "data.set_aside": 0.25,
        "data.test_fraction": 0.0,
        "model.projection": 512,
        "losses": ("heads", "supcon"),
        "train.samples_per_class": 4,
        "train.refit": True,
        "eval.every": 20,
        "evaluators": ("classification", "verification", "retrieval"),
        "evaluator.retrieval.skip_copies": False,  # As in the published figures.
    }
    return make_config(arg, changes)


def sweep_losses() -> Iterator[dict]:
    """Each loss, and the plain frozen features, on three choices of the validation classes."""
    methods: list[dict] = [
        {"losses": ("heads",), "model.projection": 0},
        {"losses": ("heads",)},
        {},
    ]
    for name in ("supcon", "proxy_anchor", "arcface"):
        methods.append({"losses": ("heads", name), "heads.tree.backbone_share": 0.0})
    for method in methods:
        for seed in range(3):
            yield method | {
                "data.split_seed": seed,
                "verifier.enabled": False,
                "train.refit": False,
            }
