"""Part-based R-CNN: find the object and its parts, then classify their features.

    python launch.py --config configs/part_rcnn.py --config.data.root=DIR --workdir runs/parts

DIR has COCO part boxes, or is CUB-200-2011. Its detectors then serve photos that have no parts:

    python launch.py --config configs/part_rcnn.py --config.init_from=runs/parts
        --config.data.source=stanford_cars --config.data.root=DIR
"""

from collections.abc import Iterator

from ml_collections import ConfigDict

from carjax.config import make_config
from carjax.config.defaults import CONSTRAINTS

RECIPES: dict[str, dict] = {
    "best": {"model.backbone": "facebook/dinov2-base"},
    "paper": {"parts.proposals": "selective_search"},
    "finetune": {"train.epochs": 20},
}


def get_config(arg: str | None = None) -> ConfigDict:
    changes = {
        "name": "part_rcnn",
        "data.source": "part_boxes",
        "model.backbone": "facebook/dinov2-small",
        "model.image_size": 448,
        "parts.enabled": True,
        "augment.flip": True,
        "train.learning_rate": 2e-3,
        "verifier.enabled": False,
    }
    return make_config(arg, changes, RECIPES)


def sweep_constraints(config: ConfigDict) -> Iterator[dict]:
    """The paper's table of accuracy. The first point's detectors serve all the others."""
    borrowed: dict = {}
    for given_box in (False, True):
        for constraint in CONSTRAINTS:
            yield {"parts.given_box": given_box, "parts.constraint": constraint, **borrowed}
            borrowed = {} if config.init_from else {"init_from": "@0"}
