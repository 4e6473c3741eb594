"""The time and memory of a step of either rule, beside Adam's, and kfac-jax's or Muon's."""

import argparse
import contextlib
import functools
import os
import statistics
import time
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

import kfac_tags as kt
from benchmarks.costs import workloads
from benchmarks.costs.contestant import LAP, Contestant, started
from kfac_tags.optim.orthogonal.whitening import ROOT_PERIOD

SQUARE = 2048


def alternate(laps: int, contestants: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """The median of each contestant's laps, without the first."""
    times = [{name: lap() for name, lap in contestants.items()} for _ in range(laps + 1)]
    return {name: statistics.median(lap[name] for lap in times[1:]) for name in contestants}


def floor(work: workloads.Workload) -> Callable[[], float]:
    """Times one large product, and gives the seconds that a step's FLOPs take at its rate."""
    costs, square = kt.explain(work.loss(kt), work.params, work.batch).costs, jnp.eye(SQUARE)
    product = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))

    def lap() -> float:
        start = time.perf_counter()
        product(square).block_until_ready()
        each = (time.perf_counter() - start) / (2 * SQUARE**3)
        return each * (costs.step_flops + costs.inverse_flops / LAP)

    return lap


def compare(name: str, laps: int, peer: str | None) -> None:
    entries = {"Adam": started("adam", name=name), "kfac_tags": started("natural", name=name)}
    # On a CPU, kfac-jax takes minutes for each step of the convnet.
    if peer and (name != "convnet" or jax.default_backend() != "cpu"):
        entries["Adam, kfac-jax's JAX"] = started("adam", peer, name=name)
        entries["kfac-jax"] = started("peer", peer, name=name)
    with contextlib.ExitStack() as stack:
        contestants = {label: stack.enter_context(entry) for label, entry in entries.items()}
        times = alternate(laps, {**contestants, "floor": floor(workloads.make(name))})
    _print(name, times, contestants)


def compare_orthogonal(name: str, laps: int) -> None:
    """A lap is as long as the period of the roots, so that it holds its share of all work."""
    entries = {"Adam": "adam", "Muon": "muon", "kfac_tags": "orthogonal"}
    with contextlib.ExitStack() as stack:
        contestants = {k: stack.enter_context(started(v, name=name)) for k, v in entries.items()}
        lengths = dict.fromkeys(entries, LAP) | {"kfac_tags": ROOT_PERIOD}
        times = alternate(
            laps, {k: functools.partial(contestants[k], n) for k, n in lengths.items()}
        )
    _print(name, times, contestants)


def _print(name: str, times: Mapping[str, float], contestants: Mapping[str, Contestant]) -> None:
    for label, seconds in times.items():
        base = times["Adam, kfac-jax's JAX" if "kfac-jax" in label else "Adam"]
        found = contestants.get(label)
        rest = f"{found.first:.1f} s | {found.peak_bytes / 2**20:.0f} MiB" if found else " | "
        print(f"| {name} | {label} | {1e3 * seconds:.0f} ms | {seconds / base:.2f} | {rest} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=(*workloads.NAMES, "gpt"))
    parser.add_argument("--laps", type=int, default=7)
    parser.add_argument("--peer", help="a Python that has kfac-jax")
    parser.add_argument("--rule", choices=("natural", "orthogonal"), default="natural")
    args = parser.parse_args()

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print("| Workload | Optimizer | Step | In Adam steps | First step | Peak memory |")
    print("|---|---|---|---|---|---|")
    for name in [args.only] if args.only else workloads.NAMES:
        if args.rule == "natural":
            compare(name, args.laps, args.peer)
        else:
            compare_orthogonal(name, args.laps)


if __name__ == "__main__":
    main()
