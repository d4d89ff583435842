"""Inception-v4 and Inception-ResNet-v2 (Szegedy et al. 2017), as timm lays them out."""

from dataclasses import dataclass
from functools import partial

import flax.linen as nn

from carjax.models.convolution import max_pool
from carjax.models.families.architecture import Architecture
from carjax.models.families.branches import Branch, Mixed, Unit, avg_pool_3x3, reduction
from carjax.models.layers import Weightless, mean_pool

Block = tuple[Branch, ...]

STEM = (reduction(32), Unit(32, 3, padding=0), Unit(64, 3))
V4_STEM: tuple[Block, ...] = (
    ((max_pool,), (reduction(96, "conv"),)),
    (
        (Unit(64), Unit(96, 3, padding=0)),
        (Unit(64), Unit(64, (1, 7)), Unit(64, (7, 1)), Unit(96, 3, padding=0)),
    ),
    ((reduction(192, "conv"),), (max_pool,)),
)
V4_A: Block = (
    (Unit(96),),
    (Unit(64), Unit(96, 3)),
    (Unit(64), Unit(96, 3), Unit(96, 3)),
    (avg_pool_3x3, Unit(96)),
)
V4_A_TO_B: Block = ((reduction(384),), (Unit(192), Unit(224, 3), reduction(256)), (max_pool,))
V4_B: Block = (
    (Unit(384),),
    (Unit(192), Unit(224, (1, 7)), Unit(256, (7, 1))),
    (Unit(192), Unit(192, (7, 1)), Unit(224, (1, 7)), Unit(224, (7, 1)), Unit(256, (1, 7))),
    (avg_pool_3x3, Unit(128)),
)
V4_B_TO_C: Block = (
    (Unit(192), reduction(192)),
    (Unit(256), Unit(256, (1, 7)), Unit(320, (7, 1)), reduction(320)),
    (max_pool,),
)
V4_C: Block = (
    (Unit(256),),
    (Unit(384), (Unit(256, (1, 3), name="branch1.1a"), Unit(256, (3, 1), name="branch1.1b"))),
    (
        Unit(384),
        Unit(448, (3, 1)),
        Unit(512, (1, 3)),
        (Unit(256, (1, 3), name="branch2.3a"), Unit(256, (3, 1), name="branch2.3b")),
    ),
    (avg_pool_3x3, Unit(256)),
)

V2_ENTRY: Block = (
    (Unit(96),),
    (Unit(48), Unit(64, 5)),
    (Unit(64), Unit(96, 3), Unit(96, 3)),
    (avg_pool_3x3, Unit(64)),
)
V2_A: Block = ((Unit(32),), (Unit(32), Unit(32, 3)), (Unit(32), Unit(48, 3), Unit(64, 3)))
V2_A_TO_B: Block = ((reduction(384),), (Unit(256), Unit(256, 3), reduction(384)), (max_pool,))
V2_B: Block = ((Unit(192),), (Unit(128), Unit(160, (1, 7)), Unit(192, (7, 1))))
V2_B_TO_C: Block = (
    (Unit(256), reduction(384)),
    (Unit(256), reduction(288)),
    (Unit(256), Unit(288, 3), reduction(320)),
    (max_pool,),
)
V2_C: Block = ((Unit(192),), (Unit(192), Unit(224, (1, 3)), Unit(256, (3, 1))))


@dataclass(frozen=True)
class InceptionV4(Architecture):
    unused_tensors = r"last_linear\..*"
    checkpoint_names = (
        (r"^block_(19|20|21)\.(branch[12])\.", r"block_\1.\2_"),
        (r"^block_", "features."),
    )

    def stages(self, precision: str) -> dict[str, nn.Module]:
        blocks = (*V4_STEM, *[V4_A] * 4, V4_A_TO_B, *[V4_B] * 7, V4_B_TO_C, *[V4_C] * 3)
        modules = [unit.module(precision) for unit in STEM] + [Mixed(b, precision) for b in blocks]
        stages = {f"block_{n}": module for n, module in enumerate(modules)}
        return stages | {"pool": Weightless(mean_pool)}


@dataclass(frozen=True)
class InceptionResNetV2(Architecture):
    unused_tensors = r"classif\..*"
    checkpoint_names = (
        (r"^a_", "repeat."),
        (r"^b_", "repeat_1."),
        (r"^c_9", "block8"),
        (r"^c_", "repeat_2."),
    )

    def stages(self, precision: str) -> dict[str, nn.Module]:
        mixed = partial(Mixed, precision=precision)
        return {
            **{
                f"conv2d_{name}": unit.module(precision)
                for name, unit in zip(("1a", "2a", "2b"), STEM, strict=True)
            },
            "maxpool_3a": Weightless(max_pool),
            "conv2d_3b": Unit(80).module(precision),
            "conv2d_4a": Unit(192, 3, padding=0).module(precision),
            "maxpool_5a": Weightless(max_pool),
            "mixed_5b": mixed(V2_ENTRY),
            **{f"a_{n}": mixed(V2_A, residual=0.17) for n in range(10)},
            "mixed_6a": mixed(V2_A_TO_B),
            **{f"b_{n}": mixed(V2_B, residual=0.1) for n in range(20)},
            "mixed_7a": mixed(V2_B_TO_C),
            **{f"c_{n}": mixed(V2_C, residual=0.2) for n in range(9)},
            "c_9": mixed(V2_C, residual=1.0, activated=False),
            "conv2d_7b": Unit(1536).module(precision),
            "pool": Weightless(mean_pool),
        }
