"""Sweeps the baselines' rates with seed 0, runs the best with all seeds, and stores the losses.

Rates are a factor of 2 apart, and the search ends when the best has a worse one on both sides.
"""

import argparse
import json
import pathlib
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.suite.job import Job
from benchmarks.suite.jobs import JOBS
from benchmarks.suite.training import BASELINES, SEEDS, runner

RESULTS = pathlib.Path(__file__).with_name("baselines.json")
FIRST_RATE = 0.008


def stored() -> dict[str, Any]:
    """For each job and baseline: the loss at each rate, the best rate, and its seeds' losses."""
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def walked(run: Callable[[float], float], first: float) -> dict[float, float]:
    """The loss at each rate, from the `first` on, until the best has a worse one on both sides."""
    losses = {first: run(first)}
    while True:
        best = min(losses, key=lambda rate: (losses[rate], rate))
        if (rate := next((r for r in (2 * best, best / 2) if r not in losses), None)) is None:
            return dict(sorted(losses.items()))
        losses[rate] = run(rate)


def swept(name: str, job: Job) -> dict[str, Any]:
    run = runner(name, job, job.steps)
    losses = walked(lambda rate: run(SEEDS[0], rate), FIRST_RATE)
    best = min(losses, key=losses.__getitem__)
    seeds = [losses[best], *(run(seed, best) for seed in SEEDS[1:])]
    return {"rates": losses, "best": best, "seeds": seeds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="by default, those that have no stored results")
    for name in parser.parse_args().jobs or [name for name in JOBS if name not in stored()]:
        job = JOBS[name]()
        found = {baseline: swept(baseline, job) for baseline in BASELINES}
        lines = (f'"{k}": {json.dumps(a)}' for k, a in (stored() | {name: found}).items())
        RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        print(name, found, flush=True)
        jax.clear_caches()


if __name__ == "__main__":
    main()
