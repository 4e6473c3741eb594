"""Tunes a baseline's settings on a grid, with seed 0.

The search goes on until the best run has a worse one on both sides in every setting, or lies at
the grid's edge. The runs are stored in `sweeps/` as rows of the settings and the result. A run that
is stored there is not repeated.
"""

import argparse
import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from benchmarks.races.baselines import BASELINES, Settings, stored_runs, sweep_file
from benchmarks.races.tasks import TASKS, Task
from examples import race

GRID: dict[str, Sequence[Any]] = {
    "momentum": (0.0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.975, 0.99),
    "decay": (0.0, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0),
    "adam_ratio": (0.06, 0.12, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0),
    "preconditioning": ("frobenius", "schatten", "aol", "spectral"),
}
OF_MUON = ("adam_ratio", "preconditioning")


def runner(task: Task, name: str) -> Callable[[Settings], float]:
    """The task's measure after a run with given settings. Runs share their compiled steps."""
    plan, trainer = task.baselines[name], BASELINES[name]

    @functools.partial(jax.jit, static_argnums=0)
    def step(preconditioning: str, numbers: Sequence[float], *args: Any) -> Any:
        settings = Settings(*numbers)._replace(preconditioning=preconditioning)
        return race.scheduled(task.loss, trainer(settings))[1](*args)

    def run(settings: Settings) -> float:
        params, batches = task.init(0), task.batches(plan.batch, 0)
        state = trainer(settings).init(params)
        own = functools.partial(step, settings.preconditioning, settings[:-1])
        for i in range(plan.steps):
            params, state = own(params, state, next(batches), (i + 0.5) / plan.steps)
        value = task.measure(params)
        return value if math.isfinite(value) else math.inf

    return run


def neighbours(settings: Settings, grid: Mapping[str, Sequence[Any]]) -> Iterator[Settings]:
    """The points of `grid` next to `settings`. All kinds of preconditioning are neighbours."""
    for name, values in grid.items():
        at = values.index(getattr(settings, name))
        near = values if name == "preconditioning" else values[max(at - 1, 0) : at + 2]
        yield from (settings._replace(**{name: value}) for value in near)


def tune(task_name: str, name: str, swept: Sequence[str]) -> None:
    task, results = TASKS[task_name](), stored_runs(task_name, name)
    run, first = runner(task, name), task.baselines[name].first
    rates = [float(f"{first.rate * 2 ** (i / 1.5):.2g}") for i in range(-12, 13)]
    axes = {"rate": rates} | GRID
    grid = {k: axes[k] for k in swept if name == "Muon" or k not in OF_MUON}
    while True:
        best = min(results, key=results.__getitem__, default=first)
        new = next((s for s in (best, *neighbours(best, grid)) if s not in results), None)
        if new is None:
            return
        results[new] = round(run(new), 5)
        rows = (json.dumps([*key, value]) for key, value in sorted(results.items()))
        sweep_file(task_name, name).write_text("[\n" + ",\n".join(rows) + "\n]\n")
        print("", task_name, name, *new, f"{results[new]:.4f}", "", sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--only", choices=BASELINES)
    parser.add_argument("--settings", nargs="+", choices=Settings._fields, default=Settings._fields)
    args = parser.parse_args()

    for name in [args.only] if args.only else TASKS[args.task]().baselines:
        tune(args.task, name, args.settings)


if __name__ == "__main__":
    main()
