"""The orthogonal rule's two kinds of factors, at equal steps, with the seconds that they take."""

import argparse
import functools
import statistics

from benchmarks.tasks import TASKS
from benchmarks.time_to_target import run, spread
from examples import race

FIRST_SEED = 10
# The task, its batch size, its steps and its number of seeds.
RACES = [
    ("small-short", 16, 600, 2),
    ("small-large", 128, 400, 2),
    ("tied-short", 32, 150, 3),
    ("resnet", 64, 500, 3),
]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Task | Batch | Steps | Factors | Mean result | Seconds |\n" + "|---" * 6 + "|")
    for name, size, steps, count in RACES:
        task = TASKS[name]()
        for factors in ("gradient", "layers"):
            trainer = functools.partial(race.kfac, task.loss, total_steps=steps, factors=factors)
            seeds = range(FIRST_SEED, FIRST_SEED + count)
            ends = [run(task, trainer(seed), size, steps, seed) for seed in seeds]
            mean, seconds = statistics.mean(e.value for e in ends), [e.seconds for e in ends]
            cells = name, size, steps, factors, f"{mean:.3f}", spread(seconds, 1)
            print("", *cells, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
