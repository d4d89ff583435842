"""Stanford Cars-196, in any of its layouts, or from the Hub when there is no `data.root`.

    python launch.py --config configs/stanford_cars.py --config.data.root=DIR

Its 196 classes are the year level, so the usual figure is `test/year/top1`.
`--config.data.set_aside=0.5` keeps half of the models for verification.
"""

from ml_collections import ConfigDict

from carjax.config import make_config


def get_config(arg: str | None = None) -> ConfigDict:
    data = {"data.source": "stanford_cars", "data.root": "hf://tanganke/stanford_cars"}
    return make_config(arg, {"name": "stanford_cars", **data})
