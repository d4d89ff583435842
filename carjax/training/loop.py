"""The training loop: one phase of a run, from any step to its end."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict
from tensorboardX import SummaryWriter

from carjax.data.pipeline import Inputs, TrainingOrder, prefetched, steps_per_epoch
from carjax.devices import Devices, is_process_zero, local_shard, on_any_host
from carjax.errors import CarjaxError
from carjax.evaluators.loop import Passes
from carjax.models.backbone import Weights
from carjax.progress import progress_bar
from carjax.training.checkpoints import Checkpoints
from carjax.training.state import State
from carjax.training.step import Batch, Losses, Update

log = logging.getLogger(__name__)

# Heads start at chance, where the loss is near ten.
DIVERGED_LOSS = 1e4
# Hosts agree on whether a checkpoint is due, which makes them wait, only this often.
STEPS_BETWEEN_CLOCK_CHECKS = 10
LOGGED = ("/top1", "medium/joint_bayesian/eer", "val/parts/neighbors/pcp")


@dataclass(frozen=True)
class Feed:
    """The batches of one phase. `targets` has a row for each row of the table."""

    inputs: Inputs
    targets: Any
    order: TrainingOrder
    # Cached features hold a row's flipped view this far on. Pixels are flipped in the step.
    flipped_offset: int | None

    def load(self, step: int) -> Batch:
        rows, flipped = map(local_shard, self.order.batch(step))
        targets = jax.tree.map(lambda array: array[rows], self.targets)
        if self.flipped_offset is None:
            return Batch(self.inputs[rows], flipped, targets)
        return Batch(self.inputs[rows + self.flipped_offset * flipped], None, targets)


@dataclass
class Loop:
    """What the phases of a run share. `notes` is saved with each checkpoint."""

    devices: Devices
    checkpoints: Checkpoints
    events: SummaryWriter
    workers: int
    notes: dict[str, Any]

    @classmethod
    @contextmanager
    def opened(cls, workdir: Path, name: str, passes: Passes, lean: bool) -> Iterator[Self]:
        """A run's first loop has no `name`. Any later one has folders of that name."""
        checkpoints = Checkpoints(workdir / "checkpoints" / name)
        if checkpoints.step:
            log.info("Found a checkpoint: resuming from step %d.", checkpoints.step)
        events = SummaryWriter(
            workdir / name,
            purge_step=checkpoints.step + 1,
            write_to_disk=is_process_zero() and not lean,
        )
        with closing(events):
            yield cls(
                passes.devices, checkpoints, events, passes.workers, {"history": [], "losses": {}}
            )

    def state_at(self, steps: range, initial: State) -> State:
        """On the devices: the checkpoint's state if it lies among `steps`, or else `initial`."""
        if self.checkpoints.step <= steps.start:
            return self.devices.replicate(initial)
        state, self.notes = self.checkpoints.restore(initial, self.devices)
        return state

    def run(
        self,
        title: str,
        steps: range,
        update: Update,
        state: State,
        frozen: Weights,
        feed: Feed,
        validate: Callable[[State], dict[str, float]] | None,
    ) -> State:
        """`steps` are counted over the whole run, and `state.step` from the start of the phase."""
        config, done = update.config, int(state.step)
        epoch_steps = steps_per_epoch(update.photos, config.train.batch_size)
        step_once = update.jitted(out_shardings=self.devices.replicated)
        batches = prefetched(feed.load, range(done, len(steps)), self.workers)
        pending: list[Losses] = []
        saved_at = time.monotonic()
        by_epoch = self.notes["losses"].setdefault(title, [0.0] * (len(steps) // epoch_steps))

        def record_pending(count: int) -> None:
            loss = self._record(pending.pop(), steps.start + count)
            by_epoch[(count - 1) // epoch_steps] += loss / epoch_steps
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)

        with progress_bar(title, len(steps), "step", done, delay=0) as bar:
            for count, batch in enumerate(batches, done + 1):
                state, losses = step_once(state, frozen, self.devices.split(batch))
                step = steps.start + count
                if pending:  # The step before this one, so that the device is not kept waiting.
                    record_pending(count - 1)
                pending.append(losses)
                bar.update()
                validates = count == len(steps) or (
                    validate is not None and count % (config.eval.every * epoch_steps) == 0
                )
                if validates or _checkpoint_is_due(config, count, saved_at):
                    record_pending(count)
                    if not _is_finite(state):
                        raise self._diverged(step, "the weights are not finite")
                    if validates and validate:
                        self._note_validation(step, count // epoch_steps, validate(state))
                    self.checkpoints.save(step, state, self.notes)
                    self.events.flush()
                    saved_at = time.monotonic()
        return state

    def _record(self, losses: Losses, step: int) -> float:
        values = {name: float(loss) for name, loss in losses.items()}
        total = sum(values.values())
        if not total < DIVERGED_LOSS:
            raise self._diverged(step, f"the loss is {total:.3g}")
        if step % STEPS_BETWEEN_CLOCK_CHECKS == 0 or step == 1:
            self.events.add_scalar("train/loss", total, step)
            for name, value in values.items():
                self.events.add_scalar(f"train/loss/{name}", value, step)
        return total

    def _note_validation(self, step: int, epoch: int, metrics: dict[str, float]) -> None:
        self.notes["history"].append({"step": step, "epoch": epoch, **metrics})
        for name, value in metrics.items():
            self.events.add_scalar(name, value, step)
        shown = [n for n in metrics if n.endswith(LOGGED)]
        if shown:
            log.info("Epoch %d: %s", epoch, ", ".join(f"{n} {metrics[n]:.3f}" for n in shown))

    def _diverged(self, step: int, sign: str) -> CarjaxError:
        kept = self.checkpoints.step
        return CarjaxError(
            f"Training diverged at step {step}: {sign}. "
            + (f"The last good checkpoint, of step {kept}, is kept. " if kept else "")
            + "Lower train.learning_rate, in a new workdir."
        )


def _checkpoint_is_due(config: ConfigDict, count: int, saved_at: float) -> bool:
    if jax.process_count() > 1 and count % STEPS_BETWEEN_CLOCK_CHECKS:
        return False
    return bool(on_any_host(time.monotonic() - saved_at >= 60 * config.train.checkpoint_minutes))


@jax.jit
def _is_finite(state: State) -> jax.Array:
    return jnp.stack([jnp.isfinite(array).all() for array in jax.tree.leaves(state)]).all()
