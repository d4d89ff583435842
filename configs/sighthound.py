"""The Sighthound paper's experiments (Dehghan et al. 2017), from a model trained on CompCars.

    python launch.py --config configs/sighthound.py:recipe=paper --config.data.root=DIR \\
        --config.extra.second_source=stanford_cars --config.extra.second_root=DIR --sweep transfer

The paper's network and its three million photos are private, so `paper` tunes the usual backbone.
"""

from collections.abc import Iterator

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from carjax.config import make_config
from carjax.config.recipes import RECIPES


def get_config(arg: str | None = None) -> ConfigDict:
    # Without a root of its own, the second set is looked for beside the first.
    extra = ConfigDict({"second_source": "compcars_surveillance", "second_root": placeholder(str)})
    changes = {"name": "sighthound", "data.source": "compcars", "extra": extra}
    return make_config(arg, changes, {"paper": RECIPES["finetune"]})


def sweep_transfer(config: ConfigDict) -> Iterator[dict]:
    """Trains on the first set, on the second, and on the second from the first's backbone."""
    root = config.extra.second_root or config.data.root
    second = {"data.source": config.extra.second_source, "data.root": root}
    yield from ({}, second, second | {"init_from": "@0"})


def sweep_verification() -> Iterator[dict]:
    """Before and after tuning on Part II. The paper's figures are the `euclidean` ones."""
    yield {}
    yield {"data.tune_on_verification": 0.7, "init_from": "@0"}
