"""SPRING with no settings beside swept Adam, on fresh and noisy mini-batches, at equal steps."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import kfac_tags as kt

RATES, SEEDS = (0.003, 0.01, 0.03, 0.1), (1, 2, 3)


class Regression(NamedTuple):
    truth: Callable[[Array], Array]
    noise: float
    widths: tuple[int, ...]
    batch: int
    steps: int
    activation: Callable[[Array], Array] = jnp.tanh

    def init(self, seed: int) -> Any:
        rng, shapes = np.random.default_rng(seed), itertools.pairwise([*self.widths, 1])
        return [(jnp.float32(rng.normal(0, m**-0.5, (m, n))), jnp.zeros(n)) for m, n in shapes]

    def draw(self, key: Array, size: int) -> tuple[Array, Array]:
        z = jax.random.normal(key, (size, self.widths[0] + 1))
        return z[:, 1:], self.truth(z[:, 1:]) + self.noise * z[:, 0]

    def loss(self, params: Any, batch: Any) -> Array:
        h, y = batch
        for w, b in params[:-1]:
            h = self.activation(h @ w + b)
        return (((h @ params[-1][0] + params[-1][1])[:, 0] - y) ** 2).mean()


def _curved(x: Array) -> Array:
    return jnp.sin(x[:, 0] * x[:, 1]) + x[:, 2] ** 2 / 2 + jnp.tanh(2 * x[:, 3] - x[:, 4])


JOBS = {
    "linear": Regression(lambda x: x.sum(1) / 20**0.5, 0.5, (20,), 32, 400),
    "tanh": Regression(_curved, 0.3, (8, 32, 32), 64, 1500),
    "relu": Regression(_curved, 0.03, (8, 32, 32), 64, 1500, jax.nn.relu),
    "few weights": Regression(_curved, 0.2, (5, 20), 200, 600),
}


def runner(job: Regression, is_adam: bool) -> Callable[..., tuple[float, float]]:
    """`run(seed, rate)`, which gives the squared error against the truth, and the seconds."""
    opt, draw = kt.Optimizer(job.loss, rule="spring"), functools.partial(job.draw, size=job.batch)

    @jax.jit
    def train(params: Any, keys: Array, rate: float) -> Any:
        tx = optax.adam(lambda count: rate * (1 - count / job.steps), b2=0.99)

        def step(carry: Any, key: Array) -> Any:
            if not is_adam:
                return opt.step(*carry, draw(key))[:2], None
            updates, state = tx.update(jax.grad(job.loss)(carry[0], draw(key)), carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        state = tx.init(params) if is_adam else opt.init(params, draw(keys[0]), key=keys[0])
        return jax.lax.scan(step, (params, state), keys)[0][0]

    def run(seed: int, rate: float = 0.0) -> tuple[float, float]:
        params, keys = job.init(seed), jax.random.split(jax.random.key(seed), job.steps)
        began = time.perf_counter()
        params = jax.block_until_ready(train(params, keys, rate))
        seconds, exact = time.perf_counter() - began, job._replace(noise=0.0)
        return float(job.loss(params, exact.draw(jax.random.key(99), 4000))), seconds

    return run


def main() -> None:
    print("| Job | SPRING's error | Adam's | SPRING's seconds | Adam's |")
    for name, job in JOBS.items():
        ours, adam = runner(job, False), runner(job, True)
        sweep = {rate: adam(0, rate) for rate in RATES}
        best, found = min(sweep, key=sweep.__getitem__), [ours(seed) for seed in SEEDS]
        errors = [a for a, _ in found], [adam(seed, best)[0] for seed in SEEDS]
        cells = [*map(statistics.median, errors), found[0][1], sweep[RATES[0]][1]]
        print("", name, *(f"{a:.2g}" for a in cells), "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
