"""A car's color, from folders named by color, a table, or CompCars' surveillance labels.

    python launch.py --config configs/color.py --config.data.root=DIR

`carjax predict --color-run RUN` then adds the color to any model's answers.
"""

from collections.abc import Iterator

from ml_collections import ConfigDict

from carjax.config import classifier, make_config
from carjax.config.recipes import RECIPES


def get_config(arg: str | None = None) -> ConfigDict:
    changes = {
        "name": "color",
        "data.source": "colors",
        "data.folders": "color",
        "heads.color": classifier("categorical"),
        "heads.tree.weight": 0.0,
        "heads.other.weight": 0.0,
        "verifier.enabled": False,
    }
    return make_config(arg, changes, {"paper": {**RECIPES["finetune"], "model.ellipse": True}})


def sweep_mask() -> Iterator[dict]:
    """The Sighthound paper's elliptical mask."""
    for ellipse in (False, True):
        for seed in range(3):
            yield {"model.ellipse": ellipse, "seed": seed}
