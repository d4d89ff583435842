"""Orbax checkpoints: the training state, and the run's history so far."""

import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from carjax import migrations
from carjax.errors import CarjaxError
from carjax.storage import writing_to
from carjax.training.step import TrainState

log = logging.getLogger(__name__)

OVERHEAD_BYTES = 200_000  # For Orbax's own files.


@dataclass
class History:
    """What a task has logged so far."""

    validations: list[dict[str, float]] = field(default_factory=list)
    losses: dict[str, list[float]] = field(default_factory=dict)  # By phase, each epoch's mean.
    # What the last validation fitted. It must outlast a refit, which trains on those photos.
    calibration: dict[str, Any] = field(default_factory=dict)
    lower_is_better: list[str] = field(default_factory=list)


class Checkpoints:
    """A checkpoint's number is the step, from which the seed and batch size give the next batch."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        with writing_to(self._folder):
            self._manager = ocp.CheckpointManager(self._folder, options=options)

    @property
    def step(self) -> int:
        return self._manager.latest_step() or 0

    def save(self, step: int, state: TrainState, history: History) -> None:
        arrays = _by_name(state)
        record = {"format_version": migrations.FORMAT_VERSION, "history": asdict(history)}
        items = {"state": ocp.args.StandardSave(arrays), "record": ocp.args.JsonSave(record)}
        size = sum(array.nbytes for array in arrays.values())
        with writing_to(self._folder, size + OVERHEAD_BYTES):
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def restore(self, like: TrainState) -> tuple[TrainState, History]:
        """Returns the last checkpoint on the host. Only the structure of `like` matters."""
        folder = self._folder / str(self.step)
        try:
            record = ocp.Checkpointer(ocp.JsonCheckpointHandler()).restore(folder / "record")
            migrations.require_readable(record["format_version"], folder)
            reader = ocp.PyTreeCheckpointer()
            names = reader.metadata(folder / "state").item_metadata.tree
            as_numpy = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
            arrays = reader.restore(folder / "state", restore_args=as_numpy)
        except CarjaxError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise CarjaxError(
                f"The checkpoint {folder} is damaged."
                " Remove that folder to resume from the one before it."
            ) from error
        if record["format_version"] == 1:
            arrays = {migrations.upgrade_array_name(name): a for name, a in arrays.items()}
            record["history"] = migrations.upgrade_history(record["notes"])
        if differing := arrays.keys() ^ _by_name(like).keys():
            raise CarjaxError(
                f"The checkpoint {folder} does not fit the network and the losses as they are now:"
                f" they differ in {min(differing)}. Undo that change, or use another --workdir."
            )
        leaves = [arrays[name] for name in _by_name(like)]
        return jax.tree.unflatten(jax.tree.structure(like), leaves), History(**record["history"])


def _by_name(state: TrainState) -> dict[str, Any]:
    """Flattens the state, so that a checkpoint does not depend on the classes that hold it."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=":").replace("/", "|"): array
        for path, array in jax.tree.leaves_with_path(state)
    }
