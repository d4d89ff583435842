"""What a family of backbones must say about itself."""

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol, Self

import flax.linen as nn


class Architecture(Protocol):
    """A frozen dataclass whose fields, all plain JSON values, are enough to rebuild the network."""

    # Regular expressions, applied in order, that turn a dotted Flax path into a checkpoint's name.
    checkpoint_names: ClassVar[tuple[tuple[str, str], ...]]
    # A regular expression for the checkpoint's tensors that are no part of the backbone.
    unused_tensors: ClassVar[str]
    # The backbone's learning rate, as a share of the heads'.
    tuning_rate: ClassVar[float]
    bfloat16_gains_on_cpu: ClassVar[bool]

    @classmethod
    def from_checkpoint(cls, config: Mapping[str, Any]) -> Self | None:
        """Reads a checkpoint's config.json, or returns None if it is another family's."""

    def stages(self, precision: str) -> dict[str, nn.Module]:
        """Modules called in turn as `stage(x, train)`, from normalized pixels to features."""
