"""The seconds in which the defaults reach swept Muon's loss, in runs of about a minute.

Muon's rate is swept again at that length, and its best run is the target. Ours is run afresh at
several lengths, as in `benchmarks.races.time_to_target`. Seconds include compiling.
"""

import argparse
import time

import jax

from benchmarks.races.time_to_target import RATIO, End, reaching
from benchmarks.suite.job import Job
from benchmarks.suite.jobs import JOBS
from benchmarks.suite.sweep import stored, walked
from benchmarks.suite.training import runner

STEPS = {"recurrent": 12_000, "diffusion": 14_000, "coordinates": 30_000}
SEED, MOST_RUNS = 0, 3


def timed(name: str, job: Job, steps: int, rate: float = 0.0) -> End:
    jax.clear_caches()
    began = time.perf_counter()
    value = runner(name, job, steps)(SEED, rate)
    return End(value, steps, time.perf_counter() - began, 0.0)


def race(name: str) -> None:
    job, steps, runs = JOBS[name](), STEPS[name], dict[float, End]()

    def of_muon(rate: float) -> float:
        runs[rate] = timed("Muon", job, steps, rate)
        return runs[rate].value

    walked(of_muon, stored()[name]["Muon"]["best"] / 4)
    goal, ends = min(runs.values()), [timed("ours", job, round(steps / RATIO))]
    while len(ends) < MOST_RUNS and len({end.value <= goal.value for end in ends}) == 1:
        if ends[0].value <= goal.value:
            ends.insert(0, timed("ours", job, round(ends[0].steps / RATIO**2)))
        else:
            ends.append(timed("ours", job, round(ends[-1].steps * RATIO**2)))
    found = reaching(ends, goal.value)
    print(runs, ends, sep="\n")
    cells = (
        f"{goal.value:.4g} | {steps} | {found.steps:.0f} | {goal.seconds:.0f} | {found.seconds:.0f}"
    )
    print(f"| {name} | {cells} | {goal.seconds / found.seconds:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=STEPS, default=list(STEPS))
    print("| Job | Muon's loss | Its steps | Ours | Its seconds | Ours | Times sooner |")
    for name in parser.parse_args().jobs:
        race(name)


if __name__ == "__main__":
    main()
