"""The one training loop. It takes any task through its phases, from wherever it last stopped."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from carjax import sigterm
from carjax.data.masks import REFIT
from carjax.data.prefetch import prefetch
from carjax.data.splits import class_numbers, leaf_numbers, model_numbers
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
SHOWN_IN_LOG = ("/top1", "medium/joint_bayesian/eer", "val/parts/neighbors/pcp", "/map@r")


def table_batch(task: Task, phase: Phase) -> Batch:
    """Returns the labels of every row of the table, as one batch with no inputs."""
    table, trained = task.experiment.dataset.table, task.experiment.masks[REFIT].rows
    classes, models = np.full((2, len(table)), -1)
    classes[trained], models[trained] = leaf_numbers(table[trained]), model_numbers(table[trained])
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
        per_class, classes = config.train.samples_per_class, None
        if per_class:
            classes = everything.classes[rows]
        elif config.train.balanced:
            classes = class_numbers(task.experiment.dataset.table[rows])
        sampler = Sampler(rows, task.batch_size, config.seed, inputs.flips, classes, per_class)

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
    """Runs one phase, and logs, validates and saves. `start` counts the earlier phases' steps.

    In its methods, `count` is the number of this phase's steps that are done.
    """

    setup: PhaseSetup
    checkpoints: Checkpoints
    history: History
    writer: MetricWriter
    start: int

    def __post_init__(self) -> None:
        self._config, self._steps = self.setup.task.experiment.config, self.setup.step.steps
        phase = self.setup.phase
        self._epoch_steps = self._steps // phase.epochs
        self._epoch_losses = self.history.losses.setdefault(phase.title, [0.0] * phase.epochs)

    def run(self, state: TrainState) -> TrainState:
        phase, done = self.setup.phase, int(state.step)
        self._restart_clocks(done)
        previous = None  # A step's scalars are read during the next, so that no device waits.
        bar = progress_bar(phase.title, self._steps, "step", done, delay=0)
        with sigterm.deferred(), bar:
            for count, (state, scalars) in enumerate(self.setup.run(state), done + 1):  # noqa: B020
                if previous is not None:
                    self._record(count - 1, previous, bar)
                previous, is_last = scalars, count == self._steps
                bar.update()
                ends_interval = count % (self._config.eval.every * self._epoch_steps) == 0
                validates = phase.validates and (is_last or ends_interval)
                is_overdue, stops = self._reasons_to_save()
                if validates or is_last or is_overdue or stops:
                    self._record(count, scalars, bar)
                    previous = None
                    self._save(state, count, validates)
                if stops:
                    log.warning("Saved step %d. The same command resumes.", self.start + count)
                    raise sigterm.Terminated
        return state

    def _restart_clocks(self, count: int) -> None:
        self._saved_at = self._logged_at = time.monotonic()
        self._logged_count = count

    def _reasons_to_save(self) -> np.ndarray:
        """Returns whether any host finds a checkpoint overdue, and whether any has had SIGTERM."""
        is_overdue = time.monotonic() - self._saved_at >= 60 * self._config.train.checkpoint_minutes
        return np.any(all_gather([is_overdue, sigterm.received()]), axis=0)

    def _record(self, count: int, scalars: Scalars, bar: Any) -> None:
        """Waits for a step's scalars, checks its loss, and now and then writes them."""
        values = {name: float(value) for name, value in jax.device_get(scalars).items()}
        if not values["loss"] < DIVERGED_LOSS:
            raise self._diverged(count, f"the loss is {values['loss']:.3g}")
        self._epoch_losses[(count - 1) // self._epoch_steps] += values["loss"] / self._epoch_steps
        bar.set_postfix(loss=f"{values['loss']:.3f}", refresh=False)
        if (step := self.start + count) % LOG_EVERY == 0 or count in (1, self._steps):
            photos, now = (
                (count - self._logged_count) * self.setup.task.batch_size,
                time.monotonic(),
            )
            values["photos_per_second"] = photos / max(now - self._logged_at, 1e-9)
            self.writer(step, {f"train/{name}": value for name, value in values.items()})
            self._logged_count, self._logged_at = count, now

    def _save(self, state: TrainState, count: int, validates: bool) -> None:
        if not _is_finite(state):
            raise self._diverged(count, "the weights are not finite")
        if validates:
            self._validate(state, count, count // self._epoch_steps)
        self.checkpoints.save(self.start + count, state, self.history)
        self._restart_clocks(count)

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
