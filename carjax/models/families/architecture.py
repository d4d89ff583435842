"""The interface of a family of backbones."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import flax.linen as nn

from carjax.models.families.text_encoder import TextEncoder


class Architecture(ABC):
    """A frozen dataclass whose fields, all plain JSON values, are enough to rebuild the network."""

    # Regular expressions, applied in order, that turn a dotted Flax path into a checkpoint's name.
    # A name that ends in `[n]` is the nth of the equal parts of a fused tensor.
    checkpoint_names: ClassVar[tuple[tuple[str, str], ...]] = ()
    # What some checkpoints put before those names, and others do not.
    optional_prefix: ClassVar[str] = ""
    # A regular expression for the checkpoint's tensors that are no part of the backbone.
    unused_tensors: ClassVar[str] = ""
    # Hub repositories that an error message may suggest, besides those in the registry.
    examples: ClassVar[tuple[str, ...]] = ()
    # The text tower that the family's checkpoints come with, if any.
    text_encoder: ClassVar[type[TextEncoder] | None] = None
    # The backbone's learning rate, as a fraction of the heads'.
    tuning_rate: ClassVar[float] = 1.0
    bfloat16_gains_on_cpu: ClassVar[bool] = False

    # Every subclass by its name, under which a model is saved.
    families: ClassVar[dict[str, type["Architecture"]]] = {}

    def __init_subclass__(cls) -> None:
        Architecture.families[cls.__name__] = cls

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self | None:
        """The network that a checkpoint's config.json describes, or None if it is another kind."""
        return None

    def tolerates_int8(self, image_size: int) -> bool:
        """True only where `python -m benchmarks.int8` has shown it, on the published weights."""
        return False

    def coarse_stem(self, image_size: int, precision: str) -> nn.Module | None:
        """A first stage that makes far fewer tokens from the same weights, if there is one."""
        return None

    @abstractmethod
    def stages(self, precision: str) -> dict[str, nn.Module]:
        """Modules called in turn as `stage(x, train)`, from normalized pixels to features."""
