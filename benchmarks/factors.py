"""The orthogonal rule's two kinds of factors, at equal steps, with the seconds that they take."""

import argparse
import functools

from benchmarks.tasks import TASKS, language
from benchmarks.time_to_target import run, spread
from examples import models, race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(1, parser.parse_args().seeds + 1)

    small = language(functools.partial(models.init_transformer, blocks=2, width=64), {})
    races = [("small", small, 16, 600), ("small", small, 128, 150)]
    print("| Task | Batch | Steps | Factors | Result | Seconds |\n" + "|---" * 6 + "|")
    for name, task, size, steps in [*races, ("resnet", TASKS["resnet"](), 64, 500)]:
        for factors in ("gradient", "layers"):
            trainer = functools.partial(race.kfac, task.loss, total_steps=steps, factors=factors)
            ends = [run(task, trainer(seed), size, steps, seed) for seed in seeds]
            cells = spread([end.value for end in ends], 3), spread([e.seconds for e in ends], 1)
            print("", name, size, steps, factors, *cells, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
