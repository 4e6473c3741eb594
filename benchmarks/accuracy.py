"""The convnet's held-out error on MNIST digits: K-FAC with no settings, and tuned Adam."""

import argparse
import time

from benchmarks.sweep import final
from benchmarks.tasks import TASKS
from examples import race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds, task = parser.parse_args().seeds, TASKS["convnet"]()
    adam = task.baselines["Adam"]
    print("| Optimizer | Held-out error of each seed, % | Seconds per seed |\n|---|---|---|")
    for name, trainer in (
        ("Adam", race.scheduled(task.loss, adam.make(adam.rate))),
        ("K-FAC", race.kfac(task.loss)),
    ):
        start = time.perf_counter()
        errors = [f"{final(task, trainer, adam.batch, adam.steps, i):.1f}" for i in range(seeds)]
        seconds = (time.perf_counter() - start) / seeds
        print(f"| {name} | {', '.join(errors)} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
