"""The real training and evaluation steps, lowered for four H100s and then partitioned."""

import dataclasses
import re
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from conftest import CLASSES_ONLY, small
from fake_hardware import (
    H100,
    four_devices,
    gathered,
    lower_for_cuda,
    partitioned,
    pretend,
    tf32_products,
)

from carjax.data.augmentation import Augmentation
from carjax.devices import batch_sharded, replicated
from carjax.evaluators.verification_plan import Plan
from carjax.jobs.train import TrainingJob
from carjax.models import detr
from carjax.models.backbone import Backbone
from carjax.models.detector import Detector
from carjax.models.families.architecture import Architecture
from carjax.models.families.clip import Clip
from carjax.models.families.convnext import ConvNeXt
from carjax.models.families.densenet import DenseNet
from carjax.models.families.dinov2 import Dinov2
from carjax.models.families.efficientnet import EfficientNet, MobileNetV3
from carjax.models.families.googlenet import GoogLeNet
from carjax.models.families.inception import InceptionResNetV2, InceptionV4
from carjax.models.families.mobilenet import MobileNet
from carjax.models.families.plain import AlexNet, OverFeat, Vgg16
from carjax.models.families.resnet import ResNet, TransformersResNet
from carjax.models.families.siglip import Siglip
from carjax.models.families.vit import TimmVit, Vit
from carjax.models.network import Network, Variables
from carjax.models.registry import CENTERED
from carjax.parts.model import PartWeights
from carjax.parts.priors import Priors
from carjax.parts.task import PartsTask
from carjax.training.classification import ClassificationTask
from carjax.training.trainer import PhaseSetup
from carjax.verification.protocol import verify

BATCH = 44
TRANSFORMER = (16, 16, 1, 2, 24, 8)  # Nine patches: an odd count, and even with a class token.
FAMILIES = [
    (AlexNet(), 99),
    (OverFeat(), 99),
    (Vgg16(), 32),
    (GoogLeNet(), 32),
    (InceptionV4(), 32),
    (InceptionResNetV2(), 32),
    (ResNet((1,), bottleneck=False, width=8), 16),
    (TransformersResNet((1,), bottleneck=True, width=8), 16),
    (DenseNet((1, 1), growth=4), 16),
    (ConvNeXt((1, 1), width=4), 16),
    (MobileNet(0.25), 16),
    (EfficientNet(0.3, 0.3), 16),
    (MobileNetV3(large=False, width=0.5), 16),
    (TimmVit(*TRANSFORMER), 24),
    (Vit(*TRANSFORMER), 16),
    (Clip(*TRANSFORMER), 24),
    (Siglip(*TRANSFORMER), 24),
    (Dinov2(16, 1, 1, 2, 42), 28),
]
TUNED = {"model.frozen": "none", "train.batch_size": BATCH, "train.refit": False}


def shortened(architecture, size, precision):
    """A backbone with only the first stage of each class, which is enough to meet every layer."""
    backbone = Backbone("test", architecture, size, *CENTERED, "bilinear").configured(precision)
    stages, firsts = backbone.stages, {}
    for name, stage in stages.items():
        firsts.setdefault(type(stage), name)
    for name in [*stages][:-1]:
        if name not in firsts.values():
            del stages[name]
    return backbone


def shapes(tree, sharding):
    def shape(array):
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        return jax.ShapeDtypeStruct(array.shape, dtype, sharding=sharding)

    return jax.tree.map(shape, tree)


def lower(jitted, *arguments):
    """Lowers a function whose last argument is a batch, and whose others are on every device."""
    *params, batch = arguments
    mesh = four_devices()
    return lower_for_cuda(
        jitted, *shapes(params, replicated(mesh)), shapes(batch, batch_sharded(mesh))
    )


def lower_training(task):
    phase = task.phases()[0]
    setup, inputs = PhaseSetup.of(task, phase, four_devices()), task.inputs(phase)
    state = jax.eval_shape(
        lambda tuned: setup.step.init(tuned, task.init_heads(phase)), inputs.tuned
    )
    return lower(setup.jitted, state, inputs.frozen, next(setup.batches(0)))


def assert_suits_gpus(lowered, precision, splits_attention=True):
    if precision == "float32":
        assert tf32_products(lowered) == []
    else:
        assert re.search(r"(dot_general|convolution).*: \(\S*x(bf16|i8)>", lowered)
    program = partitioned(lowered)
    assert '{"batch"}' in program
    assert gathered(program) == []
    # cuDNN's attention gets its operands as they are, so all that have rows must be split.
    calls = re.findall(r"custom_call @CustomSPMDPartitioning\((.*?)\)", program)
    for line in calls if splits_attention else ():
        for operand in re.findall(r"%\d+", line):
            made = re.search(rf"^ *{operand}(:\d)? = .*", program, re.M)[0]
            assert '[{"batch"}' in made or "tensor<0x" in made


def experiment_of(name, changes, folder):
    return TrainingJob(small(name, changes), folder).experiment


def with_backbone(experiment, backbone):
    network = Network(backbone, experiment.network.heads)
    return dataclasses.replace(experiment, network=network, feature_count=backbone.pooled_width)


