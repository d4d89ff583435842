"""Takes a network through the phases of its training, from wherever the last launch stopped."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict

from carjax.data.augmentation import Augmentation
from carjax.data.pipeline import TrainingOrder, steps_per_epoch
from carjax.data.splits import class_numbers, model_numbers
from carjax.data.table import Dataset
from carjax.devices import Devices
from carjax.evaluators.calibration import sharpened
from carjax.evaluators.examiner import Calibration, Examiner
from carjax.evaluators.loop import Passes
from carjax.evaluators.roles import Role, Roles
from carjax.evaluators.verification_plan import Verification
from carjax.inference.saved import SavedModel
from carjax.jobs.outcome import Outcome
from carjax.jobs.results import plan_verification
from carjax.models.backbone import Weights
from carjax.models.network import Network, Variables, unit_length
from carjax.training.feature_cache import Features
from carjax.training.loop import Feed, Loop
from carjax.training.optimizer import make_optimizer
from carjax.training.prefix import Prefix, augmentation_of
from carjax.training.start import Start
from carjax.training.state import State
from carjax.training.step import Targets, Update

SCALER_PHOTOS = 20_000


@dataclass(frozen=True)
class Phase:
    title: str
    role: Role
    epochs: int
    heads_only: bool = False
    validates: bool = False


def train_and_test(
    config: ConfigDict,
    workdir: Path,
    dataset: Dataset,
    network: Network,
    weights: Weights,
    lean: bool,
    name: str = "",
    features: Features | None = None,
) -> Outcome:
    """With `features`, the heads train on those, and the backbone has no part in it."""
    devices = Devices.dividing(config.train.batch_size // config.train.accumulate)
    passes = Passes.for_config(config, devices)
    frozen, verification, why_no_verifier = weights, None, None
    if features is None:
        frozen, tuned = network.backbone.split(weights, config.model.frozen)
        size = network.backbone.feature_count(weights)
        tuned_on = (dataset.table["split"] == "train").to_numpy() & bool(tuned)
        verification, why_no_verifier = plan_verification(dataset, config, tuned_on, size)
    roles = Roles.of(dataset.table, config.data.split_seed)
    trainer = Trainer(config, dataset, roles, network, weights, verification, passes, features)
    with Loop.opened(workdir, name, passes, lean) as loop:
        variables = trainer.train(loop)
        results = trainer.examiner.test(variables)
        for metric, value in results.metrics.items():
            if not metric.startswith("val/"):
                loop.events.add_scalar(metric, value, loop.checkpoints.step)
    variables, verified = jax.device_get(variables), results.verification
    model = SavedModel(
        network,
        variables._replace(backbone=frozen | variables.backbone),
        config.data.margin,
        _calibration_of(loop).familiar_from,
        verified.verifier if verified else None,
        verification.calibrator(verified) if verification and verified else None,
        why_no_verifier,
    )
    return Outcome(model, results.metrics, results, [loop.notes])


@dataclass
class Trainer:
    config: ConfigDict
    dataset: Dataset
    roles: Roles
    network: Network
    weights: Weights
    verification: Verification | None
    passes: Passes
    features: Features | None = None

    def train(self, loop: Loop) -> Variables:
        """Returns the calibrated variables, less the stages whose output is cached."""
        start, probed = 0, None
        for phase in self._phases():
            batches = steps_per_epoch(len(phase.role.rows), self.config.train.batch_size)
            steps = range(start, start := start + phase.epochs * batches)
            if loop.checkpoints.step > steps.stop:
                continue
            state = self._run(phase, steps, loop, probed)
            reached = Start(state.scalers, state.variables({}).heads, state.anchors)
            probed = jax.device_get(reached) if phase.heads_only else None
        variables = state.variables(self.prefix.frozen)
        heads = sharpened(jax.device_get(variables.heads), _calibration_of(loop).sharpness)
        return variables._replace(heads=self.passes.devices.replicate(heads))

    @cached_property
    def prefix(self) -> Prefix:
        config = self.config
        return self._prefix(config.model.frozen, augmentation_of(config), config.augment.flip)

    @cached_property
    def examiner(self) -> Examiner:
        inputs = self.prefix.inputs
        return Examiner(
            self.network, self.dataset, self.roles, self.verification, inputs, self.passes
        )

    def _phases(self) -> list[Phase]:
        settings = self.config.train
        rounds = [("Training", self.roles.train, True)]
        if settings.refit and len(self.roles.val.rows):
            rounds.append(("Refitting", self.roles.final(), False))
        phases = []
        for title, role, validates in rounds:
            if settings.probe_epochs:
                phases.append(Phase("Probing", role, settings.probe_epochs, heads_only=True))
            phases.append(Phase(title, role, settings.epochs, validates=validates))
        return phases

    def _prefix(self, last_frozen: str, augmentation: Augmentation, flip: bool) -> Prefix:
        if self.features is not None:
            return Prefix(self.features, {}, {}, Augmentation())
        backbone, photos = self.network.backbone, (self.dataset.table, self.config.data.margin)
        flipped = self.roles.final().rows if flip else None
        halves = backbone.split(self.weights, last_frozen)
        return Prefix.of(backbone, *halves, *photos, augmentation, flipped, self.passes)

    def _run(self, phase: Phase, steps: range, loop: Loop, probed: Start | None) -> State:
        config, table, rows = self.config, self.dataset.table, phase.role.rows
        flip = config.augment.flip and not phase.heads_only and self.features is None
        prefix = self._prefix("all", Augmentation(), False) if phase.heads_only else self.prefix
        models = np.full(len(table), -1)
        models[rows] = model_numbers(table[rows])
        optimizer = make_optimizer(config.train, self.network.backbone, len(steps))
        update = Update(self.network, optimizer, config, prefix.augmentation, len(rows))
        start = probed or self._fresh_start(prefix, rows)
        initial_state = jax.jit(update.initial_state, static_argnums=2)
        state = loop.state_at(steps, initial_state(prefix.tuned, start, int(models.max()) + 1))
        classes = class_numbers(table[rows]) if config.train.balanced else None
        feed = Feed(
            prefix.inputs,
            Targets(phase.role.labels(self.network, table, np.arange(len(table))), models),
            TrainingOrder(rows, config.train.batch_size, config.seed, flip, classes),
            len(table) if isinstance(prefix.inputs, Features) else None,
        )

        def validate(state: State) -> dict[str, float]:
            metrics, calibration = self.examiner.validate(state.variables(prefix.frozen))
            loop.notes["calibration"] = asdict(calibration)
            return metrics

        validation = validate if phase.validates else None
        return loop.run(phase.title, steps, update, state, prefix.frozen, feed, validation)

    def _fresh_start(self, prefix: Prefix, rows: np.ndarray) -> Start:
        if prefix.tuned:
            return Start.plain(self.network, self.network.backbone.feature_count(self.weights))
        rows, features = rows[:: len(rows) // SCALER_PHOTOS + 1], prefix.inputs
        if not isinstance(features, Features):
            features = self._prefix("all", Augmentation(), False).inputs
        embeddings = np.asarray(unit_length(features[rows]))
        return Start.fitted(self.network, self.config, self.dataset.table[rows], embeddings)


def _calibration_of(loop: Loop) -> Calibration:
    return Calibration(**loop.notes.get("calibration", {}))
