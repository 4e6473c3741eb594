"""Trains for a wall-clock time, compilation included, or for some steps, and records a curve."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import optax
from tqdm import tqdm

import kfac_tags as kt
from examples.checkpoints import Checkpoints

Loss = Callable[[Any, Any], jax.Array]
# step(params, state, batch, the part of the time that is used) -> (params, state)
Step = Callable[[Any, Any, Any, float], tuple[Any, Any]]
Trainer = tuple[Callable[[Any, Any], Any], Step]


def kfac(loss: Loss, seed: int = 0, **settings: Any) -> Trainer:
    """The self-tuned optimizer, or with `total_steps` the one for mini-batches."""
    opt = kt.Optimizer(loss, donate=True, **settings)
    return (
        lambda params, batch: opt.init(params, batch, key=jax.random.key(seed)),
        lambda params, state, batch, _: opt.step(params, state, batch)[:2],
    )


def scheduled(loss: Loss, tx: optax.GradientTransformation) -> Trainer:
    """`tx` with a warm-up over 5% of the time, then a linear decay that ends with the time."""

    def step(params: Any, state: Any, batch: Any, used: float) -> tuple[Any, Any]:
        updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
        factor = jax.numpy.minimum(used / 0.05, (1 - used) / 0.95)
        return optax.apply_updates(params, jax.tree.map(lambda u: factor * u, updates)), state

    return jax.jit(lambda params, _: tx.init(params)), jax.jit(step, donate_argnums=(0, 1))


@dataclasses.dataclass
class Run:
    name: str
    params: Any
    seconds: list[float] = dataclasses.field(default_factory=list)
    steps: list[int] = dataclasses.field(default_factory=list)
    values: list[float] = dataclasses.field(default_factory=list)


def train(
    name: str,
    trainer: Trainer,
    params: Any,
    batches: Iterator[Any],
    seconds: float,
    evaluate: Callable[[Any], Any],
    points: int = 25,
    checkpoints: Checkpoints | None = None,
    goal: float = -math.inf,
    total_steps: int | None = None,
) -> Run:
    """Trains for `seconds`, or else for `total_steps`. It stops early if `evaluate` gives `goal`.

    The clock stands still while it evaluates and saves, which it does at `points` times.
    """
    (init, step), run = trainer, Run(name, params)
    state, steps, used, started = None, 0, 0.0, 0.0
    if checkpoints and checkpoints.step is not None:
        first = next(batches)
        (run.params, state), notes = checkpoints.restore((params, init(params, first)))
        run.seconds, run.steps, run.values, started = notes["run"]
        steps, used = run.steps[-1], run.seconds[-1]
        batches = itertools.islice(batches, steps - 1, None)

    def done(steps: int, used: float) -> float:
        return steps / total_steps if total_steps else used / seconds

    layout = "{desc:6} {percentage:3.0f}%|{bar}|{postfix}"
    with tqdm(total=1.0, desc=name, bar_format=layout, mininterval=1) as bar:
        while done(steps, used) < 1 and min(run.values, default=math.inf) > goal:
            batch, start = next(batches), time.perf_counter()
            state = state if steps else init(run.params, batch)
            part = (used - started) / (seconds - started)
            run.params, state = jax.block_until_ready(step(run.params, state, batch, part))
            steps, used = steps + 1, used + time.perf_counter() - start
            started = started or used  # a schedule begins once the step is compiled
            recorded = done(max(run.steps, default=0), max(run.seconds, default=0))
            if int(done(steps, used) * points) > int(recorded * points):
                run.seconds.append(used)
                run.steps.append(steps)
                run.values.append(float(evaluate(run.params)))
                bar.set_postfix_str(f"step {steps}: {run.values[-1]:.3f}", refresh=False)
                if checkpoints:
                    notes = {"run": (run.seconds, run.steps, run.values, started)}
                    checkpoints.save(steps, (run.params, state), notes)
            bar.update(min(done(steps, used), 1) - bar.n)
    return run


def plot_curves(by_time: Any, by_step: Any, runs: Sequence[Run], label: str) -> None:
    """Draws the runs on two matplotlib axes."""
    for run in runs:
        by_time.semilogy(run.seconds, run.values, label=run.name)
        by_step.loglog(run.steps, run.values, label=run.name)
    by_time.set(xlabel="seconds, compilation included", ylabel=label)
    by_step.set(xlabel="steps")
    by_time.legend()
