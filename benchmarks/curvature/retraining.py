"""How well scores predict retraining on random subsets: the linear datamodeling score.

Park et al., TRAK: Attributing Model Behavior at Scale, 2023.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.stats
from jax.flatten_util import ravel_pytree

import kfac_tags as kt
from examples import classifier, data, models, transformer

QUERIES, STEPS = 50, 300


class Task(NamedTuple):
    loss: Callable[[Any, Any], jax.Array]
    init: Callable[[int], Any]  # takes a seed
    examples: Any  # the last ones are the queries
    rate: float
    l2: float
    batch: int | None  # None takes all examples at each step
    subsets: int
    seeds: int


def digits() -> Task:
    pixels, y = data.digits()
    x, rows = pixels.reshape(-1, 14, 2, 14, 2).mean((2, 4)), np.r_[:1000, -QUERIES:0]

    def init(seed: int) -> Any:
        rng = np.random.default_rng(seed)
        return {"hidden": models.layer(rng, 196, 32), "head": models.layer(rng, 32, 10)}

    return Task(
        classifier.loss, init, (x.reshape(len(y), -1)[rows], y[rows]), 3e-2, 3e-3, None, 100, 3
    )


def language() -> Task:
    """A transformer of one block and width 32, on sequences of 32 bytes."""
    train, rest = data.text()
    windows = np.r_[next(data.windows(train, 512, 32)), next(data.windows(rest, QUERIES, 32))]
    init = functools.partial(models.init_transformer, blocks=1, width=32, length=32)
    return Task(transformer.loss, init, windows, 1e-2, 1e-3, 16, 50, 2)


def take(examples: Any, rows: Any) -> Any:
    return jax.tree.map(lambda a: jnp.asarray(a)[rows], examples)


def train(task: Task, params: Any, rows: jax.Array, seed: int) -> Any:
    """Adam on the loss of some `rows` of the examples, plus `l2 / 2 * |params|²`."""
    rate = optax.linear_schedule(task.rate, 0, STEPS)
    tx = optax.chain(optax.add_decayed_weights(task.l2), optax.adam(rate))

    def step(carry: Any, key: jax.Array) -> tuple[Any, None]:
        chosen = jax.random.choice(key, rows, (task.batch,), False) if task.batch else rows
        gradient = jax.grad(task.loss)(carry[0], take(task.examples, chosen))
        updates, state = tx.update(gradient, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    keys = jax.random.split(jax.random.key(seed), STEPS)
    return jax.lax.scan(step, (params, tx.init(params)), keys)[0][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["digits", "language"])
    name, rng = parser.parse_args().task, np.random.default_rng(0)
    task = digits() if name == "digits" else language()
    count = len(jax.tree.leaves(task.examples)[0]) - QUERIES
    batch, queries = take(task.examples, slice(count)), take(task.examples, slice(count, None))
    trained = jax.jit(functools.partial(train, task))

    def of_each(function: Callable[[Any], Any], examples: Any) -> Any:
        return jax.vmap(lambda one: function(jax.tree.map(lambda a: a[None], one)))(examples)

    query_losses = jax.jit(lambda params: of_each(functools.partial(task.loss, params), queries))
    kept = np.stack([rng.permutation(count) < count // 2 for _ in range(task.subsets)])
    losses = np.mean(
        [
            [query_losses(trained(task.init(seed), np.flatnonzero(rows), seed)) for rows in kept]
            for seed in range(1, task.seeds + 1)
        ],
        0,
    )
    params = trained(task.init(0), np.arange(count), 0)

    def gradients(examples: Any) -> jax.Array:
        return of_each(lambda one: ravel_pytree(jax.grad(task.loss)(params, one))[0], examples)

    fitted = kt.influence(task.loss, params, [batch], damping=task.l2)
    by_kfac = kt.influence(task.loss, params, [batch], damping=task.l2, method="kfac")
    methods = {
        "gradient products": jnp.inner(gradients(queries), gradients(batch)),
        "K-FAC": by_kfac.scores(queries, [batch]),
        "EK-FAC": fitted.scores(queries, [batch]),
        "EK-FAC, rank 4": fitted.scores(queries, [batch], rank=4),
    }
    if name == "digits":  # Each solve takes dozens of passes, which only this model affords.
        methods["EK-FAC, refined"] = fitted.refined([batch], tolerance=1e-2).scores(
            queries, [batch]
        )
    for method, scores in methods.items():
        rises = np.asarray(scores) @ ~kept.T
        ranks = [scipy.stats.spearmanr(*pair).statistic for pair in zip(rises, losses.T)]
        print(f"{method}: {np.mean(ranks):.2f} ± {scipy.stats.sem(ranks):.2f}")


if __name__ == "__main__":
    main()
