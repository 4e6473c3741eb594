"""Sweeps the learning rates of the baselines, over a fixed number of steps."""

import argparse

from benchmarks.tasks import TASKS, Task
from examples import race


def final(task: Task, trainer: race.Trainer, size: int, steps: int, seed: int = 0) -> float:
    """The task's measure after `steps` steps."""
    (init, step), params, batches = trainer, task.init(seed), task.batches(size, seed)
    state = init(params, next(batches))
    for i in range(steps):
        params, state = step(params, state, next(batches), i / steps)
    return task.measure(params)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--only", help="the name of one baseline")
    parser.add_argument("--rates", type=float, nargs="+")
    args = parser.parse_args()

    task = TASKS[args.task]()
    for name in [args.only] if args.only else task.baselines:
        baseline = task.baselines[name]
        for rate in args.rates or baseline.sweep:
            trainer = race.scheduled(task.loss, baseline.make(rate))
            value = final(task, trainer, baseline.batch, baseline.steps)
            print(f"| {args.task} | {name} | {rate:g} | {value:.3f} |", flush=True)


if __name__ == "__main__":
    main()
