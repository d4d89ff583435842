"""Lets a test trace and lower code for hardware that the machine does not have."""

import re
from contextlib import contextmanager
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo

from carjax.models import hardware
from carjax.models.hardware import Hardware

H100 = Hardware("cuda", 9)
V100 = Hardware("cuda", 7)


@contextmanager
def pretend(target):
    """Inside, carjax chooses precisions and kernels for `target`, and JAX finds a cuDNN."""
    with (
        mock.patch.object(hardware, "target", lambda: target),
        mock.patch.object(fused_attention_stablehlo, "check_cudnn_version", lambda: 91900),
        _TARGET(target),
    ):
        yield


# Part of the key of JAX's caches, so that a trace for one target is never reused for another.
_TARGET = jax.make_user_context()


def lower_for_cuda(function, *arguments):
    """The StableHLO text of a function, jitted or not. The arguments may be just shapes."""
    jitted = function if hasattr(function, "trace") else jax.jit(function)
    return jitted.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def tf32_products(lowered):
    """The float32 products and convolutions that a GPU is free to run as TF32."""
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", lowered)
    assert products
    return [line for line in products if re.search(r": \(\S*f32>", line) and "HIGHEST" not in line]
