"""GoogLeNet (Szegedy et al. 2015), as torchvision has it: with batch norm, and no 5 x 5."""

from dataclasses import dataclass
from functools import partial

import flax.linen as nn

from carjax.models.convolution import max_pool
from carjax.models.families.architecture import Architecture
from carjax.models.families.branches import Mixed, Unit
from carjax.models.layers import Weightless, mean_pool


@dataclass(frozen=True)
class GoogLeNet(Architecture):
    unused_tensors = r"(fc|aux1|aux2)\..*"

    def stages(self, precision: str) -> dict[str, nn.Module]:
        def inception(
            single: int, first_3x3: tuple[int, int], second_3x3: tuple[int, int], pooled: int
        ) -> Mixed:
            branches = (
                (Unit(single),),
                *(
                    (Unit(reduced), Unit(features, 3))
                    for reduced, features in (first_3x3, second_3x3)
                ),
                (partial(max_pool, stride=1, padding=1), Unit(pooled)),
            )
            return Mixed(branches, precision, first_number=1)

        halve = Weightless(partial(max_pool, ceil=True))
        return {
            "conv1": Unit(64, 7, stride=2).module(precision),
            "maxpool1": halve,
            "conv2": Unit(64).module(precision),
            "conv3": Unit(192, 3).module(precision),
            "maxpool2": halve,
            "inception3a": inception(64, (96, 128), (16, 32), 32),
            "inception3b": inception(128, (128, 192), (32, 96), 64),
            "maxpool3": halve,
            "inception4a": inception(192, (96, 208), (16, 48), 64),
            "inception4b": inception(160, (112, 224), (24, 64), 64),
            "inception4c": inception(128, (128, 256), (24, 64), 64),
            "inception4d": inception(112, (144, 288), (32, 64), 64),
            "inception4e": inception(256, (160, 320), (32, 128), 128),
            "maxpool4": Weightless(partial(max_pool, size=2, ceil=True)),
            "inception5a": inception(256, (160, 320), (32, 128), 128),
            "inception5b": inception(384, (192, 384), (48, 128), 128),
            "pool": Weightless(mean_pool),
        }
