"""CompCars' close-ups of eight parts. The sweep trains a model for each part, and then votes.

python launch.py --config configs/compcars_parts.py --config.data.root=DIR --sweep parts
"""

from collections.abc import Iterator

from ml_collections import ConfigDict

from carjax.config import make_config
from carjax.config.recipes import COMPCARS_PAPER
from carjax.data.sources.compcars import PARTS


def get_config(arg: str | None = None) -> ConfigDict:
    changes = {"name": "compcars_parts", "data.source": "compcars_parts"}
    return make_config(arg, changes, {"paper": COMPCARS_PAPER})


def sweep_parts() -> Iterator[dict]:
    for part in PARTS:
        yield {"data.part": part, "verifier.enabled": False}


def conclude_parts(points: list) -> dict[str, dict[str, float]]:
    from carjax.jobs.vote import vote_of_runs

    return {"vote": vote_of_runs(points)}
