"""The time, compilation included, in which `Optimizer(loss, total_steps=N)` matches each baseline.

Every run decays its rate to zero, so only its end counts. Ours is therefore run afresh for several
`N`, until the runs' ends lie on both sides of the target, and the time is interpolated between the
nearest two. The baselines were tuned with seed 0, and the races use the seeds after it.
"""

import argparse
import itertools
import math
import pathlib
import statistics
import time
from typing import NamedTuple

import jax
from matplotlib.figure import Figure

from benchmarks.races.baselines import tuned
from benchmarks.races.tasks import LENGTHS, TASKS, Task
from examples import race

FIRST_SHARE, RATIO, MOST_RUNS = 0.77, 1.25, 6  # our first run, and the ratio of one to the next


class End(NamedTuple):
    """The end of one run."""

    value: float
    steps: float
    seconds: float
    first: float  # the seconds until the end of the first step

    @property
    def step_time(self) -> float:
        return (self.seconds - self.first) / (self.steps - 1)


def run(task: Task, trainer: race.Trainer, size: int, steps: int, seed: int) -> End:
    (init, step), params = trainer, task.init(seed)
    batches = list(itertools.islice(task.batches(size, seed), steps))
    jax.clear_caches()
    start = time.perf_counter()
    state, first = init(params, batches[0]), 0.0
    for i, batch in enumerate(batches):
        params, state = step(params, state, batch, (i + 0.5) / steps)
        if not i:
            jax.block_until_ready(params)
            first = time.perf_counter() - start
    jax.block_until_ready(params)
    seconds = time.perf_counter() - start
    return End(task.measure(params), steps, seconds, first)


def baseline(task_name: str, task: Task, name: str, seed: int) -> End:
    plan, tx = task.baselines[name], tuned(task_name, name)
    return run(task, race.scheduled(task.loss, tx), plan.batch, plan.steps, seed)


def ours(task: Task, steps: int, seed: int) -> End:
    size = next(iter(task.baselines.values())).batch
    return run(task, race.kfac(task.loss, seed, total_steps=steps), size, steps, seed)


def ladder(task: Task, targets: list[float], seed: int) -> list[End]:
    """Our runs, shortest first, until they lie on both sides of all `targets`."""
    ends = [ours(task, round(FIRST_SHARE * min(p.steps for p in task.baselines.values())), seed)]
    while len(ends) < MOST_RUNS:
        if not ends[-1].value <= min(targets):
            ends.append(ours(task, round(ends[-1].steps * RATIO), seed))
        elif ends[0].value <= max(targets):
            ends.insert(0, ours(task, round(ends[0].steps / RATIO), seed))
        else:
            break
    return ends


def reaching(ends: list[End], target: float) -> End:
    """The shortest run that would end at `target`."""
    for before, after in itertools.pairwise([ends[0], *ends]):
        if after.value <= target:
            share = 1 if before is after else (before.value - target) / (before.value - after.value)
            return End(*(a + share * (b - a) for a, b in zip(before, after)))
    return End(target, math.inf, math.inf, math.inf)


def spread(values: list[float], digits: int) -> str:
    ends = (statistics.median(values), min(values), max(values))
    middle, low, high = (f"{v:.{digits}f}" if v < math.inf else "never" for v in ends)
    return f"{middle} ({low}–{high})"


def compare(name: str, seeds: range, out: pathlib.Path) -> None:
    task, theirs, ladders = TASKS[name](), [], []
    for seed in seeds:
        theirs.append({other: baseline(name, task, other, seed) for other in task.baselines})
        ladders.append(ladder(task, [end.value for end in theirs[-1].values()], seed))
        print(f"seed {seed}:", theirs[-1], ladders[-1], flush=True)
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for i, ends in enumerate(ladders):
        label = "_" * bool(i) + "kfac_tags"  # each name once in the legend
        axes.plot([e.seconds for e in ends], [e.value for e in ends], "k.-", label=label)
    for other in task.baselines:
        goals = [each[other] for each in theirs]
        found = [reaching(ends, goal.value) for ends, goal in zip(ladders, goals)]
        steps = [ends[-1].step_time / goal.step_time for ends, goal in zip(ladders, goals)]
        cells = [
            spread([goal.value for goal in goals], 3),
            f"{goals[0].steps}",
            spread([end.steps for end in found], 0),
            spread([goal.steps / end.steps for goal, end in zip(goals, found)], 2),
            *(spread([end.seconds for end in each], 0) for each in (goals, found)),
            spread(steps, 2),
            spread([goal.seconds / end.seconds for goal, end in zip(goals, found)], 2),
        ]
        print("", name, other, *cells, "", sep=" | ", flush=True)
        axes.plot(
            [goal.seconds for goal in goals], [goal.value for goal in goals], "o", label=other
        )
    axes.set(xlabel="seconds of a whole run, compilation included", ylabel=task.label)
    axes.legend()
    figure.savefig(out / f"race-{name}.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TASKS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=pathlib.Path, default="out", help="the folder for the plots")
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    columns = "Its result | Its steps | Ours | Times fewer"
    columns += " | Its seconds | Ours | Our step in its | Times sooner"
    print(f"| Task | Baseline | {columns} |\n" + "|---" * 10 + "|")
    for name in [args.only] if args.only else (*LENGTHS, "transformer", "resnet"):
        compare(name, range(1, args.seeds + 1), args.out)


if __name__ == "__main__":
    main()
