"""Orbax checkpoints: the state, the data position, and the run's notes so far."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from carjax.devices import Devices
from carjax.errors import CarjaxError
from carjax.training.state import State

FORMAT_VERSION = 1


class Checkpoints:
    """A checkpoint's number is the step, from which the seed and batch size give the next batch."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(self._folder, options=options)

    @property
    def step(self) -> int:
        return self._manager.latest_step() or 0

    def save(self, step: int, state: State, notes: dict[str, Any]) -> None:
        record = {"format_version": FORMAT_VERSION, "step": step, "notes": notes}
        items = {
            "state": ocp.args.StandardSave(_by_name(state)),
            "record": ocp.args.JsonSave(record),
        }
        self._manager.save(step, args=ocp.args.Composite(**items))

    def restore(self, like: State, devices: Devices) -> tuple[State, dict[str, Any]]:
        """Onto any number of devices, whatever number it was saved from."""
        record = self._restore(record=ocp.args.JsonRestore())
        if record["format_version"] > FORMAT_VERSION:
            raise CarjaxError(f"{self._folder} is from a newer carjax. Upgrade to resume it.")
        shapes = {
            name: jax.ShapeDtypeStruct(np.shape(array), array.dtype, sharding=devices.replicated)
            for name, array in _by_name(like).items()
        }
        arrays = self._restore(state=ocp.args.StandardRestore(shapes))
        return jax.tree.unflatten(
            jax.tree.structure(like), [arrays[name] for name in shapes]
        ), record["notes"]

    def _restore(self, **item: Any) -> Any:
        try:
            (restored,) = self._manager.restore(self.step, args=ocp.args.Composite(**item)).values()
        except (OSError, ValueError, KeyError) as error:
            raise CarjaxError(
                f"The checkpoint {self._folder / str(self.step)} is damaged."
                " Remove that folder to resume from the one before it."
            ) from error
        return restored


def _by_name(state: State) -> dict[str, Any]:
    """Flat, so that a checkpoint does not depend on the classes that hold the arrays."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=":").replace("/", "|"): array
        for path, array in jax.tree.leaves_with_path(state)
    }
