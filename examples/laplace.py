"""Laplace posteriors: error bars for a regression, and calibration on MNIST digits."""

import argparse
import pathlib
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

import kfac_tags as kt
from examples import classifier, data, models
from examples.calibration import judge, reliability


def curve(params: models.Params, x: jax.Array) -> jax.Array:
    hidden = jnp.tanh(x[:, None] @ params[0]["w"] + params[0]["b"])
    return (hidden @ params[1]["w"] + params[1]["b"])[:, 0]


def regression(axes: Any, steps: int) -> None:
    """Noisy points of a sine, with a gap."""
    rng = np.random.default_rng(0)
    x = np.float32(rng.choice([-1, 1], 80) * rng.uniform(1, 3, 80))
    batch = x, np.float32(np.sin(2 * x) + 0.15 * rng.standard_normal(80))

    def loss(params: models.Params, batch: Any) -> jax.Array:
        return optax.squared_error(curve(params, batch[0]), batch[1]).mean()

    params, opt = (
        [models.layer(rng, 1, 20), models.layer(rng, 20, 1)],
        kt.Optimizer(loss, weight_decay=3e-4),
    )
    state = opt.init(params, batch, key=jax.random.key(0))
    for _ in range(steps):
        params, state, _ = opt.step(params, state, batch)
    posterior = kt.laplace(loss, params, [batch]).tune()
    print(f"regression: the noise is tuned to {posterior.noise:.3f}, and is 0.15 in truth")
    grid = np.linspace(-5, 5, 200, dtype=np.float32)
    mean, variance = posterior.predict(curve, grid)
    axes.fill_between(grid, mean - 2 * variance**0.5, mean + 2 * variance**0.5, alpha=0.3)
    axes.plot(grid, mean, *batch, "k.")
    axes.set(title="mean and two standard deviations", ylim=(-3, 3))


def report(name: str, p: np.ndarray, labels: np.ndarray, axes: Any) -> None:
    """Prints the log-likelihood and the expected calibration error, and draws the latter's bins."""
    likelihoods, _, right = judged = judge(p, labels)
    said, found = reliability(judged)
    likelihood, error = likelihoods.mean(), np.abs(said - found).mean()
    print(
        f"{name}: held-out log-likelihood {likelihood:.3f}, calibration error {error:.3f}, "
        f"accuracy {right.mean():.3f}"
    )
    axes.plot(said, found, "o-", label=name)


def digits(calibration: Any, entropies: Any, steps: int) -> None:
    x, y = data.digits()
    params = classifier.train(x[:3500], y[:3500], 1e-6, steps)
    batches = classifier.in_batches(x[:3500], y[:3500])
    posterior = kt.laplace(classifier.loss, params, batches).tune()
    last = kt.laplace(classifier.loss, params, batches, subset="head").tune()
    print(posterior, last, sep="\n")

    def validation(candidate: kt.Posterior) -> float:
        p = np.asarray(candidate.probabilities(classifier.logits, x[3500:4000]))
        return np.log(p[np.arange(len(p)), y[3500:4000]]).mean()

    # For comparison, digits that were kept aside choose the precision.
    candidates = [posterior.replace(prior_precision=p) for p in np.geomspace(0.1, 1000, 13)]
    chosen = max(candidates, key=validation)
    angles, images = np.arange(4), x[4000:].reshape(-1, 28, 28)
    for name, predict in (
        ("trained", lambda x: jax.nn.softmax(classifier.logits(params, x))),
        ("all layers", lambda x: posterior.probabilities(classifier.logits, x)),
        ("last layer", lambda x: last.probabilities(classifier.logits, x)),
        ("all layers, validated", lambda x: chosen.probabilities(classifier.logits, x)),
    ):
        turned = [np.asarray(predict(np.rot90(images, k, (1, 2)).reshape(-1, 784))) for k in angles]
        report(name, turned[0], y[4000:], calibration)
        entropies.plot(90 * angles, [jax.scipy.special.entr(p).sum(1).mean() for p in turned], "o-")
    calibration.axline((1, 1), slope=1, color="black", linestyle=":")
    calibration.set(xlabel="confidence", ylabel="accuracy", title="held-out digits")
    calibration.legend()
    entropies.set(xlabel="degrees", ylabel="predictive entropy", title="rotated digits")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--plot", type=pathlib.Path, default="out/laplace.png")
    args = parser.parse_args()

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    regression(left, args.steps)
    digits(middle, right, args.steps)
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot, dpi=90)
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
