"""A part-based run: train the detectors or take an earlier run's, then classify what they find."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax

from carjax.data.augmentation import flip_boxes, move_boxes
from carjax.data.part_boxes import part_names
from carjax.data.table import TEST, TRAIN
from carjax.errors import CarjaxError
from carjax.evaluators import Evaluators
from carjax.evaluators.evaluator import Evaluation, Predict
from carjax.experiment import Experiment
from carjax.metrics import TASKS, Metric, metric_name
from carjax.models.backbone import Weights
from carjax.models.features import CachedFeatures
from carjax.models.heads.head import Parameters
from carjax.models.network import Variables
from carjax.models.saved import SavedModel
from carjax.models.text import TextTower
from carjax.parts.evaluator import PartsEvaluator
from carjax.parts.losses import detector_losses, jitter
from carjax.parts.model import PartModel, PartWeights
from carjax.parts.regions import as_grid
from carjax.training.classification import ClassificationTask, evaluate_model
from carjax.training.head_init import HeadInit
from carjax.training.losses import Batch, Loss, Outputs
from carjax.training.task import BackboneInputs, Outcome, Phase, Task
from carjax.training.trainer import Trainer

log = logging.getLogger(__name__)

DETECTORS = "detectors"  # The key of their parameters among the training state's heads.
WITHOUT_PARTS = "without_parts"


@dataclass(eq=False)
class DetectorLoss(Loss):
    model: PartModel

    def __call__(self, params: Parameters, outputs: Outputs, batch: Batch, key: jax.Array) -> Any:
        def of_one_photo(grid: jax.Array, boxes: tuple, key: jax.Array) -> dict[str, jax.Array]:
            jitter_key, dropout_key, loss_key = jax.random.split(key, 3)
            variables, rngs = {"params": outputs.params[DETECTORS]}, {"dropout": dropout_key}
            amount = self.experiment.config.parts.jitter
            grid, truth, proposals = jitter(grid, boxes, amount, jitter_key)
            detectors = self.model.detectors.bind(variables, rngs=rngs)
            return detector_losses(detectors, grid, truth, proposals, loss_key)

        grids, boxes = as_grid(outputs.features), (batch.labels["truth"], batch.labels["proposals"])
        return jax.vmap(of_one_photo)(grids, boxes, jax.random.split(key, len(grids)))


class PartsTask(Task):
    """Trains the detectors, or takes an `earlier` run's, and then trains the classifier."""

    def __init__(
        self,
        experiment: Experiment,
        weights: Weights,
        tower: TextTower | None,
        earlier: SavedModel | None,
    ) -> None:
        network, settings = experiment.network, experiment.config.parts
        self._classifiers, self._stages, self._tower = experiment, weights, tower
        self.experiment = replace(experiment, network=replace(network, heads={}))
        self._trained: PartWeights | None = None
        if earlier and earlier.parts:
            learned, self._trained = PartModel.from_saved(earlier)
            for field in ("proposals", "stage"):
                if settings[field] not in (None, value := getattr(learned, field)):
                    raise CarjaxError(
                        f"The run of init_from was trained with parts.{field}={value}."
                    )
            model = PartModel.configured(network.backbone, learned.names, settings)
            self.model = replace(model, stage=learned.stage)
        elif names := part_names(experiment.dataset):
            self.model = PartModel.configured(network.backbone, names, settings)
        else:
            raise CarjaxError(
                f"The training photos in {experiment.dataset.root} have no part boxes. Train the"
                " detectors on photos that do, and name that run with --config.init_from=RUN."
            )
        self._evaluator = PartsEvaluator(experiment, self.model)

    def run(self, trainer: Trainer) -> Outcome:
        stages, weights, histories = self._stages, self._trained, []
        inputs, cached = BackboneInputs(self._evaluator.pixels), set[str]()
        if weights is None:
            variables, history = trainer.fit(self)
            stages, inputs, histories = stages | variables.backbone, self._inputs, [history]
            weights = self._validate(variables)[1]
            early = self.model.backbone.cut_after(self.model.stage, stages)[0]
            cached = early.keys() - {*inputs.frozen, *inputs.tuned}
        remaining = {name: stage for name, stage in stages.items() if name not in cached}
        evaluation, features = self._evaluator.test(stages, weights, inputs.source, remaining)
        model = SavedModel(self._classifiers.network, Variables({}, {}, {}), 0.0)
        outcome = (
            self._classify(trainer, features)
            if model.network.heads
            else Outcome(model, Evaluation())
        )
        model = replace(
            outcome.model,
            variables=outcome.model.variables._replace(backbone=stages),
            margin=0.0,
            why_no_verifier="it is part-based",
            parts=self.model.saved(weights),
        )
        histories += outcome.histories
        return Outcome(model, evaluation | outcome.test, tuple(histories), outcome.test_embeddings)

    @property
    def batch_size(self) -> int:
        return self.experiment.config.parts.batch_size

    @cached_property
    def losses(self) -> dict[str, Loss]:
        return {DETECTORS: DetectorLoss(self.experiment, self.model)}

    def phases(self) -> list[Phase]:
        mask, epochs = self.experiment.masks[TRAIN], self.experiment.config.train.epochs
        return [Phase("Training detectors", mask, epochs, validates=True)]

    def inputs(self, phase: Phase) -> BackboneInputs:
        return self._inputs

    def init_heads(self, phase: Phase) -> HeadInit:
        return HeadInit({}, {DETECTORS: self.model.init(self.experiment.config.seed)}, {})

    def labels(self, phase: Phase) -> dict[str, Any]:
        return {"truth": self._evaluator.truth, "proposals": self._evaluator.proposals}

    def move_labels(self, batch: Batch, affine_maps: jax.Array | None) -> Batch:
        boxes = dict(batch.labels)
        for key, names in (("truth", self.model.kinds), ("proposals", [])):
            if boxes[key] is not None:
                boxes[key] = flip_boxes(boxes[key], names, batch.flipped)
        if affine_maps is not None:
            boxes = jax.tree.map(lambda each: move_boxes(each, affine_maps), boxes)
        return batch._replace(labels=boxes)

    def validate(self, variables: Variables) -> tuple[Evaluation, dict[str, Any]]:
        return self._validate(variables)[0], {}

    def _validate(self, variables: Variables) -> tuple[Evaluation, PartWeights]:
        stages = self._inputs.frozen | variables.backbone
        return self._evaluator.validate(stages, variables.heads[DETECTORS], self._inputs.source)

    @cached_property
    def _inputs(self) -> BackboneInputs:
        backbone, config = self.model.backbone, self.experiment.config
        halves = backbone.split(self._stages, config.model.frozen)
        frozen, tuned = (backbone.cut_after(self.model.stage, half)[0] for half in halves)
        photos, rows = self._evaluator.whole_photos, self._evaluator.rows(TRAIN)
        return BackboneInputs.of(backbone, frozen, tuned, photos, 0, config, rows)

    def _classify(self, trainer: Trainer, features: Any) -> Outcome:
        """Trains the classifier twice, to show what the parts' features add."""

        def train(name: str, weight: float) -> Outcome:
            inputs = self.model.weighted(features, weight)
            experiment = replace(
                self._classifiers, feature_count=inputs.shape[1], features_are_fixed=True
            )
            task = ClassificationTask(experiment, {}, self._tower, CachedFeatures(inputs))
            return task.run(trainer, name)

        outcome = train("classifier", self.model.weight)
        if not self.model.weight:
            return outcome
        log.info("Again without the parts' features, to compare.")
        baseline, compared = train(WITHOUT_PARTS, 0), {}
        for name, value in baseline.figures.items():
            split, _, bare = name.partition("/")
            if split in ("test", "val") and not bare.startswith(TASKS):
                metric = Metric(value, higher_is_better=name not in baseline.lower_is_better)
                compared[metric_name(f"{WITHOUT_PARTS}/{bare}", split)] = metric
        return replace(outcome, test=outcome.test | Evaluation(compared))


def evaluate_part_model(saved: SavedModel, experiment: Experiment) -> Outcome:
    """Tests a saved part-based model on an experiment's data."""
    (model, weights), stages = PartModel.from_saved(saved), saved.variables.backbone
    evaluator = PartsEvaluator(experiment, model)
    evaluation, features = evaluator.test(stages, weights, evaluator.pixels, stages)
    if not saved.network.heads:
        if experiment.dataset.parts.is_empty():
            log.warning("The run knows only parts, and this data has none to score them against.")
        return Outcome(saved, evaluation)
    experiment = replace(experiment, feature_count=model.feature_count())
    predict = Predict(experiment, saved.variables, model.weighted(features).__getitem__, TEST)
    outcome = evaluate_model(saved, Evaluators(experiment), predict)
    return replace(outcome, test=evaluation | outcome.test)
