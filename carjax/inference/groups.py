"""Takes a stream of photos through the predictor in groups, each group in a thread."""

from collections.abc import Callable, Iterator
from itertools import batched

from carjax.inference.inputs import Scene
from carjax.models.forward import on_cpu
from carjax.threads import core_count, map_ahead

# The photos in a group, without and with detection.
CPU_GROUPS, ACCELERATOR_GROUPS = (8, 4), (128, 16)
GROUP_BYTES_PER_PHOTO = 2_000_000  # About what a photo's decoded pixels and crops take.


def group_size(detect: bool) -> int:
    """Returns how many photos one thread takes through the stages at a time."""
    return (CPU_GROUPS if on_cpu() else ACCELERATOR_GROUPS)[detect]


def map_groups(
    run: Callable[[list[Scene]], None], scenes: Iterator[Scene], detect: bool
) -> Iterator[Scene]:
    """Has `run` fill in each group of scenes, and yields the scenes in order."""
    size = group_size(detect)

    def filled(group: tuple[Scene, ...]) -> tuple[Scene, ...]:
        run(list(group))
        for scene in group:
            scene.photo = None  # Its pixels are no longer needed.
        return group

    groups = map_ahead(
        filled, batched(scenes, size), core_count() + 1, None, size * GROUP_BYTES_PER_PHOTO
    )
    return (scene for group in groups for scene in group)
