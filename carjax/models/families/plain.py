"""Plain stacks of convolutions and two dense layers: AlexNet, OverFeat and VGG-16."""

from dataclasses import dataclass
from functools import partial

import flax.linen as nn
import jax

from carjax.models.convolution import max_pool
from carjax.models.families.architecture import Architecture
from carjax.models.layers import Conv, Linear, adaptive_mean_pool, mean_pool

DROPOUT = 0.5
# Without batch normalization, a network needs a low learning rate.
TUNING_RATE = 0.1


@dataclass(frozen=True)
class AlexNet(Architecture):
    """Krizhevsky's one-tower network of 2014, as torchvision has it."""

    tuning_rate = TUNING_RATE
    unused_tensors = r"classifier\.6\..*"
    checkpoint_names = (
        *((rf"^conv{n}\.conv", f"features.{at}") for n, at in enumerate((0, 3, 6, 8, 10), 1)),
        (r"^dense\.fc1", "classifier.1"),
        (r"^dense\.fc2", "classifier.4"),
    )

    def stages(self, precision: str) -> dict[str, nn.Module]:
        layer = partial(Layer, precision)
        return {
            "conv1": layer(64, 11, stride=4, padding=2, pool=3),
            "conv2": layer(192, 5, pool=3),
            "conv3": layer(384, 3),
            "conv4": layer(256, 3),
            "conv5": layer(256, 3, pool=3),
            "dense": Dense(precision, 4096),
        }


@dataclass(frozen=True)
class OverFeat(Architecture):
    """The fast model of Sermanet et al. 2014."""

    tuning_rate = TUNING_RATE

    def stages(self, precision: str) -> dict[str, nn.Module]:
        layer = partial(Layer, precision)
        return {
            "conv1": layer(96, 11, stride=4, padding=0, pool=2),
            "conv2": layer(256, 5, padding=0, pool=2),
            "conv3": layer(512, 3),
            "conv4": layer(1024, 3),
            "conv5": layer(1024, 3, pool=2),
            "dense": Dense(precision, 3072),
        }


# The features, the layers, and the first layer's index in timm's list, for each group.
VGG_GROUPS = ((64, 2, 0), (128, 2, 5), (256, 3, 10), (512, 3, 17), (512, 3, 24))


@dataclass(frozen=True)
class Vgg16(Architecture):
    """Simonyan and Zisserman 2015, as timm has it: the dense layers slide over a larger photo."""

    tuning_rate = TUNING_RATE
    unused_tensors = r"head\..*"
    checkpoint_names = (
        *(
            (rf"^conv{group}_{n + 1}\.conv", f"features.{first + 2 * n}")
            for group, (_, depth, first) in enumerate(VGG_GROUPS, 1)
            for n in range(depth)
        ),
        (r"^dense", "pre_logits"),
    )

    def stages(self, precision: str) -> dict[str, nn.Module]:
        layers = {
            f"conv{group}_{n}": Layer(precision, features, 3, pool=2 * (n == depth))
            for group, (features, depth, _) in enumerate(VGG_GROUPS, 1)
            for n in range(1, depth + 1)
        }
        return {**layers, "dense": SlidingDense(precision)}


class Layer(nn.Module):
    """A convolution, a max pooling of size `pool` unless that is 0, and ReLU."""

    precision: str
    features: int
    size: int
    stride: int = 1
    padding: int | None = None
    pool: int = 0

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        shape = (self.features, self.size, self.precision, self.stride, self.padding)
        x = Conv(*shape, use_bias=True, name="conv")(x)
        return nn.relu(max_pool(x, self.pool) if self.pool else x)


class Dense(nn.Module):
    precision: str
    hidden: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = adaptive_mean_pool(x, 6, 6).transpose(0, 3, 1, 2).reshape(len(x), -1)
        for name, features in (("fc1", self.hidden), ("fc2", 4096)):
            x = nn.Dropout(DROPOUT, deterministic=not train)(x)
            x = nn.relu(Linear(features, self.precision, name=name)(x))
        return x


class SlidingDense(nn.Module):
    """The dense layers as convolutions, averaged over the map."""

    precision: str

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = adaptive_mean_pool(x, max(x.shape[1], 7), max(x.shape[2], 7))
        x = nn.relu(Conv(4096, 7, self.precision, padding=0, use_bias=True, name="fc1")(x))
        x = nn.Dropout(DROPOUT, deterministic=not train)(x)
        return mean_pool(nn.relu(Conv(4096, 1, self.precision, use_bias=True, name="fc2")(x)))
