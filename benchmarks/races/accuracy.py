"""What `Optimizer(loss, total_steps=N)` reaches beside tuned AdamW, in equal time or steps."""

import argparse

from benchmarks.races.tasks import TASKS
from benchmarks.races.time_to_target import End, baseline, ours, spread

_TRIAL = 40  # steps, whose time tells how many fit into AdamW's


def compare(name: str, seeds: range, equal_steps: bool) -> None:
    task = TASKS[name]()
    theirs = [baseline(name, task, "AdamW", seed) for seed in seeds]
    steps = [int(end.steps) for end in theirs]
    if not equal_steps:
        trial = ours(task, _TRIAL, 0)
        steps = [max(int((end.seconds - trial.first) / trial.step_time), 1) for end in theirs]
    found = [ours(task, count, seed) for count, seed in zip(steps, seeds)]

    def cells(ends: list[End]) -> list[str]:
        return [spread([end[i] for end in ends], digits) for i, digits in enumerate((3, 0, 0))]

    print("", name, "AdamW", *cells(theirs), "", sep=" | ")
    print("", name, "kfac_tags", *cells(found), "", sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TASKS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--equal-steps", action="store_true")
    args = parser.parse_args()

    print("| Task | Optimizer | Result | Steps | Seconds |\n|---|---|---|---|---|")
    for name in [args.only] if args.only else ("autoencoder", "convnet"):
        compare(name, range(1, args.seeds + 1), args.equal_steps)


if __name__ == "__main__":
    main()
