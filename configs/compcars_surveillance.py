"""CompCars' surveillance set: make, model and color from the front.

python launch.py --config configs/compcars_surveillance.py --config.data.root=DIR
"""

from collections.abc import Iterator

from ml_collections import ConfigDict

from carjax.config import classifier, make_config
from carjax.config.recipes import COMPCARS_PAPER


def get_config(arg: str | None = None) -> ConfigDict:
    changes = {
        "name": "compcars_surveillance",
        "data.source": "compcars_surveillance",
        "heads.color": classifier("categorical"),
    }
    return make_config(arg, changes, {"paper": {**COMPCARS_PAPER, "heads.color.weight": 0.0}})


def sweep_networks() -> Iterator[dict]:
    """The paper's three networks. The Hub has no weights for them, so they start from scratch."""
    for backbone in ("alexnet", "overfeat", "googlenet"):
        yield {"model.backbone": backbone}
