"""The rules for settings that have no effect on this data, or with this backbone."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax

from carjax.config.building import is_assigned
from carjax.config.effects import TUNE_THE_FEATURES, Rule
from carjax.data.table import TEST, TRAIN, VAL
from carjax.experiment import Experiment
from carjax.models.heads import OTHER
from carjax.models.registry import BACKBONES
from carjax.models.saved import SavedModel
from carjax.training.adapters import is_adapted
from carjax.training.classification import ClassificationTask
from carjax.training.head_init import HeadInit
from carjax.training.losses import Batch, Loss, Outputs
from carjax.training.trainer import table_batch


def data_rules(
    experiment: Experiment, own_splits: set[str], has_text: bool, earlier: SavedModel | None
) -> Iterator[Rule]:
    config, heads = experiment.config, experiment.network.heads
    for split in own_splits & {VAL, TEST}:
        yield f"data.{split}_fraction", f"since the data has its own {split} split. Unset it"
    for name in config.heads:
        if name not in heads and not (name == OTHER and heads.keys() - config.heads.keys()):
            reason = "without such a head: the training photos lack its labels, or its weight is 0"
            yield f"heads.{name}.*", reason
    if not has_text:
        reason = "without a text tower. Use a published backbone that has one, such as the default"
        yield "heads.*.text_prior heads.*.opposites", reason
    if config.train.adapter_rank and not _tunes_dense_layers(experiment):
        yield "train.adapter_rank", "unless the tuned stages have dense layers, as a ViT's do"
    if earlier:
        backbone, name = earlier.network.backbone, config.model.backbone
        names = {
            name,
            str(Path(name).expanduser().resolve()),
            getattr(BACKBONES.get(name), "hub_id", ""),
        }
        if is_assigned(config, "model.backbone") and backbone.name not in names:
            yield "model.backbone", f"with init_from, whose backbone is {backbone.name}. Unset one"
        size = "model.image_size"
        if is_assigned(config, size) and experiment.network.backbone.image_size != config[size]:
            yield size, "with init_from's part detectors, which keep their own. Unset it"


def _tunes_dense_layers(experiment: Experiment) -> bool:
    backbone = experiment.network.backbone
    tuned = backbone.split(backbone.weight_shapes(), experiment.config.model.frozen)[1]
    return any(is_adapted(*leaf) for leaf in jax.tree.leaves_with_path(tuned))


def loss_rules(experiment: Experiment) -> Iterator[Rule]:
    """Some loss must train the heads. On fixed features, no other trains what is kept."""
    config, network, width = experiment.config, experiment.network, experiment.feature_count
    further, has_own = set(config.losses) - {"heads"}, "heads" in config.losses
    if not further or config.parts.enabled or (has_own and not experiment.features_are_fixed):
        return
    task, rng = ClassificationTask(experiment, {}), np.random.default_rng(0)
    rows = rng.choice(experiment.masks[TRAIN].rows, 64)
    batch: Batch = jax.tree.map(lambda a: a[rows], table_batch(task, task.phases()[0]))
    features = rng.normal(0, width**-0.5, (len(rows), width)).astype(np.float32)
    batch = batch._replace(inputs=features, flipped=np.zeros(len(rows), bool))
    init, key = HeadInit.plain(network, width, 0), jax.random.key(0)
    logits = {name: np.zeros((len(rows), head.width)) for name, head in network.heads.items()}
    heads, params = jax.tree.map(lambda a: rng.normal(size=np.shape(a)), (logits, init.params))

    def total(loss: Loss, heads: dict, params: dict) -> jax.Array:
        outputs = Outputs(features, features, heads, params, init.reference, len(rows))
        return optax.tree.sum(loss(loss.init(key), outputs, batch, key))

    def trains_heads(name: str) -> bool:
        grads = jax.jit(jax.grad(partial(total, task.losses[name]), (0, 1)))(heads, params)
        return any(map(np.any, jax.tree.leaves(grads)))

    on_embeddings = sorted(name for name in further if not trains_heads(name))
    if on_embeddings and experiment.features_are_fixed:
        yield (
            "losses",
            f"with {on_embeddings[0]}, which uses only the embeddings, {TUNE_THE_FEATURES}",
        )
    elif len(on_embeddings) == len(config.losses):
        reason = "Add `heads`. With heads.NAME.backbone_share=0, a head leaves the features alone"
        yield "losses", f"on the heads, which would be saved untrained. {reason}"
