"""The error bars of `laplace(...).tune()` with no settings, on digits and on a regression's gap.

Seconds run from the trained weights to the predictions, and include compilation. With `--peer`,
laplax does the same job, with its prior chosen by its marginal likelihood.
"""

import argparse
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

import kfac_tags as kt
from examples import classifier, data, models
from examples.calibration import judge, reliability

GAP = np.linspace(-0.8, 0.8, 9, dtype=np.float32)[:, None]
REGRESSIONS = {"small": ((1, 20, 1), 80), "large": ((1, 128, 128, 1), 1000)}  # widths and points
PEER_RANK = 100


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    jax.clear_caches()
    start = time.perf_counter()
    return jax.block_until_ready(function()), time.perf_counter() - start


def by_laplax(model: Any, params: Any, batch: Any, x: Any, loss: str, **kind: Any) -> Any:
    """The prior precision that laplax chooses, and its predictions for `x`."""
    import laplax

    def model_fn(input: Array, params: Any) -> Array:
        return model(params, input)

    examples = {"input": jnp.asarray(batch[0]), "target": jnp.asarray(batch[1])}
    task = {"loss_fn": loss, "curv_type": kind["curv_type"]}
    extra = {} if kind["curv_type"] == "full" else {"rank": PEER_RANK, "key": jax.random.key(0)}
    posterior, curvature = laplax.laplace(
        model_fn, params, examples, curv_mv_jit=True, **task, **extra
    )
    prior, predictive = laplax.calibration(
        posterior,
        model_fn,
        params,
        examples,
        curv_estimate=curvature,
        predictive_type=kind["predictive_type"],
        calibration_objective="marginal_log_likelihood",
        **task,
    )
    return prior["prior_prec"], jax.lax.map(
        predictive(prior_arguments=prior), jnp.asarray(x), batch_size=10
    )


def digits(seed: int, with_peer: bool) -> None:
    x, y = data.digits()
    params = classifier.train(x[:3500], y[:3500], 1e-6, 2000, seed)
    batches = classifier.in_batches(x[:3500], y[:3500])

    def report(name: str, probabilities: Any, seconds: float = 0) -> None:
        judged = judge(probabilities, y[4000:])
        error = np.abs(np.subtract(*reliability(judged))).mean()
        print(f"| {seed} | {name} | {judged[0].mean():.3f} | {error:.3f} | {seconds:.0f} |")

    def validation(candidate: kt.Posterior) -> float:
        probabilities = candidate.probabilities(classifier.logits, x[3500:4000])
        return judge(probabilities, y[3500:4000])[0].mean()

    def ours(refit: bool) -> tuple[kt.Posterior, Array]:
        posterior = kt.laplace(classifier.loss, params, batches).tune(refit=refit)
        return posterior, posterior.probabilities(classifier.logits, x[4000:])

    report("the trained model", jax.nn.softmax(classifier.logits(params, jnp.asarray(x[4000:]))))
    for refit in (True, False):
        (posterior, probabilities), seconds = timed(functools.partial(ours, refit))
        prior = next(iter(posterior.prior_precision.values()))
        report(f"{posterior.method}, refit={refit}, prior {prior:.3g}", probabilities, seconds)
    candidates = (posterior.replace(prior_precision=p) for p in np.geomspace(0.1, 1000, 13))
    report("validated", max(candidates, key=validation).probabilities(classifier.logits, x[4000:]))
    if with_peer:
        job = classifier.logits, params, (x[:3500], y[:3500]), x[4000:], "cross_entropy"
        kind = {"curv_type": "lanczos", "predictive_type": "mean_field_0"}
        (prior, found), seconds = timed(lambda: by_laplax(*job, **kind))
        report(f"laplax, prior {prior:.3g}", found["special_pred_act"], seconds)


def curve(params: Any, x: Array) -> Array:
    for layer in params[:-1]:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def misfit(params: Any, batch: Any) -> Array:
    return optax.squared_error(curve(params, batch[0]), batch[1]).mean()


@jax.jit
def fitted(params: Any, batch: Any) -> Any:
    """After 3,000 steps of Adam, with no weight decay."""
    tx = optax.adam(optax.linear_schedule(1e-2, 0, 3000))

    def step(_: int, carry: Any) -> Any:
        updates, state = tx.update(jax.grad(misfit)(carry[0], batch), carry[1])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, 3000, step, (params, tx.init(params)))[0]


def exact_deviations(params: Any, x: Any, prior: float, noise: float) -> np.ndarray:
    """Those of the dense Gauss-Newton posterior in the gap, as a Gaussian process in float64."""
    with jax.enable_x64():
        wide = jax.tree.map(lambda a: np.asarray(a, float), params)
        gradient = jax.grad(lambda p, x: curve(p, x)[0])
        rows = np.asarray(jax.vmap(lambda x: ravel_pytree(gradient(wide, x))[0])(np.r_[GAP, x]))
    kernel, n = rows @ rows.T / prior, len(GAP)
    known = np.linalg.solve(kernel[n:, n:] + noise**2 * np.eye(len(x)), kernel[n:, :n])
    return np.diag(kernel[:n, :n] - kernel[:n, n:] @ known) ** 0.5


def gap(name: str, seed: int, with_peer: bool) -> None:
    (widths, count), rng = REGRESSIONS[name], np.random.default_rng(seed)
    x = np.float32(rng.choice([-1, 1], (count, 1)) * rng.uniform(1, 3, (count, 1)))
    batch = x, np.float32(np.sin(2 * x) + 0.15 * rng.standard_normal(x.shape))
    layers = [models.layer(rng, *shape) for shape in itertools.pairwise(widths)]
    params = jax.block_until_ready(fitted(layers, batch))

    def report(label: str, deviations: Any, prior: Any, noise: Any, seconds: float) -> None:
        ratios = np.ravel(deviations) / exact_deviations(params, x, float(prior), float(noise))
        cells = f"{prior:.3g} | {noise:.3f} | {ratios.min():.3f}–{ratios.max():.3f} | {seconds:.0f}"
        print(f"| {name} | {seed} | {label} | {cells} |", flush=True)

    def ours(**method: Any) -> tuple[kt.Posterior, Array]:
        posterior = kt.laplace(misfit, params, [batch], **method).tune()
        return posterior, posterior.predict(curve, GAP).variance

    for function in (ours, lambda: ours(method="kfac")):
        (posterior, variances), seconds = timed(function)
        prior = next(iter(posterior.prior_precision.values()))
        report(
            f"{posterior.method} {posterior.rank or ''}",
            variances**0.5,
            prior,
            posterior.noise,
            seconds,
        )
    if with_peer:
        kind = {"curv_type": "full" if name == "small" else "lanczos", "predictive_type": "none"}
        (prior, found), seconds = timed(lambda: by_laplax(curve, params, batch, GAP, "mse", **kind))
        # Its loss is the plain sum of squares, which is a normal likelihood of variance 1/2.
        report("laplax", found["pred_std"], prior, 0.5**0.5, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["digits", *REGRESSIONS])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--peer", action="store_true", help="also run laplax")
    args = parser.parse_args()
    for seed in args.seeds:
        if args.task == "digits":
            digits(seed, args.peer)
        else:
            gap(args.task, seed, args.peer)


if __name__ == "__main__":
    main()
