"""The example's force field under SPRING with no settings and under swept Adam, at equal seconds.

Adam gets the seconds that our run took, compiling included, and its rate falls to zero with them.
"""

import argparse
import itertools
from typing import Any

import jax
import numpy as np
import optax

from examples import race
from examples.force_field import model, structures
from examples.force_field.__main__ import SHAKING, errors

RATES, STRUCTURES = (0.003, 0.01, 0.03, 0.1), 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=250)
    steps, rng = parser.parse_args().steps, np.random.default_rng(0)
    known, held_out = ([structures.cluster(rng, SHAKING) for _ in range(STRUCTURES)] for _ in "ab")

    def run(trainer: race.Trainer, seed: int, **length: Any) -> race.Run:
        batches = list(itertools.islice(structures.shuffled(known, seed), 1024))
        jax.clear_caches()
        return race.train(
            "",
            trainer,
            model.init(seed),
            itertools.cycle(jax.device_put(batches)),
            evaluate=lambda params: abs(errors(params, held_out)).mean(),
            points=1,
            **length,
        )

    def ours(seed: int) -> race.Run:
        trainer = race.kfac(model.loss, seed, rule="spring")
        return run(trainer, seed, seconds=1.0, total_steps=steps)

    def adam(seed: int, rate: float, seconds: float) -> race.Run:
        return run(race.scheduled(model.loss, optax.adam(rate, b2=0.99)), seed, seconds=seconds)

    own = {seed: ours(seed) for seed in (1, 2, 3)}
    sweep = {rate: adam(0, rate, own[1].seconds[-1]).values[-1] for rate in RATES}
    print(
        "Adam's sweep:", sweep, "\n| Seed | Seconds | Our mean error, eV/Å | Adam's | Its steps |"
    )
    for seed, found in own.items():
        other = adam(seed, min(sweep, key=sweep.__getitem__), found.seconds[-1])
        cells = f"{found.seconds[-1]:.0f} | {found.values[-1]:.4f} | {other.values[-1]:.4f}"
        print(f"| {seed} | {cells} | {other.steps[-1]} |", flush=True)


if __name__ == "__main__":
    main()