@pytest.fixture(autouse=True)
def without_source_locations():
    """Recording them takes much of the time of lowering."""
    limit = jax.config.jax_traceback_in_locations_limit
    jax.config.update("jax_traceback_in_locations_limit", 0)
    yield
    jax.config.update("jax_traceback_in_locations_limit", limit)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    changes = CLASSES_ONLY | TUNED | {"heads.tree.structure": "flat", "train.optimizer": "sgd"}
    return experiment_of("compcars", changes, tmp_path_factory.mktemp("plain"))


def test_every_family_is_lowered():
    ours = {n for n, kind in Architecture.families.items() if kind.__module__.startswith("carjax.")}
    assert ours == {type(architecture).__name__ for architecture, _ in FAMILIES}


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize(("family", "size"), FAMILIES, ids=[type(f).__name__ for f, _ in FAMILIES])
def test_a_familys_steps(plain, family, size, precision):
    with pretend(H100):
        backbone = shortened(family, size, precision)
        weights = backbone.weight_shapes()
        task = ClassificationTask(with_backbone(plain, backbone), weights)
        cast = jax.eval_shape(backbone.for_inference, weights)
        programs = [lower(task._forward.jitted, cast, backbone.pixels(BATCH))]
        if precision != "int8":  # It has no gradient.
            programs.append(lower_training(task))
    for lowered in programs:
        assert_suits_gpus(lowered, precision)
        is_fused = hasattr(family, "num_attention_heads") and precision != "float32"
        assert ("CustomSPMDPartitioning" in lowered) == is_fused


def test_a_step_with_every_head_loss_and_augmentation(tmp_path):
    changes = {f"augment.{field.name}": 0.1 for field in dataclasses.fields(Augmentation)}
    changes |= {"train.accumulate": 2, "train.batch_size": 2 * BATCH, "train.average": 0.1}
    changes |= {"losses": ("heads", "arcface"), "train.clip_norm": 1.0}
    experiment = experiment_of("compcars", TUNED | changes, tmp_path)
    with pretend(H100):
        backbone = shortened(Siglip(*TRANSFORMER), 24, "float32")
        task = ClassificationTask(with_backbone(experiment, backbone), backbone.weight_shapes())
        assert_suits_gpus(lower_training(task), "float32")
        network, heads = task.experiment.network, task.init_heads(task.phases()[0])
        variables = Variables({}, heads.scalers, heads.params)
        features = np.zeros((BATCH, backbone.pooled_width), np.float32)
        predict = network.heads_pass("predict", variables).jitted
        assert tf32_products(lower_for_cuda(predict, variables, features)) == []


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_parts_steps(tmp_path, precision):
    changes = {"model.image_size": 32, "parts.batch_size": BATCH, "train.optimizer": "sgd"}
    experiment = experiment_of("part_rcnn", CLASSES_ONLY | TUNED | changes, tmp_path)
    with pretend(H100):
        backbone = shortened(Dinov2(16, 1, 1, 2, 56), 56, precision)
        stages = backbone.weight_shapes()
        task = PartsTask(with_backbone(experiment, backbone), stages, None, None)
        assert_suits_gpus(lower_training(task), precision)

        model, evaluator = task.model, task._evaluator
        pixels, truth = backbone.pixels(BATCH), evaluator.truth[:BATCH]
        detectors = jax.eval_shape(partial(model.init, 0))
        early = backbone.cut_after(model.stage, stages)[0]
        detect = evaluator._detect_pass.jitted
        assert_suits_gpus(lower(detect, (early, detectors), (pixels, None)), precision)
        found = detect.eval_shape((early, detectors), (pixels, None))
        priors = jax.eval_shape(Priors.fitted, truth, found.pose)
        weights = PartWeights(detectors, priors, np.zeros(4, np.float32))
        describe = jax.jit(lambda params, batch: model.describe(*params, *batch))
        assert_suits_gpus(
            lower(describe, (stages, weights), (pixels, None, truth[:, 0])), precision
        )
        if precision == "float32":  # These have no backbone.
            assert_suits_gpus(
                lower(evaluator._count_pass.jitted, priors, (found, truth)), precision
            )
            assert tf32_products(lower_for_cuda(Priors.fitted, truth, found.pose)) == []


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_detectors_step(precision):
    network = detr.Detr(detr.DetrSize(16, 8, 2, 1, 3, 2, (1,)), precision)
    forward = partial(Detector._forward, SimpleNamespace(network=network, vehicles=[1]))
    pixels = np.zeros((BATCH, 24, 24, 3), np.uint8)
    with pretend(H100):
        weights = jax.eval_shape(network.init, jax.random.key(0), np.float32(pixels))
        # It runs on one device. Its first queries are the same for every photo, and so not split.
        assert_suits_gpus(lower(forward, weights, pixels), precision, splits_attention=False)


def test_the_verifiers_fit(tmp_path):
    """Every host fits it on one device, so only its precision matters."""
    plan = Plan.of(experiment_of("compcars", {"verifier.svm": True}, tmp_path))
    validation, test = (
        trial._replace(features=np.zeros((len(trial.features), 64), np.float32))
        for trial in (plan.problem.validation, plan.problem.test)
    )
    problem = plan.problem._replace(validation=validation, test=test)
    assert tf32_products(lower_for_cuda(verify, problem, plan.settings)) == []


def test_a_gather_is_noticed():
    reverse = jax.jit(lambda rows: rows[::-1], out_shardings=replicated(four_devices()))
    assert gathered(partitioned(lower(reverse, np.zeros((BATCH, 3))))) == [f"{BATCH}x3xf32"]
