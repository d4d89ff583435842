"""The usual task: heads on a backbone that is frozen, tuned at its top, or tuned whole."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
import polars as pl

from carjax.data.masks import REFIT
from carjax.data.splits import class_columns
from carjax.data.table import TEST, TRAIN, VAL, VERIFICATION_TRAIN, in_split
from carjax.errors import CarjaxError
from carjax.evaluators import Evaluators
from carjax.evaluators.calibration import Calibration, calibrate
from carjax.evaluators.evaluator import Evaluation, Predict
from carjax.experiment import Experiment
from carjax.models.backbone import Weights
from carjax.models.cascade import is_doubtful
from carjax.models.features import CachedFeatures, cached_features
from carjax.models.forward import Batched
from carjax.models.network import Variables, unit_length
from carjax.models.saved import SavedModel
from carjax.models.scaler import SCALER_PHOTOS
from carjax.models.text import TextTower
from carjax.training.cross_validation import cross_validated
from carjax.training.head_init import HeadInit
from carjax.training.losses import Loss, build_losses
from carjax.training.sampler import steps_per_epoch
from carjax.training.task import BackboneInputs, Outcome, Phase, Task
from carjax.training.trainer import Trainer

log = logging.getLogger(__name__)

# A run is checked for collapse on this many training photos, once it has taken this many steps.
COLLAPSE_PHOTOS, COLLAPSE_STEPS = 64, 30
MAX_SAVED_EMBEDDINGS = 20_000


@dataclass(eq=False)
class ClassificationTask(Task):
    """With `features`, the heads train on those, and the backbone takes no part."""

    experiment: Experiment
    weights: Weights
    tower: TextTower | None = None
    features: CachedFeatures | None = None

    def run(self, trainer: Trainer, name: str = "") -> Outcome:
        """Trains, calibrates and tests the heads."""
        experiment, evaluators = self.experiment, self.evaluators
        variables, history = trainer.fit(self, name)
        calibration = Calibration(**history.calibration)
        if better := cross_validated(self):
            temperatures = {**calibration.temperatures, **better.temperatures}
            calibration = replace(better, temperatures=temperatures)
        variables = variables._replace(
            temperatures={head: np.float32(t) for head, t in calibration.temperatures.items()}
        )
        predict = Predict(experiment, variables, self._embedder(variables), TEST)
        self._refuse_collapse(predict)
        model = SavedModel(
            experiment.network,
            variables._replace(backbone=self.weights | variables.backbone),
            experiment.config.data.margin,
            calibration.unfamiliar_below,
            familiarity=calibration.familiarity,
            cascade=experiment.config.model.cascade,
        )
        outcome = evaluate_model(model, evaluators, predict)
        figures = outcome.test.figures
        trainer.writer(trainer.writer.step, {n: figures[n] for n in figures if n[:4] != "val/"})
        trained = None if variables.backbone else self._sample(experiment.masks[REFIT].rows)[1]
        return replace(outcome, histories=(history,), train_embeddings=trained)

    @cached_property
    def losses(self) -> dict[str, Loss]:
        return build_losses(self.experiment)

    @cached_property
    def evaluators(self) -> Evaluators:
        return Evaluators(self.experiment)

    def phases(self) -> list[Phase]:
        settings, masks = self.experiment.config.train, self.experiment.masks
        phases = [Phase("Training", masks[TRAIN], settings.epochs, validates=True)]
        if settings.refit and len(masks[VAL].rows):
            phases.append(Phase("Refitting", masks[REFIT], settings.epochs))
        if not settings.probe_epochs:
            return phases
        probe = partial(Phase, "Probing", epochs=settings.probe_epochs, probes=True)
        return [each for phase in phases for each in (probe(phase.mask), phase)]

    def inputs(self, phase: Phase) -> BackboneInputs:
        return self._frozen_inputs if phase.probes else self._inputs

    def init_heads(self, phase: Phase) -> HeadInit:
        experiment, config = self.experiment, self.experiment.config
        if self.inputs(phase).tuned:
            return HeadInit.plain(experiment.network, experiment.feature_count, config.seed)
        table, embeddings = self._sample(phase.mask.rows)
        return HeadInit.fitted(experiment.network, config, table, embeddings, self.tower)

    def labels(self, phase: Phase) -> dict[str, Any]:
        return self.experiment.labels(phase.mask)

    def validate(self, variables: Variables) -> tuple[Evaluation, dict[str, Any]]:
        experiment, calibration = self.experiment, Calibration()
        network, mask = experiment.network, experiment.masks[VAL]
        predict = Predict(experiment, variables, self._embedder(variables), VAL)
        if len(mask.rows):
            features = predict(experiment.dataset.table[mask.rows]).features
            labels = jax.tree.map(lambda array: array[mask.rows], experiment.labels(mask))
            outputs = network.heads_pass(None, variables)(features)
            calibration = calibrate(network.heads, outputs, labels)
        temperatures = {head: np.float32(t) for head, t in calibration.temperatures.items()}
        predict.variables = variables._replace(temperatures=temperatures)
        return self.evaluators(predict), asdict(calibration)

    def _sample(self, rows: np.ndarray) -> tuple[pl.DataFrame, np.ndarray]:
        """Returns evenly spaced rows of the table, and their embeddings before any tuning."""
        rows = rows[:: len(rows) // SCALER_PHOTOS + 1]
        embeddings = unit_length(self._frozen_inputs.source.load(rows))
        return self.experiment.dataset.table[rows], embeddings

    @cached_property
    def _inputs(self) -> BackboneInputs:
        if self.features is not None:
            return BackboneInputs(self.features)
        experiment, config = self.experiment, self.experiment.config
        backbone, table = experiment.network.backbone, experiment.dataset.table
        frozen, tuned = backbone.split(self.weights, config.model.frozen)
        rows = experiment.masks[REFIT].rows
        return BackboneInputs.of(backbone, frozen, tuned, table, config.data.margin, config, rows)

    @cached_property
    def _frozen_inputs(self) -> BackboneInputs:
        """The features of the backbone as it starts, with no augmentation."""
        if not self._inputs.frozen and not self._inputs.tuned:
            return BackboneInputs(self._inputs.source)
        experiment, config = self.experiment, self.experiment.config
        backbone, table = experiment.network.backbone, experiment.dataset.table
        source, margin = self._inputs.source, config.data.margin
        shortcut = (source, self._inputs.tuned) if isinstance(source, CachedFeatures) else None
        return BackboneInputs(
            cached_features(backbone, self.weights, margin, table, config, shortcut=shortcut)
        )

    @cached_property
    def _forward(self) -> Batched:
        return Batched.from_config(self.experiment.network.backbone.apply, self.experiment.config)

    def _embedder(self, variables: Variables) -> Callable[[np.ndarray], np.ndarray]:
        """Returns a function from rows of the table to their features under `variables`."""
        if not variables.backbone:
            return self._frozen_inputs.source.load
        source, stages = self._inputs.source, self._inputs.frozen | variables.backbone
        forward = self._forward.bind(stages)
        return lambda rows: forward.over(lambda n: source.load(rows[n]), len(rows), "Evaluating")

    def _refuse_collapse(self, predict: Predict) -> None:
        """Fails a run whose classifiers give one answer to training photos of different classes."""
        table = self.experiment.dataset.rows(TRAIN)
        turn = pl.int_range(pl.len()).over(class_columns(table))  # Each class, one after another.
        predictions = predict(table.sort(turn, maintain_order=True).head(COLLAPSE_PHOTOS))
        constant = {}
        for name, probabilities in predictions.probabilities.items():
            labels = predictions.labels[name]
            is_classifier = any(
                name in head.answer_names and not head.attribute
                for head in self.experiment.network.heads.values()
            )
            if is_classifier and len(np.unique(labels[labels >= 0])) > 1:
                constant[name] = len(np.unique(probabilities.argmax(-1))) == 1
        if not constant or not all(constant.values()):
            return
        message = f"The model gives every photo the same {' and '.join(constant)}."
        epochs = self.experiment.config.train.epochs
        if epochs * steps_per_epoch(len(table), self.batch_size) < COLLAPSE_STEPS:
            log.warning("%s It has taken too few steps to learn. Raise train.epochs.", message)
        else:
            raise CarjaxError(
                f"Training collapsed. {message} Lower train.learning_rate, in a new workdir."
            )


def evaluate_model(model: SavedModel, evaluators: Evaluators, predict: Predict) -> Outcome:
    """Runs the evaluators on the test split, and adds what they fitted to the model."""
    if model.cascade:
        _answer_coarsely(model, predict)
    evaluation = evaluators(predict)
    tested = predict(predict.experiment.dataset.rows(TEST).head(MAX_SAVED_EMBEDDINGS))
    return Outcome(replace(model, **evaluation.fitted), evaluation, (), tested.embeddings)


def _answer_coarsely(model: SavedModel, predict: Predict) -> None:
    """Has the heads take the coarse pass's features wherever prediction would."""
    network, table = model.network, predict.experiment.dataset.table
    rows = np.flatnonzero(table.select(in_split(TEST, VERIFICATION_TRAIN)).to_series())
    if not len(rows):
        return
    backbone, config = replace(network.backbone, coarse=True), predict.experiment.config
    coarse = cached_features(backbone, model.variables.backbone, model.margin, table[rows], config)
    predictions = network.heads_pass("predict", model.variables)(coarse.features)
    heads = [network.heads[name] for name in model.trained_on.get("heads", network.heads)]
    kept = ~is_doubtful(heads, predictions, model.cascade)
    log.info("The coarse pass answers %.1f%% of the test photos.", 100 * kept.mean())
    predict.answer_from(rows[kept], coarse.features[kept])
