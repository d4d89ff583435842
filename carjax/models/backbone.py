"""A backbone: a chain of named stages from pixels to features, with their weights."""

import math
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, replace
from functools import cached_property
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import PIL

from carjax import trace_cache
from carjax.data import images, photo
from carjax.data.images import Cropper
from carjax.errors import CarjaxError
from carjax.feature_store import cache_key
from carjax.models.families.architecture import Architecture
from carjax.models.layers import cast_kernels
from carjax.models.precision import resolve_precision

IMAGE_SIZES = range(16, 2049)
# The code from a file to pixels, for a `cache_key`.
DECODING = images, photo, PIL.__version__

# Stage name -> that stage's Flax variables ("params", and "batch_stats" if it has any).
Weights = dict[str, Any]
PROJECTION = "projection"  # The name of the optional last stage.


class Projection(nn.Module):
    """A linear map of the pooled features. It starts orthogonal, and so nearly keeps cosines."""

    width: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        # Not called a kernel, so that it is never quantized or decayed.
        matrix = self.param("matrix", nn.initializers.orthogonal(), (x.shape[-1], self.width))
        return jnp.matmul(x, matrix, precision="highest")


@dataclass(frozen=True)
class Backbone:
    """Everything about a backbone but its weights. It is saved with a model, as JSON."""

    name: str
    architecture: Architecture
    image_size: int
    mean: Sequence[float]
    std: Sequence[float]
    interpolation: str
    precision: str = "float32"
    ellipse: bool = False  # Blanks the corners of the photo, which hold background.
    projection: int = 0  # The width of a last, linear stage, if there is one.
    coarse: bool = False  # Makes fewer tokens, for the first pass of a cascade.

    @cached_property
    def stages(self) -> dict[str, nn.Module]:
        stages = self.architecture.stages(self.precision)
        if self.coarse and (stem := self.architecture.coarse_stem(self.image_size, self.precision)):
            stages[next(iter(stages))] = stem
        return stages | {PROJECTION: Projection(self.projection)} if self.projection else stages

    def with_projection(self, width: int, weights: Weights, seed: int) -> tuple[Self, Weights]:
        """Returns the backbone and its weights with a projection of `width`, or none for zero.

        One that it already has is kept only if it has that width.
        """
        if width == self.projection:
            return self, weights
        weights = {name: stage for name, stage in weights.items() if name != PROJECTION}
        if width:
            pooled = self.feature_count(weights)
            if not 2 <= width <= pooled:
                raise CarjaxError(
                    f"model.projection is from 2 to {self.name}'s {pooled} features, not {width}."
                )
            initial = Projection(width).init(jax.random.key(seed), jnp.zeros((1, pooled)), False)
            weights[PROJECTION] = jax.device_get(initial)
        return replace(self, projection=width), weights

    def configured(
        self, precision: str, image_size: int | None = None, as_published: bool = False
    ) -> Self:
        """Returns the backbone at an image size, and at a precision with `auto` resolved.

        Only weights that stay `as_published` can be known to tolerate int8.
        """
        if image_size is not None and image_size not in IMAGE_SIZES:
            raise CarjaxError(f"model.image_size is from 16 to 2048 pixels, not {image_size}.")
        family, size = self.architecture, image_size or self.image_size
        int8 = as_published and family.tolerates_int8(size)
        precision = resolve_precision(precision, family.bfloat16_gains_on_cpu, int8)
        return replace(self, precision=precision, image_size=size)

    def split(self, weights: Weights, last_frozen: str) -> tuple[Weights, Weights]:
        """Returns the weights of the stages up to `last_frozen`, and those of the rest.

        `all` stops short of a projection, which is there to be trained.
        """
        names = list(self.stages)
        counts = {"none": 0, "all": len(names) - bool(self.projection)}
        counts |= {name: n for n, name in enumerate(names, 1)}
        if last_frozen not in counts:
            raise CarjaxError(f"model.frozen is one of {', '.join(counts)}; not {last_frozen!r}.")
        count = counts[last_frozen]
        if not jax.tree.leaves([weights[name] for name in names[count:]]):
            count = len(names)
        return {n: weights[n] for n in names[:count]}, {n: weights[n] for n in names[count:]}

    def cut_after(self, stage: str, weights: Weights) -> tuple[Weights, Weights]:
        """Returns those of `weights` up to and including `stage`, and those after it."""
        early = list(self.stages)[: list(self.stages).index(stage) + 1]
        late = {name: weights[name] for name in weights if name not in early}
        return {name: weights[name] for name in weights if name in early}, late

    def apply(self, weights: Weights, x: jax.Array) -> jax.Array:
        """Runs the stages that `weights` holds. The first stage of all takes uint8 pixels."""
        return self.run(weights, x, None)[0]

    def run(
        self, weights: Weights, x: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, Weights]:
        """As `apply`, but in training mode if there is a dropout key.

        It also returns the weights, with their updated batch statistics.
        """
        updated = {}
        for position, (name, stage) in enumerate(self.stages.items()):
            if name not in weights:
                continue
            if position == 0:
                x = (x / 255 - jnp.array(self.mean)) / jnp.array(self.std)
                x = x * _inside_ellipse(x.shape[1]) if self.ellipse else x
            train = key is not None
            keys = {} if key is None else {"dropout": jax.random.fold_in(key, position)}
            x, batch_stats = stage.apply(
                weights[name], x, train, rngs=keys, mutable=["batch_stats"]
            )
            if not x.size:
                raise ValueError(f"nothing is left of them after {name}.")
            updated[name] = {**weights[name], **batch_stats}
        return x, updated

    def for_inference(self, weights: Weights) -> Weights:
        """Returns the weights with their kernels already cast or quantized."""
        return cast_kernels(weights, self.precision)

    def initial_weights(self, key: jax.Array) -> Weights:
        return self._initialized(key)[0]

    def weight_shapes(self) -> Weights:
        return self._shapes[0]

    @property
    def maps(self) -> dict[str, tuple[int, int]]:
        """The side and the channels of each stage's output, where that is a map of the photo."""
        shapes = {name: self._shapes[1][name].shape for name in self.stages}
        return {
            name: (shape[1] if len(shape) == 4 else math.isqrt(shape[1]), shape[-1])
            for name, shape in shapes.items()
            if len(shape) > 2
        }

    @property
    def pooled_width(self) -> int:
        return self._shapes[1][list(self.stages)[-1]].shape[-1]

    @cached_property
    def _shapes(self) -> tuple[Weights, dict[str, Any]]:
        return trace_cache.cached(
            ("shapes", self), lambda: jax.eval_shape(self._initialized, jax.random.key(0))
        )

    def _initialized(self, key: jax.Array) -> tuple[Weights, dict[str, jax.Array]]:
        x, weights, outputs = jnp.zeros(self.pixels(1).shape), {}, {}
        for position, (name, stage) in enumerate(self.stages.items()):
            x, weights[name] = stage.init_with_output(jax.random.fold_in(key, position), x, False)
            outputs[name] = x
        return weights, outputs

    def feature_count(self, weights: Weights) -> int:
        """Returns the width of the features, and refuses an image size that is too small."""
        try:
            return self.output_shape(weights)[-1]
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise CarjaxError(
                f"{self.name} cannot take photos of {self.image_size} pixels: {error}"
                " Try a larger model.image_size."
            ) from error

    def output_shape(self, weights: Weights) -> tuple[int, ...]:
        """Returns the shape of what the first stages, which `weights` holds, give for one photo."""
        return self.jitted.eval_shape(weights, self.pixels(1)).shape[1:]

    def cache_key(self, weights: Weights, margin: float) -> str:
        """Returns the key for the output of the first stages, which `weights` holds."""
        return cache_key(self.lowered(weights), weights, astuple(self.cropper(margin)), DECODING)

    def lowered(self, weights: Weights) -> jax.stages.Lowered:
        return self.jitted.lower(weights, self.pixels(1))

    @cached_property
    def jitted(self) -> Any:
        return jax.jit(self.apply)

    def cropper(self, margin: float) -> Cropper:
        return Cropper(self.image_size, margin, self.interpolation)

    def pixels(self, count: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count, self.image_size, self.image_size, 3), jnp.uint8)

    def to_json(self) -> dict[str, Any]:
        return {"family": type(self.architecture).__name__, **asdict(self)}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        fields = dict(saved)
        if (family := fields.pop("family")) not in Architecture.families:
            raise CarjaxError(
                f"There is no backbone family {family}. Name its module with --plugin."
            )
        fields["architecture"] = Architecture.families[family](**fields["architecture"])
        return cls(**fields)


def _inside_ellipse(side: int) -> np.ndarray:
    offsets = (np.arange(side) + 0.5) / side - 0.5
    return (np.hypot(offsets, offsets[:, None]) <= 0.5)[..., None]
