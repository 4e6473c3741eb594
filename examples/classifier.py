"""A small classifier of MNIST digits, for the Laplace and influence examples."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

from examples import data, models

BATCH = 250


def logits(params: models.Params, x: jax.Array) -> jax.Array:
    hidden = jnp.tanh(x @ params["hidden"]["w"] + params["hidden"]["b"])
    return hidden @ params["head"]["w"] + params["head"]["b"]


def loss(params: models.Params, batch: Any) -> jax.Array:
    x, y = batch
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, x), y).mean()


def in_batches(x: np.ndarray, y: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    return [(x[i : i + BATCH], y[i : i + BATCH]) for i in range(0, len(x), BATCH)]


def train(x: np.ndarray, y: np.ndarray, l2: float, steps: int, seed: int = 0) -> models.Params:
    """Minimises the loss plus `l2 / 2 * |params|²`. The curvature does not care with what."""
    rng = np.random.default_rng(seed)
    params = {"hidden": models.layer(rng, 784, 100), "head": models.layer(rng, 100, 10)}
    rate = optax.linear_schedule(1e-2, 0, steps)
    tx = optax.chain(optax.add_decayed_weights(l2), optax.adam(rate))

    @jax.jit
    def step(params: Any, state: Any, batch: Any) -> Any:
        updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _, rows in zip(trange(steps, desc="train"), data.shuffled(len(x), BATCH, seed)):
        params, state = step(params, state, (x[rows], y[rows]))
    return params
