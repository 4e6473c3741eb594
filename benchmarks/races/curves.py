"""Plots the held-out loss against time, for one run each of tuned AdamW, tuned Muon and ours."""

import argparse
import pathlib

from matplotlib.figure import Figure

from benchmarks.races.baselines import tuned
from benchmarks.races.tasks import TASKS
from examples import race

TASK = "transformer"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="ours; the others get as much time")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--plot", type=pathlib.Path, default="out/curves.png")
    args, task = parser.parse_args(), TASKS[TASK]()

    def run(name: str, trainer: race.Trainer, seconds: float, steps: int | None) -> race.Run:
        batches = task.batches(task.baselines["Muon"].batch, args.seed)
        params = task.init(args.seed)
        return race.train(name, trainer, params, batches, seconds, task.measure, total_steps=steps)

    runs = [run("kfac_tags", race.kfac(task.loss, total_steps=args.steps), 1e9, args.steps)]
    for name in ("Muon", "AdamW"):
        runs.append(
            run(name, race.scheduled(task.loss, tuned(TASK, name)), runs[0].seconds[-1], None)
        )

    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    for each in runs:
        axes.plot(each.seconds, each.values, label=each.name)
        print(
            f"| {each.name} | {each.values[-1]:.3f} | {each.steps[-1]} | {each.seconds[-1]:.0f} |"
        )
    axes.set(xlabel="seconds, compilation included", ylabel=task.label, xlim=(0, None))
    axes.legend()
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
