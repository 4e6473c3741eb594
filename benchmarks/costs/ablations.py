"""What each hand-written CPU kernel earns: a step's times without it, over those with it.

Both programs of a pair are compiled in one process, and then take turns at laps.
"""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.costs import contestant, workloads
from benchmarks.costs.step_time import alternate
from kfac_tags.kernels import convolutions, inverses, patches, reductions, stacks
from kfac_tags.tracer.running import chains


class Ablation(NamedTuple):
    workload: dict[str, Any]
    plain: dict[Any, Any]  # what takes the place of each function
    settings: str = "natural"


AUTOENCODER, CONVNET, TRANSFORMER = ({"name": n} for n in ("autoencoder", "convnet", "transformer"))
ABLATIONS = {
    "Cholesky sweep": Ablation(AUTOENCODER, {inverses._on_cpu: inverses._on_accelerator}),
    "patch loops": Ablation(CONVNET, {patches.is_suited: lambda *_: False}),
    "shared patch products": Ablation(CONVNET, {patches._by_shifts: patches._by_lines}),
    "features last": Ablation(
        CONVNET, {convolutions.convolve: lambda f, _, x, w: f(x, w)}, "self-tuned"
    ),
    "stored residuals": Ablation(TRANSFORMER | {"blocks": 16}, {chains.breaks: lambda _: set()}),
    "joined sums": Ablation(
        TRANSFORMER,
        {
            reductions.total: lambda arrays: jnp.asarray(sum(map(jnp.sum, arrays))),
            reductions.dot: lambda a, b: jnp.asarray(sum((a[i] * b[i]).sum() for i in a)),
        },
        "self-tuned",
    ),
    "hidden offsets": Ablation(
        TRANSFORMER,
        {stacks.member: lambda a, at, shape: lax.slice(a[at:], [0] * a.ndim, shape)},
        "orthogonal",
    ),
}


@contextlib.contextmanager
def replaced(functions: dict[Any, Any]) -> Iterator[None]:
    """Puts other functions in the place of some, in every module that has imported them."""
    modules = [module for name, module in sys.modules.items() if name.startswith("kfac_tags")]
    with contextlib.ExitStack() as stack:
        for module in modules:
            for old, new in functions.items():
                name = old.__name__
                if getattr(module, name, None) is old:
                    stack.enter_context(mock.patch.object(module, name, new))
        yield


def compiled(ablation: Ablation, functions: dict[Any, Any]) -> tuple[float, Callable[[], float]]:
    """The seconds to the end of the first step, and a function that times a lap."""
    work, start = workloads.make(**ablation.workload), time.perf_counter()
    with replaced(functions):
        step, state = contestant.ours(work, contestant.OURS[ablation.settings])
        carry = jax.block_until_ready(step(work.params, state))

    def lap() -> float:
        nonlocal carry
        start = time.perf_counter()
        for _ in range(contestant.LAP):
            carry = jax.block_until_ready(step(*carry))
        return time.perf_counter() - start

    return time.perf_counter() - start, lap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=ABLATIONS, nargs="+", default=list(ABLATIONS))
    parser.add_argument("--laps", type=int, default=3)
    args = parser.parse_args()
    for name in args.only:
        ablation, firsts, laps = ABLATIONS[name], {}, {}
        for label, functions in (("with", {}), ("without", ablation.plain)):
            firsts[label], laps[label] = compiled(ablation, functions)
        steps = alternate(args.laps, laps)
        ratios = " | ".join(f"{a['without'] / a['with']:.2f}" for a in (steps, firsts))
        print(f"| {name} | {ablation.workload} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
