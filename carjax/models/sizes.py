"""How large each backbone is, counted from its traced network."""

from dataclasses import dataclass
from typing import Any

import jax

from carjax.models.backbone import Backbone
from carjax.storage import cache_folder, create_once, fingerprint, read_json, write_json


@dataclass(frozen=True)
class Size:
    parameters: int
    operations: int  # FLOPs for one photo. A multiply-add counts as two.


def parameter_count(weights: dict) -> int:
    """Counts the trainable values, without the batch statistics."""
    return sum(
        array.size for stage in weights.values() for array in jax.tree.leaves(stage.get("params"))
    )


def size_of(backbone: Backbone) -> Size:
    """Counts parameters and FLOPs. They are cached, since tracing a deep network takes seconds."""

    def count() -> list[int]:
        shapes = backbone.weight_shapes()
        cost: Any = backbone.lowered(shapes).cost_analysis()
        return [parameter_count(shapes), int(cost["flops"])]

    path = cache_folder("sizes") / f"{fingerprint(backbone.to_json())}.json"
    create_once(path, lambda draft: write_json(draft, count()))
    return Size(*read_json(path))
