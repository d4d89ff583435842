"""Lets a test trace and lower code for hardware that the machine does not have."""

import functools
import re
from contextlib import contextmanager
from unittest import mock

import jax
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax.sharding import Mesh
from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager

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


@functools.cache
def four_devices():
    """A mesh of a CPU client of its own, so that the other tests still see one device."""
    return Mesh(np.array(xla_client.make_cpu_client(num_devices=4).devices()), ("batch",))


def partitioned(lowered):
    """The program after XLA's own sharding propagation, with every gather written out."""
    resharding = "sdy-insert-explicit-reshards{enable-full-version=true},sdy-reshard-to-collectives"
    with mlir.make_ir_context():
        module = ir.Module.parse(lowered)
        passes = f"builtin.module(inline,sdy-propagation-pipeline,func.func({resharding}))"
        PassManager.parse(passes).run(module.operation)
        return module.operation.get_asm(large_elements_limit=8)


def gathered(program):
    """The shapes of the arrays that a `partitioned` program gathers from all its devices."""
    return re.findall(r"sdy\.all_gather.* : tensor<(.*)>", program)
