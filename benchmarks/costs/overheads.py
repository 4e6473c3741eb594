"""What the orthogonal rule costs beside its products: compiling, `vmap`, and its state."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.suite.job import Job
from benchmarks.suite.jobs import JOBS
from benchmarks.suite.timing import LAP, LAPS, in_muons
from benchmarks.suite.training import optimizer, stepper
from examples import models, transformer

MEMBERS = 4


def chain(shapes: int) -> Job:
    """A network whose hidden matrices all differ in shape."""
    widths = [16 + i for i in range(shapes + 1)]

    def init(_: Any) -> Any:
        rng = np.random.default_rng(0)
        layers = [models.layer(rng, *pair) for pair in itertools.pairwise(widths)]
        return {"layers": layers, "head": models.layer(rng, widths[-1], 1)}

    def loss(params: Any, h: jax.Array) -> jax.Array:
        for layer in params["layers"]:
            h = jnp.tanh(h @ layer["w"] + layer["b"])
        return ((h @ params["head"]["w"] + params["head"]["b"] - 1) ** 2).mean()

    return Job(init, loss, lambda key: jax.random.normal(key, (32, widths[0])), None, 1000)


def under_vmap(name: str, job: Job) -> float:
    """The seconds of a step of several runs under `vmap`, over those of their single steps."""
    step, keys = stepper(name, job, job.steps), jax.random.split(jax.random.key(0), MEMBERS)
    batch = job.draw(keys[0])

    def start(key: jax.Array) -> Any:
        params = job.init(key)
        return params, optimizer(name, job, job.steps, 1e-3, (params, batch)).init(params)

    def timer(step: Callable[..., Any], carry: Any) -> Callable[[], float]:
        def lap() -> float:
            nonlocal carry
            began = time.perf_counter()
            for _ in range(LAP):
                carry = step(*carry, batch, 1e-3)
            jax.block_until_ready(carry)
            return time.perf_counter() - began

        lap()
        return lap

    mapped = jax.jit(jax.vmap(step, (0, 0, None, None)), donate_argnums=(0, 1))
    single, together = timer(step, start(keys[0])), timer(mapped, jax.jit(jax.vmap(start))(keys))
    return statistics.median(together() / (MEMBERS * single()) for _ in range(LAPS))


def state_in_adamws() -> float:
    """For a transformer of GPT-2's shapes."""
    init = functools.partial(models.init_transformer, 0, 12, 768, 1024, 50257, tied=True)
    params, batch = jax.eval_shape(init), jax.ShapeDtypeStruct((1, 65), jnp.int32)
    ours = optimizer("ours", Job(init, transformer.loss, init, None, 0), 1000, 0, (params, batch))
    states = (jax.eval_shape(tx.init, params) for tx in (ours, optax.adamw(1e-3)))
    sizes = [sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(state)) for state in states]
    return sizes[0] / sizes[1]


def main() -> None:
    in_muons(chain(2))  # The first program of a process also pays for starting the compiler.
    for shapes in (10, 30, 100):
        print(f"The first step for {shapes} shapes, in Muon's: {in_muons(chain(shapes))[0]:.2f}")
    for name in ("ours", "Muon"):
        ratio = under_vmap(name, JOBS["transformer"]())
        print(f"{MEMBERS} runs under vmap, in single steps, {name}: {ratio:.2f}")
    print(f"GPT-2's state, in AdamW's: {state_in_adamws():.2f}")


if __name__ == "__main__":
    main()
