"""Solves Poisson's equation under a loss that jinns has built, with no optimizer setting."""

import argparse
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jinns
from jax import Array
from tqdm import trange

import kfac_tags as kt


def solution(x: Array) -> Array:
    return jnp.sin(jnp.pi * x).prod()


class Poisson(jinns.loss.PDEStatio):
    def equation(self, x: Array, u: Any, params: Any) -> Array:
        return (jinns.loss.laplacian_rev(x, u, params) + 2 * jnp.pi**2 * solution(x))[None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    jax.config.update("jax_enable_x64", True)
    keys, linear, tanh = jax.random.split(jax.random.key(0), 3), eqx.nn.Linear, (jnp.tanh,)
    layers = (linear, 2, 16), tanh, (linear, 16, 16), tanh, (linear, 16, 1)
    u, weights = jinns.nn.PINN_MLP.create(key=keys[0], eqx_list=layers, eq_type="PDEStatio")
    params = jinns.parameters.Params(nn_params=weights, eq_params={})
    loss = jinns.loss.LossPDEStatio(
        u=u,
        dynamic_loss=Poisson(),
        boundary_condition=jinns.loss.Dirichlet(),
        loss_weights=jinns.loss.LossWeightsPDEStatio(dyn_loss=1.0, boundary_loss=1.0),
        params=params,
    )
    points = jinns.data.CubicMeshPDEStatio(
        key=keys[1], n=800, nb=200, dim=2, min_pts=(0.0, 0.0), max_pts=(1.0, 1.0)
    )
    _, batch = points.get_batch()

    opt = kt.Optimizer(lambda params, batch: loss.evaluate(params, batch)[0], rule="spring")
    state = opt.init(params, batch, key=keys[2])
    for _ in trange(steps, mininterval=1):
        params, state, _ = opt.step(params, state, batch)

    tests = jax.random.uniform(keys[2], (2000, 2))
    exact, found = jax.vmap(solution)(tests), jax.vmap(lambda x: u(x, params)[0])(tests)
    print(f"relative error {jnp.linalg.norm(found - exact) / jnp.linalg.norm(exact):.1e}")


if __name__ == "__main__":
    main()
