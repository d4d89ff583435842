"""A part-based run: train the detectors or take an earlier run's, then classify what they find."""

import copy
import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from carjax.config import override
from carjax.data.part_boxes import part_names
from carjax.data.pipeline import TrainingOrder, steps_per_epoch
from carjax.data.table import Dataset
from carjax.devices import Devices
from carjax.errors import CarjaxError
from carjax.evaluators.loop import Passes
from carjax.evaluators.roles import Roles
from carjax.inference.saved import SavedModel
from carjax.jobs.outcome import Outcome
from carjax.jobs.part_examiner import PartExaminer
from carjax.jobs.trainer import train_and_test
from carjax.models.backbone import Weights
from carjax.models.network import Network, Variables
from carjax.parts.finder import PartFinder, PartWeights
from carjax.training.feature_cache import Features
from carjax.training.loop import Loop
from carjax.training.optimizer import make_optimizer
from carjax.training.part_step import DETECTORS, BoxTargets, PartFeed, PartUpdate
from carjax.training.prefix import Prefix, augmentation_of
from carjax.training.start import Start
from carjax.training.state import State

log = logging.getLogger(__name__)

WITHOUT_PARTS = "without_parts"


def plan_parts(
    config: ConfigDict, dataset: Dataset, network: Network, earlier: SavedModel | None
) -> tuple[PartFinder, PartWeights | None]:
    """The finder, and its weights if they come from `init_from` and need no training."""
    settings = config.parts
    if earlier and earlier.finder:
        learned = earlier.finder
        for field, value in (("proposals", learned.proposals), ("stage", learned.stage)):
            if settings[field] not in (None, value):
                raise CarjaxError(f"{config.init_from} was trained with parts.{field}={value}.")
        finder = PartFinder.configured(network.backbone, learned.names, settings)
        return replace(finder, stage=learned.stage), earlier.parts
    if not (names := part_names(dataset)):
        raise CarjaxError(
            f"The training photos in {dataset.root} have no part boxes. Train the detectors on"
            " photos that do, and name that run with --config.init_from=RUN."
        )
    return PartFinder.configured(network.backbone, names, settings), None


@dataclass
class PartJob:
    config: ConfigDict
    workdir: Path
    dataset: Dataset
    network: Network
    finder: PartFinder
    lean: bool

    def run(self, stages: Weights, weights: PartWeights | None) -> Outcome:
        """`stages` are the backbone's, and `weights` the detectors' if they are trained."""
        notes: list[dict[str, Any]] = []
        if weights is None:
            prefix = self._cached_maps(stages)
            with Loop.opened(self.workdir, "", self.examiner.passes, self.lean) as loop:
                tuned, weights = self._train_detectors(prefix, loop)
            stages, notes = stages | tuned, [loop.notes]
        else:
            prefix = self.examiner.pixels()
        model = SavedModel(self.network, Variables(stages, {}, {}), 0.0, parts=weights)
        model = replace(model, finder=self.finder, why_no_verifier="it is part-based")
        rows = np.arange(len(self.dataset.table)) if self.network.heads else self.roles.test.rows
        outcome, features = self.examiner.examine(model, prefix, rows, self.config.parts.given_box)
        outcome = replace(outcome, notes=notes)
        return self._with_classifier(outcome, features) if self.network.heads else outcome

    @cached_property
    def roles(self) -> Roles:
        return Roles.of(self.dataset.table, self.config.data.split_seed)

    @cached_property
    def examiner(self) -> PartExaminer:
        devices = Devices.dividing(self.config.parts.batch_size // self.config.train.accumulate)
        return PartExaminer(self.finder, self.dataset, Passes.for_config(self.config, devices))

    def _cached_maps(self, stages: Weights) -> Prefix:
        backbone, config = self.network.backbone, self.config
        frozen, tuned = (
            backbone.cut_after(self.finder.stage, half)[0]
            for half in backbone.split(stages, config.model.frozen)
        )
        flipped = np.flatnonzero(self.roles.train.classes) if config.augment.flip else None
        photos, passes = self.examiner.whole_photos, self.examiner.passes
        return Prefix.of(
            backbone, frozen, tuned, photos, 0, augmentation_of(config), flipped, passes
        )

    def _train_detectors(self, prefix: Prefix, loop: Loop) -> tuple[Weights, PartWeights]:
        """Returns the stages that were tuned with them, too."""
        size = {"train.batch_size": self.config.parts.batch_size}
        config, examiner = override(copy.deepcopy(self.config), size), self.examiner
        train, val = (np.flatnonzero(role.classes) for role in (self.roles.train, self.roles.val))
        steps = range(config.train.epochs * steps_per_epoch(len(train), config.train.batch_size))
        optimizer = make_optimizer(config.train, self.network.backbone, len(steps))
        update = PartUpdate(
            self.network, optimizer, config, prefix.augmentation, len(train), self.finder
        )
        start = Start({}, {DETECTORS: self.finder.initial_parameters(config.seed)}, {})
        state = loop.state_at(steps, jax.jit(update.initial_state)(prefix.tuned, start, 0))
        feed = PartFeed(
            prefix.inputs,
            BoxTargets(examiner.truth, examiner.proposals),
            TrainingOrder(train, config.train.batch_size, config.seed, config.augment.flip, None),
            len(self.dataset.table) if isinstance(prefix.inputs, Features) else None,
        )

        def validated(state: State) -> tuple[PartWeights, dict[str, float]]:
            stages, _, heads = state.variables(prefix.frozen)
            return examiner.validated(stages, heads[DETECTORS], prefix.inputs, train, val)

        title = "Training detectors"
        state = loop.run(
            title, steps, update, state, prefix.frozen, feed, lambda s: validated(s)[1]
        )
        return jax.device_get((state.variables({}).backbone, validated(state)[0]))

    def _with_classifier(self, outcome: Outcome, features: Features) -> Outcome:
        """The classifier is trained twice, to show what the parts' features add."""

        def classified(name: str, weight: float) -> Outcome:
            inputs = replace(features, distinct=self.finder.weighted(features.distinct, weight))
            job = self.config, self.workdir, self.dataset, self.network
            return train_and_test(*job, {}, self.lean, name, inputs)

        ours, metrics = classified("classifier", self.finder.weight), dict(outcome.scores)
        if self.finder.weight:
            log.info("Again without the parts' features, to compare.")
            for name, value in classified(WITHOUT_PARTS, 0).metrics.items():
                split, _, figure = name.partition("/")
                if split in ("test", "val") and not figure.startswith("attributes/"):
                    metrics[f"{'val/' * (split == 'val')}{WITHOUT_PARTS}/{figure}"] = value
        variables = ours.model.variables._replace(backbone=outcome.model.variables.backbone)
        model = replace(outcome.model, variables=variables, familiar_from=ours.model.familiar_from)
        scores, notes = metrics | ours.scores, outcome.notes + ours.notes
        return replace(outcome, model=model, results=ours.results, scores=scores, notes=notes)
