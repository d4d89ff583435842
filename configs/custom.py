"""Your own photos: a table, a YOLO export, or class folders, flat or nested as make/model/year.

python launch.py --config configs/custom.py --config.data.root=photos.csv
"""

from ml_collections import ConfigDict

from carjax.config import classifier, make_config


def get_config(arg: str | None = None) -> ConfigDict:
    return make_config(arg, {"name": "custom", "heads.color": classifier("categorical")})
