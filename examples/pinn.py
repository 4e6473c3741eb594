"""Solves Poisson's equation or the heat equation with a small network, and no optimizer setting."""

import argparse
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure
from tqdm import trange

import kfac_tags as kt

Field = Callable[[Array], Array]  # of one point in the unit square
WIDTH, INSIDE, ON_EDGE = 64, 400, 30


class Problem(NamedTuple):
    solution: Field  # which also gives the boundary values
    residual: Callable[[Field, Array], Array]
    edges: int  # how many of the left, right, lower and upper edge have given values


def _bump(x: Array) -> Array:
    return jnp.sin(jnp.pi * x).prod()


PROBLEMS = {
    "poisson": Problem(
        _bump, lambda u, x: jnp.trace(jax.hessian(u)(x)) + 2 * jnp.pi**2 * _bump(x), 4
    ),
    # The second coordinate is the time.
    "heat": Problem(
        lambda x: jnp.sin(jnp.pi * x[0]) * jnp.exp(-(jnp.pi**2) * x[1] / 4),
        lambda u, x: jax.grad(u)(x)[1] - jax.hessian(u)(x)[0, 0] / 4,
        3,
    ),
}


def network(params: Any, x: Array) -> Array:
    return jnp.tanh(x @ params["w"] + params["b"]) @ params["v"] + params["c"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=PROBLEMS)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--plot", type=pathlib.Path, default="out/pinn.png")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    problem, rng = PROBLEMS[args.problem], np.random.default_rng(args.seed)

    along = np.linspace(0, 1, ON_EDGE)
    edges = [np.c_[0 * along + side, along][:, ::turn] for turn in (1, -1) for side in (0, 1)]
    points = rng.uniform(size=(INSIDE, 2)), np.concatenate(edges[: problem.edges])
    params = {
        "w": rng.normal(size=(2, WIDTH)) / 2**0.5,
        "b": rng.normal(size=WIDTH) / 10,
        "v": rng.normal(size=WIDTH) / WIDTH**0.5,
        "c": np.zeros(()),
    }

    def misfits(params: Any, x: Array) -> Array:
        return jax.vmap(lambda x: network(params, x) - problem.solution(x))(x)

    def loss(params: Any, inside: Array, edge: Array) -> Array:
        residuals = jax.vmap(lambda x: problem.residual(lambda x: network(params, x), x))(inside)
        return jnp.mean(residuals**2) + jnp.mean(misfits(params, edge) ** 2)

    tests = jnp.asarray(rng.uniform(size=(2000, 2)))
    size = jnp.linalg.norm(jax.vmap(problem.solution)(tests))
    error = jax.jit(lambda params: jnp.linalg.norm(misfits(params, tests)) / size)

    opt = kt.Optimizer(loss, rule="spring")
    state, errors = opt.init(params, *points, key=jax.random.key(0)), []
    for _ in trange(args.steps, mininterval=1):
        params, state, _ = opt.step(params, state, *points)
        errors.append(float(error(params)))

    figure = Figure(figsize=(5, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(errors)
    axes.set(xlabel="step", ylabel="relative error of the solution")
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot, dpi=90)
    print(f"relative error {errors[-1]:.1e}; wrote {args.plot}")


if __name__ == "__main__":
    main()
