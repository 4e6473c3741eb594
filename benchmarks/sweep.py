"""Tunes a baseline's rate, momentum and weight decay, one after the other, with seed 0.

Each search goes on until its best value has a worse one on both sides, or is a decay of zero.
The runs are stored in `sweeps/` as rows of rate, momentum, decay and result. A run that is
stored there is not repeated.
"""

import argparse
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from benchmarks.baselines import BASELINES, Settings, sweep_file
from benchmarks.tasks import TASKS, Task
from examples import race

MOMENTA = (0.0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.975, 0.99)
DECAYS = (0.0, 0.1, 0.3, 1.0, 3.0, 10.0)
LEAST_RATES = 5


def runner(task: Task, name: str) -> Callable[[Settings], float]:
    """The task's measure after a run with given settings. All runs share one compiled step."""
    plan, trainer = task.baselines[name], BASELINES[name]

    @jax.jit
    def step(settings: Settings, *args: Any) -> Any:
        return race.scheduled(task.loss, trainer(*settings))[1](*args)

    def run(settings: Settings) -> float:
        params, batches = task.init(0), task.batches(plan.batch, 0)
        state = trainer(*settings).init(params)
        for i in range(plan.steps):
            params, state = step(settings, params, state, next(batches), (i + 0.5) / plan.steps)
        value = task.measure(params)
        return value if math.isfinite(value) else math.inf

    return run


def descend(values: Sequence[float], start: float, result: Callable[[float], float]) -> float:
    """The first of `values`, from `start` on, whose neighbours are both worse."""
    at = values.index(start)
    while True:
        near = (i for i in (at, at - 1, at + 1) if 0 <= i < len(values))
        best = min(near, key=lambda i: result(values[i]))
        if best == at:
            return values[at]
        at = best


def tune(task_name: str, task: Task, name: str, rates_only: bool) -> None:
    run, path = runner(task, name), sweep_file(task_name, name)
    stored = json.loads(path.read_text()) if path.exists() else []
    results = {tuple(row[:-1]): row[-1] for row in stored}

    def result(*values: float) -> float:
        if values not in results:
            results[values] = round(run(Settings(*values)), 5)
            rows = (json.dumps([*key, value]) for key, value in sorted(results.items()))
            path.write_text("[\n" + ",\n".join(rows) + "\n]\n")
            print("", task_name, name, *values, f"{results[values]:.4f}", "", sep=" | ", flush=True)
        return results[values]

    rate, momentum, decay = task.baselines[name].first_rate, 0.9, 0.0
    rates = [float(f"{rate * 2 ** (i / 1.5):.2g}") for i in range(-12, 13)]
    if not rates_only:
        momentum = descend(MOMENTA, momentum, lambda m: result(rate, m, decay))
    rate = descend(rates, rate, lambda r: result(r, momentum, decay))
    middle, reach = rates.index(rate), LEAST_RATES // 2
    rate = min(rates[middle - reach : middle + reach + 1], key=lambda r: result(r, momentum, decay))
    rate = descend(rates, rate, lambda r: result(r, momentum, decay))
    if not rates_only:
        descend(DECAYS, decay, lambda d: result(rate, momentum, d))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--only", choices=BASELINES)
    parser.add_argument("--rates-only", action="store_true")
    args = parser.parse_args()

    task = TASKS[args.task]()
    for name in [args.only] if args.only else task.baselines:
        tune(args.task, task, name, args.rates_only)


if __name__ == "__main__":
    main()
