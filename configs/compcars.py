"""CompCars' web set: make > model > year, the five attributes, and verification.

    python launch.py --config configs/compcars.py --config.data.root=DIR

Without `data.root` it runs on a small synthetic sample. docs/results.md has the figures.
"""

from ml_collections import ConfigDict

from carjax.config import make_config


def get_config(arg: str | None = None) -> ConfigDict:
    return make_config(arg, {"name": "compcars", "data.source": "compcars"})
