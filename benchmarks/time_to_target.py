"""The time, compilation included, in which K-FAC with no settings reaches each baseline's best."""

import argparse
import math
import pathlib
import statistics

import jax
from matplotlib.figure import Figure

from benchmarks.tasks import TASKS, Task
from examples import race

SECONDS_PER_POINT = 3
OVERTIME = 1.2  # K-FAC may go on for this many budgets, so that a loss can be measured too


def run(task: Task, name: str, seed: int, seconds: float, goal: float = -math.inf) -> race.Run:
    jax.clear_caches()
    if name in task.baselines:
        baseline = task.baselines[name]
        trainer, size = race.scheduled(task.loss, baseline.make(baseline.rate)), baseline.batch
    else:
        trainer, size = race.kfac(task.loss, seed), task.kfac_batch
    params, batches = task.init(seed), task.batches(size, seed)
    points = round(seconds / SECONDS_PER_POINT)
    return race.train(name, trainer, params, batches, seconds, task.measure, points, goal=goal)


def reaches(found: race.Run, target: float) -> tuple[float, float]:
    """The seconds and the steps of the first evaluation that is at least as good as `target`."""
    points = zip(found.seconds, found.steps, found.values)
    return next(((s, n) for s, n, value in points if value <= target), (math.inf, math.inf))


def spread(values: list[float], digits: int) -> str:
    ends = (statistics.median(values), min(values), max(values))
    middle, low, high = (f"{v:.{digits}f}" if v < math.inf else "never" for v in ends)
    return f"{middle} ({low}–{high})"


def compare(name: str, seeds: int, seconds: float) -> list[dict[str, race.Run]]:
    task, races = TASKS[name](), []
    for seed in range(seeds):
        runs = {other: run(task, other, seed, seconds) for other in task.baselines}
        goal = min(min(found.values) for found in runs.values())
        races.append(runs | {"K-FAC": run(task, "K-FAC", seed, OVERTIME * seconds, goal)})
    for other in task.baselines:
        targets = [min(runs[other].values) for runs in races]
        (their_seconds, their_steps), (our_seconds, our_steps) = (
            map(list, zip(*(reaches(runs[who], target) for runs, target in zip(races, targets))))
            for who in (other, "K-FAC")
        )
        sooner = [theirs / ours for theirs, ours in zip(their_seconds, our_seconds)]
        cells = [
            spread(values, 0) for values in (their_steps, our_steps, their_seconds, our_seconds)
        ]
        print("", name, other, spread(targets, 3), *cells, spread(sooner, 2), "", sep=" | ")
    ends = {who: [task.held_out(runs[who].params) for runs in races] for who in races[0]}
    print(
        "held out, at the end:", *(f"{who} {spread(a, 3)};" for who, a in ends.items()), flush=True
    )
    return races


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("autoencoder", "transformer"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=90, help="the budget of each baseline")
    parser.add_argument("--out", type=pathlib.Path, default="out", help="the folder for the plots")
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    print("| Task | Baseline | Its best | Its steps | Ours | Its seconds | Ours | Times sooner |")
    print("|---|---|---|---|---|---|---|---|")
    for name in [args.only] if args.only else ("autoencoder", "transformer"):
        figure = Figure(figsize=(9, 3.4), layout="constrained")
        by_time, by_step = figure.subplots(1, 2, sharey=True)
        for seed, runs in enumerate(compare(name, args.seeds, args.seconds)):
            by_time.set_prop_cycle(None)
            by_step.set_prop_cycle(None)
            for found in runs.values():
                found.name = "_" * bool(seed) + found.name  # each name once in the legend
            race.plot_curves(by_time, by_step, list(runs.values()), TASKS[name]().label)
        figure.savefig(args.out / f"race-{name}.png", dpi=90)


if __name__ == "__main__":
    main()
