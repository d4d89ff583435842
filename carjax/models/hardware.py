"""What carjax knows about the hardware that it compiles for.

Every choice of precision or kernel asks `hardware.target()`, so a test that replaces that one
function can trace any step for another machine.
"""

import functools
from dataclasses import dataclass

from archspec.cpu.detect import detected_info

from carjax.devices import first_device


@dataclass(frozen=True)
class Hardware:
    platform: str  # "cpu", "cuda", "tpu", or "gpu" for a GPU that is not NVIDIA's.
    compute_capability: int = 0  # The major version, on CUDA: 8 for an A100, 9 for an H100.
    cpu_features: frozenset[str] = frozenset()  # As Linux names them, such as "avx512_bf16".


@functools.cache
def target() -> Hardware:
    """Describes this process's first device."""
    device = first_device()
    if device.platform == "cpu":
        # Not `archspec.cpu.host()`, which drops features when a virtual machine hides another.
        return Hardware("cpu", cpu_features=frozenset(detected_info().features))
    if device.platform != "gpu":
        return Hardware(device.platform)
    # JAX calls every maker's device a "gpu". Only NVIDIA's have a number here; AMD's say "gfx942".
    major = getattr(device, "compute_capability", "").split(".")[0]
    return Hardware("cuda", int(major)) if major.isdigit() else Hardware("gpu")
