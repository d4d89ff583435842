"""The arithmetic of a backbone's products. Weights, sums and norms always stay in float32."""

import jax
import jax.numpy as jnp
from numpy._core._multiarray_umath import __cpu_features__

from carjax.errors import CarjaxError

PRECISIONS = ("float32", "bfloat16")
HIGHEST = jax.lax.Precision.HIGHEST


def resolve_precision(name: str, gains_on_cpu: bool) -> str:
    """`auto` is bfloat16 where this hardware and this backbone run faster in it."""
    if name in PRECISIONS:
        return name
    if name != "auto":
        raise CarjaxError(f"The precision is auto, float32 or bfloat16, not {name!r}.")
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        faster = gains_on_cpu and __cpu_features__.get("AVX512BF16", False)
    else:
        faster = float(getattr(device, "compute_capability", "8.0")) >= 8.0
    return "bfloat16" if faster else "float32"


def product(subscripts: str, left: jax.Array, right: jax.Array, precision: str) -> jax.Array:
    """An einsum of two arrays at `precision`, returned in float32."""
    if precision == "float32":
        return jnp.einsum(subscripts, left, right, precision=HIGHEST)
    # Before 0.12, XLA's fast CPU kernel for bfloat16 is the one that writes float32.
    writes_float32 = jax.__version_info__ < (0, 12) and jax.default_backend() == "cpu"
    return jnp.einsum(
        subscripts,
        left.astype(precision),
        right.astype(precision),
        preferred_element_type=jnp.float32 if writes_float32 else precision,
    ).astype(jnp.float32)
