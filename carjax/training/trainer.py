"""The one training loop. It takes any task through its phases, from wherever it last stopped."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
from jax.sharding import Mesh

from carjax import sigterm
from carjax.data.masks import REFIT
from carjax.data.prefetch import prefetch
from carjax.data.splits import class_columns, class_numbers, model_numbers
from carjax.devices import all_gather, local_shard, make_mesh, replicate, replicated, shard
from carjax.errors import CarjaxError
from carjax.models.forward import COMPILER_OPTIONS
from carjax.models.network import Variables
from carjax.progress import progress_bar
from carjax.training.checkpoints import Checkpoints, History
from carjax.training.head_init import HeadInit
from carjax.training.losses import Batch
from carjax.training.sampler import Sampler, steps_per_epoch
from carjax.training.step import Scalars, TrainState, TrainStep
from carjax.training.task import Phase, Task
from carjax.training.writers import MetricWriter

log = logging.getLogger(__name__)

# Heads start at chance, where the loss is near ten.
DIVERGED_LOSS = 1e4
LOG_EVERY = 10  # Steps.
SHOWN_IN_LOG = ("/top1", "medium/joint_bayesian/eer", "val/parts/neighbors/pcp")


def table_batch(task: Task, phase: Phase) -> Batch:
    """Returns the labels of every row of the table, as one batch with no inputs."""
    table, trained = task.experiment.dataset.table, task.experiment.masks[REFIT].rows
    classes, models = np.full((2, len(table)), -1)
    classes[trained], models[trained] = class_numbers(table[trained]), model_numbers(table[trained])
    classes[table.select(pl.coalesce(class_columns(table)).is_null()).to_series()] = -1
    targets = {name: loss.targets() for name, loss in task.losses.items()}
    return Batch(None, None, task.labels(phase), classes, models, targets)


@dataclass(frozen=True)
class PhaseSetup:
    """A phase's compiled step and its batches."""

    task: Task
    phase: Phase
    step: TrainStep
    mesh: Mesh
    jitted: Any

    @classmethod
    def of(cls, task: Task, phase: Phase, mesh: Mesh | None = None) -> "PhaseSetup":
        experiment, size = task.experiment, len(phase.mask.rows)
        mesh = mesh or make_mesh(task.batch_size // experiment.config.train.accumulate)
        steps = phase.epochs * steps_per_epoch(size, task.batch_size)
        augmentation = task.inputs(phase).augmentation
        step = TrainStep(experiment, task.losses, augmentation, steps, size, task.move_labels)
        # The old state is donated, so that its memory holds the new one.
        options = {"out_shardings": replicated(mesh), "compiler_options": COMPILER_OPTIONS}
        return cls(task, phase, step, mesh, jax.jit(step, donate_argnums=0, **options))  # type: ignore[call-overload]

    def initial_state(self, heads: HeadInit) -> TrainState:
        return jax.jit(self.step.init)(self.task.inputs(self.phase).tuned, heads)

    def batches(self, start: int) -> Iterator[Batch]:
        """Yields this host's part of each batch from step `start` on, loaded ahead in threads."""
        task, rows, inputs = self.task, self.phase.mask.rows, self.task.inputs(self.phase)
        config, everything = task.experiment.config, table_batch(task, self.phase)
        balanced = everything.classes[rows] if config.train.balanced else None
        sampler = Sampler(rows, task.batch_size, config.seed, inputs.flips, balanced)

        def load(sampled: tuple[np.ndarray, np.ndarray]) -> Batch:
            rows, flipped = sampled
            batch = jax.tree.map(lambda array: array[rows], everything)
            return batch._replace(inputs=inputs.source.load(rows, flipped), flipped=flipped)

        sampled = map(sampler.batch, range(start, self.step.steps))
        local = (jax.tree.map(local_shard, batch) for batch in sampled)
        return prefetch(load, local, config.data.workers)

    def run(self, state: TrainState) -> Iterator[tuple[TrainState, Scalars]]:
        """Yields the state after each step, and that step's scalars, without waiting for them."""
        done, state = int(state.step), replicate(state, self.mesh)
        frozen = replicate(self.task.inputs(self.phase).frozen, self.mesh)
        for batch in self.batches(done):
            state, scalars = self.jitted(state, frozen, shard(batch, self.mesh))
            yield state, scalars


@dataclass(frozen=True)
class Trainer:
    workdir: Path
    writer: MetricWriter

    def fit(self, task: Task, name: str = "") -> tuple[Variables, History]:
        """Trains or resumes a task, and returns its tuned stages and heads on the host.

        A run's first task has no `name`. Any later one has checkpoints and events under its name.
        """
        checkpoints, history = Checkpoints(self.workdir / "checkpoints" / name), History()
        if resumed := checkpoints.step:
            log.info("Found a checkpoint: resuming from step %d.", resumed)
        self.writer.begin(name, resumed)
        end, probed = 0, None
        for phase in task.phases():
            start = end
            end += phase.epochs * steps_per_epoch(len(phase.mask.rows), task.batch_size)
            if resumed > end:
                continue
            setup = PhaseSetup.of(task, phase)
            state = setup.initial_state(probed or task.init_heads(phase))
            if resumed > start:
                state, history = checkpoints.restore(state)
            state = jax.device_get(
                _Loop(setup, checkpoints, history, self.writer, start).run(state)
            )
            heads = HeadInit(state.scalers, state.result().heads, state.reference)
            probed = heads if phase.probes else None
        return state.result(), history


@dataclass
class _Loop:
    """One phase: it logs, validates and saves. `start` counts the steps of the earlier phases."""

    setup: PhaseSetup
    checkpoints: Checkpoints
    history: History
    writer: MetricWriter
    start: int

    def run(self, state: TrainState) -> TrainState:
        task, phase, steps = self.setup.task, self.setup.phase, self.setup.step.steps
        config, done, epoch_steps = task.experiment.config, int(state.step), steps // phase.epochs
        losses = self.history.losses.setdefault(phase.title, [0.0] * phase.epochs)
        saved_at = time.monotonic()
        logged_at = done, saved_at
        pending: list[partial] = []

        def record(count: int, scalars: Scalars) -> None:
            nonlocal logged_at
            values = {name: float(value) for name, value in jax.device_get(scalars).items()}
            if not values["loss"] < DIVERGED_LOSS:
                raise self._diverged(count, f"the loss is {values['loss']:.3g}")
            losses[(count - 1) // epoch_steps] += values["loss"] / epoch_steps
            bar.set_postfix(loss=f"{values['loss']:.3f}", refresh=False)
            if (step := self.start + count) % LOG_EVERY == 0 or count in (1, steps):
                photos, now = (count - logged_at[0]) * task.batch_size, time.monotonic()
                values["photos_per_second"] = photos / max(now - logged_at[1], 1e-9)
                self.writer(step, {f"train/{name}": value for name, value in values.items()})
                logged_at = count, now

        with sigterm.deferred(), progress_bar(phase.title, steps, "step", done, delay=0) as bar:
            for count, (state, scalars) in enumerate(self.setup.run(state), done + 1):  # noqa: B020
                if pending:  # The step before this one, so that the device is not kept waiting.
                    pending.pop()()
                pending.append(partial(record, count, scalars))
                bar.update()
                is_due = count == steps or count % (config.eval.every * epoch_steps) == 0
                validates = phase.validates and is_due
                is_overdue = time.monotonic() - saved_at >= 60 * config.train.checkpoint_minutes
                is_overdue, stops = np.any(all_gather([is_overdue, sigterm.received()]), axis=0)
                if validates or count == steps or is_overdue or stops:
                    pending.pop()()
                    if not _is_finite(state):
                        raise self._diverged(count, "the weights are not finite")
                    if validates:
                        self._validate(state, count, count // epoch_steps)
                    self.checkpoints.save(self.start + count, state, self.history)
                    saved_at = time.monotonic()
                    logged_at = count, saved_at
                if stops:
                    log.warning("Saved step %d. The same command resumes.", self.start + count)
                    raise sigterm.Terminated
        return state

    def _validate(self, state: TrainState, count: int, epoch: int) -> None:
        evaluation, self.history.calibration = self.setup.task.validate(state.result())
        figures, step = evaluation.figures, self.start + count
        self.history.validations.append({"step": step, "epoch": epoch, **figures})
        self.history.lower_is_better = evaluation.lower_is_better
        self.writer(step, figures)
        if shown := [f"{n} {figures[n]:.3f}" for n in figures if n.endswith(SHOWN_IN_LOG)]:
            log.info("Epoch %d: %s", epoch, ", ".join(shown))

    def _diverged(self, count: int, sign: str) -> CarjaxError:
        kept = self.checkpoints.step
        return CarjaxError(
            f"Training diverged at step {self.start + count}: {sign}. "
            + (f"The last good checkpoint, of step {kept}, is kept. " if kept else "")
            + "Lower train.learning_rate, in a new workdir."
        )


@jax.jit
def _is_finite(state: TrainState) -> jax.Array:
    return jnp.stack([jnp.isfinite(array).all() for array in jax.tree.leaves(state)]).all()
