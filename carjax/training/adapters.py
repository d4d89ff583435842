"""Low-rank adapters (Hu et al. 2022): a dense layer's kernel changes by the product of two."""

from typing import Any

import jax
import jax.numpy as jnp

# With this factor, a step of Adam moves an adapted kernel about as far as a plain one.
SCALE = 10.0


def with_adapters(params: Any, rank: int, key: jax.Array) -> Any:
    """Replaces each dense kernel by two factors whose product starts at zero."""
    leaves, structure = jax.tree.flatten_with_path(params)

    def adapter(kernel: jax.Array, key: jax.Array) -> dict[str, jax.Array]:
        inputs, outputs = kernel.shape
        down = jax.random.normal(key, (inputs, rank)) * inputs**-0.5
        return {"down": down, "up": jnp.zeros((rank, outputs))}

    arrays = [
        adapter(array, jax.random.fold_in(key, n)) if is_adapted(path, array) else array
        for n, (path, array) in enumerate(leaves)
    ]
    return jax.tree.unflatten(structure, arrays)


def is_adapted(path: Any, array: jax.Array) -> bool:
    return path[-1].key == "kernel" and array.ndim == 2


def merged(initial: Any, params: Any) -> Any:
    """Returns `params` as the network takes them, each adapter added to its `initial` kernel."""

    def merge(kernel: jax.Array, own: Any) -> jax.Array:
        if not isinstance(own, dict):
            return own
        return kernel + SCALE * jnp.matmul(own["down"], own["up"], precision="highest")

    return jax.tree.map(merge, initial, params)
