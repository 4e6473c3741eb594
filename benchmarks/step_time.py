"""The time of a K-FAC step beside Adam's, with fixed settings, on the same weights and batch."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import kfac_tags as kt
from benchmarks import workloads
from benchmarks.workloads import Workload

LAP = 5  # steps, which is also the period of the inverses
Step = Callable[[Any, Any], Any]


def adam(work: Workload) -> tuple[Step, Any]:
    tx = optax.adam(1e-4)

    @jax.jit
    def step(params: Any, state: Any, batch: Any) -> Any:
        updates, state = tx.update(jax.grad(work.loss)(params, batch), state)
        return optax.apply_updates(params, updates), state

    return lambda params, state: step(params, state, work.batch), jax.jit(tx.init)(work.params)


def kfac(work: Workload) -> tuple[Step, Any]:
    opt = kt.Optimizer(
        work.loss,
        learning_rate=1e-4,
        momentum=0.9,
        damping=1e-2,
        curvature_period=1,
        inverse_period=LAP,
    )
    state = opt.init(work.params, work.batch, key=jax.random.key(0))
    return lambda params, state: opt.step(params, state, work.batch)[:2], state


class Contestant:
    """Takes its first step when it is made, and then one lap at each call."""

    def __init__(self, make: Callable[[Workload], tuple[Step, Any]], work: Workload) -> None:
        start = time.perf_counter()
        self.step, state = make(work)
        self.carry = jax.block_until_ready(self.step(work.params, state))
        self.first = time.perf_counter() - start

    def __call__(self) -> None:
        for _ in range(LAP):
            self.carry = jax.block_until_ready(self.step(*self.carry))


def alternate(laps: int, *contestants: Callable[[], Any]) -> list[float]:
    """The median seconds of each contestant's laps, without the first."""
    times: list[list[float]] = [[] for _ in contestants]
    for _ in range(laps + 1):
        for contestant, taken in zip(contestants, times):
            start = time.perf_counter()
            contestant()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=workloads.NAMES)
    parser.add_argument("--laps", type=int, default=7)
    args = parser.parse_args()

    square, product = (
        jnp.ones((2048, 2048)),
        jax.jit(lambda a: jnp.matmul(a, a, precision="highest")),
    )
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print("| Workload | Adam | K-FAC | In Adam steps | Floor | First step (Adam's) |")
    print("|---|---|---|---|---|---|")
    for name in [args.only] if args.only else workloads.NAMES:
        work = workloads.make(name)
        plain, ours = Contestant(adam, work), Contestant(kfac, work)
        base, lap, matmul = alternate(
            args.laps, plain, ours, lambda: product(square).block_until_ready()
        )
        costs = kt.explain(*work).costs
        floor = (LAP * costs.step_flops + costs.inverse_flops) * matmul / (2 * len(square) ** 3)
        print(
            f"| {name} | {1e3 * base / LAP:.0f} ms | {1e3 * lap / LAP:.0f} ms | {lap / base:.2f} "
            f"| {floor / base:.2f} | {ours.first:.1f} s ({plain.first:.1f} s) |",
            flush=True,
        )


if __name__ == "__main__":
    main()
