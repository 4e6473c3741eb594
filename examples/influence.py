"""Finds flipped MNIST labels by self-influence, and the digits that a prediction rests on."""

import argparse
import pathlib
import sys
from typing import Any

import numpy as np
from matplotlib.figure import Figure

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

import kfac_tags as kt
from examples import classifier, data

TRAINING, FLIPPED, QUERIES, SHOWN, L2 = 4000, 200, 4, 6, 3e-3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--plot", type=pathlib.Path, default="out/influence.png")
    args = parser.parse_args()

    (x, y), rng = data.digits(), np.random.default_rng(0)
    flipped = rng.choice(TRAINING, FLIPPED, replace=False)
    y[flipped] = (y[flipped] + rng.integers(1, 10, FLIPPED)) % 10
    params = classifier.train(x[:TRAINING], y[:TRAINING], L2, args.steps)
    batches = classifier.in_batches(x[:TRAINING], y[:TRAINING])
    influence = kt.influence(classifier.loss, params, batches, damping=L2, progress=True)

    suspects = np.argsort(-influence.self_influence(batches, progress=True))
    for count in (FLIPPED, 2 * FLIPPED):
        found = np.isin(suspects[:count], flipped).sum()
        print(f"the {count} highest self-influences hold {found} of the {FLIPPED} flipped labels")

    queries = np.arange(TRAINING, TRAINING + QUERIES)
    helpful, harmful = (
        influence.top_k((x[queries], y[queries]), batches, SHOWN, harmful=flag).indices
        for flag in (False, True)
    )
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    parts: Any = figure.subfigures(1, 3, width_ratios=(1, SHOWN, SHOWN), wspace=0.05)
    titles = ("query", "most helpful", "most harmful (flipped labels in red)")
    for part, title, shown in zip(parts, titles, (queries[:, None], helpful, harmful)):
        part.suptitle(title)
        for axes, i in zip(part.subplots(*shown.shape, squeeze=False).flat, shown.flat):
            axes.imshow(x[i].reshape(28, 28), cmap="gray_r")
            axes.set_title(y[i], color="red" if i in flipped else "black", fontsize=10)
            axes.axis("off")
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot, dpi=80)
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
