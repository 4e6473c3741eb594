"""Trains the 784-1000-500-250-30 autoencoder on MNIST digits: K-FAC, then Adam for as long."""

import argparse
import functools
import pathlib
import sys

import jax
import numpy as np
import optax
from matplotlib.figure import Figure

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

from examples import data, models, race
from examples.checkpoints import Checkpoints

KFAC_BATCH = 500
ADAM_BATCH, ADAM_RATE = 256, 6e-3  # from the sweep in docs/benchmarks.md


def loss(params: models.Params, x: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(models.autoencoder(params, x), x).sum(-1).mean()


@jax.jit
def reconstruct(params: models.Params, x: jax.Array) -> jax.Array:
    return jax.nn.sigmoid(models.autoencoder(params, x))


def error(params: models.Params, x: np.ndarray) -> float:
    """The squared error per image."""
    return float(((np.asarray(reconstruct(params, x)) - x) ** 2).sum(-1).mean())


def plot(runs: list[race.Run], x: np.ndarray, path: pathlib.Path) -> None:
    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = figure.subplot_mosaic("TS;TS;DD")
    race.plot_curves(axes["T"], axes["S"], runs, "squared error per training image")
    rows = [x, *(np.asarray(reconstruct(run.params, x)) for run in runs)]
    axes["D"].imshow(np.block([list(row.reshape(-1, 28, 28)) for row in rows]), cmap="gray_r")
    axes["D"].set(xticks=[], yticks=[14, 42, 70], yticklabels=["digit", *(r.name for r in runs)])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=135, help="for each optimizer")
    parser.add_argument("--plot", type=pathlib.Path, default="out/autoencoder.png")
    parser.add_argument("--checkpoints", type=pathlib.Path, help="a folder to save to and resume")
    args = parser.parse_args()

    x, _ = data.digits()
    runs = []
    for name, trainer, size in (
        ("K-FAC", race.kfac(loss), KFAC_BATCH),
        ("Adam", race.scheduled(loss, optax.adam(ADAM_RATE)), ADAM_BATCH),
    ):
        params, batches = models.init_autoencoder(0), (x[i] for i in data.shuffled(len(x), size))
        saved = args.checkpoints and Checkpoints(
            args.checkpoints / name, example="autoencoder", seconds=args.seconds
        )
        evaluate = functools.partial(error, x=x)
        runs.append(race.train(name, trainer, params, batches, args.seconds, evaluate, 25, saved))
    for run in runs:
        print(f"{run.name}: training error {run.values[-1]:.3f} after {run.steps[-1]} steps")
    plot(runs, x[:14], args.plot)
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
