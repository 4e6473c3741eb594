"""SPRING with no settings beside Adam followed by L-BFGS, at equal seconds, in float64.

Seconds include compiling. The baseline spends a fifth of them in Adam, on 4,000 points at a time.
It runs whole with each of Adam's rates, so that the best of those runs can be taken.
"""

import argparse
import itertools
import resource
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import kfac_tags as kt
from benchmarks.science.equations import EQUATIONS, Equation, init

RATES, ADAM_SHARE, ADAM_POINTS, EDGE = (0.003, 0.01, 0.03), 0.2, 4000, 400
SIZES = {"small": ([20] * 4, 4000), "large": ([100] * 3, 100_000)}  # the widths and the points


def _until(seconds: float, start: Callable[[], Any], step: Callable[[Any, float], Any]) -> Any:
    """The last state that was reached in time, and its steps. `step` is told the time's share."""
    jax.clear_caches()
    began, steps = time.perf_counter(), 0
    state = start()
    while True:
        new = jax.block_until_ready(step(state, (time.perf_counter() - began) / seconds))
        if time.perf_counter() - began > seconds:
            return state, steps
        state, steps = new, steps + 1


def spring(equation: Equation, params: Any, draw: Callable[[], Any], seconds: float) -> Any:
    opt = kt.Optimizer(equation.loss, rule="spring")
    (params, _), steps = _until(
        seconds,
        lambda: (params, opt.init(params, draw(), key=jax.random.key(0))),
        lambda state, _: opt.step(*state, draw())[:2],
    )
    return params, steps


def adam(equation: Equation, params: Any, batch: Any, seconds: float, rate: float) -> Any:
    tx, rng = optax.adam(rate), np.random.default_rng(0)

    @jax.jit
    def step(state: Any, inner: Any, used: float) -> Any:
        updates, new = tx.update(jax.grad(equation.loss)(state[0], (inner, *batch[1:])), state[1])
        return optax.apply_updates(state[0], optax.tree.scale(1 - used, updates)), new

    def on_some(state: Any, used: float) -> Any:
        return step(state, batch[0][rng.choice(len(batch[0]), ADAM_POINTS, False)], used)

    return _until(seconds, lambda: (params, tx.init(params)), on_some)[0][0]


def lbfgs(equation: Equation, params: Any, batch: Any, seconds: float) -> Any:
    tx = optax.lbfgs(memory_size=50)

    @jax.jit
    def step(state: Any, batch: Any) -> Any:
        @jax.checkpoint
        def of_part(params: Any, inner: Any) -> jax.Array:
            return equation.loss(params, (inner, *batch[1:]))

        def loss(params: Any) -> jax.Array:
            if len(batch[0]) <= ADAM_POINTS:
                return equation.loss(params, batch)
            parts = batch[0].reshape(-1, ADAM_POINTS, 2)
            return jax.lax.map(lambda inner: of_part(params, inner), parts).mean()

        value, grad = optax.value_and_grad_from_state(loss)(state[0], state=state[1])
        updates, new = tx.update(grad, state[1], state[0], value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(state[0], updates), new

    (params, _), steps = _until(
        seconds, lambda: (params, tx.init(params)), lambda state, _: step(state, batch)
    )
    return params, steps


def race(name: str, args: argparse.Namespace) -> None:
    equation, (widths, points) = EQUATIONS[name], SIZES[args.size]
    error, first = equation.error(), ADAM_SHARE * args.seconds

    def problem(seed: int) -> tuple[Any, Any, Callable[[], Any]]:
        rng = np.random.default_rng(seed)
        batch, params = equation.points(rng, points, EDGE), init(rng, widths)
        return params, batch, lambda: equation.points(rng, points, EDGE) if args.fresh else batch

    def report(who: str, seed: int, params: Any, steps: int) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"| {name} | {who} | {seed} | {error(params):.1e} | {steps} | {peak:.1f} |", flush=True
        )

    for seed in args.seeds if args.only != "baseline" else ():
        params, _, draw = problem(seed)
        report("SPRING", seed, *spring(equation, params, draw, args.seconds))
    for rate, seed in itertools.product(args.rates, args.seeds if args.only != "spring" else ()):
        params, batch, _ = problem(seed)
        params = adam(equation, params, batch, first, rate)
        report(f"Adam at {rate}", seed, *lbfgs(equation, params, batch, args.seconds - first))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--equations", nargs="+", choices=EQUATIONS, default=list(EQUATIONS))
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--only", choices=("spring", "baseline"))
    parser.add_argument("--rates", type=float, nargs="+", default=RATES, help="Adam's")
    parser.add_argument("--fresh", action="store_true", help="SPRING draws points at each step")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print("| Equation | Optimizer | Seed | Relative error | Steps | Peak GiB |")
    for name in args.equations:
        race(name, args)


if __name__ == "__main__":
    main()
