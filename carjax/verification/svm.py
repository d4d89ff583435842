"""The CompCars paper's baseline: an SVM with a degree-2 kernel on two joined PCA vectors.

The kernel (1 + z.z')^2 is the inner product of outer products of (z, 1), so the SVM is one
quadratic form. Fitted as that, it needs no matrix of 100,000 by 100,000 pairs.
"""

import jax
import jax.numpy as jnp
import optax

STEPS, BATCH_SIZE, LEARNING_RATE = 400, 256, 0.2


def score(form: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    joined = jnp.concatenate([first, second, jnp.ones((len(first), 1))], -1)
    return (joined @ form * joined).sum(-1)


def fit(
    features: jax.Array, first: jax.Array, second: jax.Array, same: jax.Array, included: jax.Array
) -> jax.Array:
    """Minimizes the hinge loss at C = 1, on the `included` pairs of rows of `features`."""
    optimizer = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, STEPS))
    count = included.sum()

    def loss(form: jax.Array, pairs: jax.Array) -> jax.Array:
        scores = score(form, features[first[pairs]], features[second[pairs]])
        hinge = optax.hinge_loss(scores, 2 * same[pairs] - 1).mean()
        return hinge + (form**2).sum() / (2 * count)

    def step(state: tuple, pairs: jax.Array) -> tuple[tuple, None]:
        form, moments = state
        update, moments = optimizer.update(jax.grad(loss)(form, pairs), moments)
        return (form + update, moments), None

    form = jnp.zeros((2 * features.shape[1] + 1,) * 2)
    batches = jax.random.choice(
        jax.random.key(0), len(same), (STEPS, BATCH_SIZE), p=included / count
    )
    return jax.lax.scan(step, (form, optimizer.init(form)), batches)[0][0]
