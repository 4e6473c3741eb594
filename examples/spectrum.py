"""The Hessian of a digit classifier: its spectrum before and after training, and its sharpness.

Under plain gradient descent, the largest eigenvalue rises until it reaches 2 / rate, and then stays
near that edge of stability (Cohen et al., 2021).
"""

import argparse
import pathlib
import sys
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

import kfac_tags as kt
from examples import classifier, data, models

RATE, PERIOD = 0.1, 20  # the steps between two measurements


def loss(params: models.Params, batch: Any) -> jax.Array:
    errors = classifier.logits(params, batch[0]) - jax.nn.one_hot(batch[1], 10)
    return (errors**2).sum(1).mean() / 2


@jax.jit
def train(params: models.Params, batch: Any) -> tuple[models.Params, jax.Array]:
    """The parameters after some steps, and the sharpness there."""

    def step(_: int, params: models.Params) -> models.Params:
        return jax.tree.map(lambda a, g: a - RATE * g, params, jax.grad(loss)(params, batch))

    params = jax.lax.fori_loop(0, PERIOD, step, params)
    return params, kt.hessian(loss, params, [batch]).top_eigenvalues(1, tolerance=1e-2)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--plot", type=pathlib.Path, default="out/spectrum.png")
    args = parser.parse_args()

    rng, batch = np.random.default_rng(0), tuple(a[:500] for a in data.digits())
    first = {"hidden": models.layer(rng, 784, 32), "head": models.layer(rng, 32, 10, gain=0.1)}
    params, sharpness = first, []
    for _ in trange(max(args.steps // PERIOD, 1), desc="train"):
        params, top = train(params, batch)
        sharpness.append(float(top))

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    bins = np.arange(-3.25, 2.4 / RATE, 0.5).tolist()
    for label, at in (("before training", first), ("after", params)):
        values, weights = kt.hessian(loss, at, [batch]).spectral_density(jax.random.key(0))
        left.hist(values, bins, weights=weights, density=True, log=True, alpha=0.6, label=label)
    left.set(xlabel="eigenvalue of the Hessian", ylabel="density", ylim=(1e-6, 3))
    left.legend()
    right.plot(PERIOD * np.arange(1, len(sharpness) + 1), sharpness)
    right.axhline(2 / RATE, color="black", linestyle=":", label="2 / rate")
    right.set(xlabel="step", ylabel="largest eigenvalue")
    right.legend()
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot, dpi=90)
    print(f"the sharpness ends at {sharpness[-1]:.1f}, and 2 / rate is {2 / RATE:.1f}")


if __name__ == "__main__":
    main()
