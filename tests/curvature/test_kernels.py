"""Exact products through kernels that lack a rule for `vmap` or a forward mode."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.flatten_util import ravel_pytree
from jax.interpreters import mlir

import kfac_tags as kt
from tests.reference import assert_close, draw, gauss_newton, normal


def opaque(function):
    """`function` as a primitive that can only be compiled, as a vendor's kernel."""
    primitive = core.Primitive("opaque")
    primitive.def_abstract_eval(lambda *avals: avals[0])
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    return primitive.bind


def fused(function):
    kernel = jax.custom_vjp(opaque(function))
    backward = opaque(lambda a, g: jax.vjp(function, a)[1](g)[0])
    kernel.defvjp(lambda a: (opaque(function)(a), a), lambda a, g: (backward(a, g),))
    return kernel


def model(kernel, p, x):
    layer = jax.checkpoint(lambda h, w: (h + kernel(h @ w), None))
    return lax.scan(layer, x, p["stack"])[0] @ p["head"]


def loss(kernel, p, x):
    return kt.squared_error(model(kernel, p, x), 1.0).mean()


def distance(found, expected):
    a, b = (np.float64(ravel_pytree(tree)[0]) for tree in (found, expected))
    return np.linalg.norm(a - b) / np.linalg.norm(b)


ROUNDINGS = {
    "float32": (lambda a: a, 2e-4),
    "tf32": (lambda a: lax.reduce_precision(a, 8, 10), 1e-2),
    "bfloat16": (lambda a: a.astype(jnp.bfloat16).astype(a.dtype), 5e-2),
}


@pytest.mark.slow
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("operator", [kt.ggn, kt.hessian])
def test_differences_of_one_kernel_are_near_its_own_rounding(operator, rounding):
    rounded, tolerance = ROUNDINGS[rounding]
    kernel = fused(lambda a: rounded(jax.nn.softmax(rounded(a))))
    (params, vector), x = (draw(i, stack=(2, 8, 8), head=(8, 9)) for i in (0, 1)), normal(64, 8)
    plain = functools.partial(model, jax.nn.softmax, x=x)
    outer = lambda out: jnp.mean((out - 1) ** 2)
    if operator is kt.ggn:
        expected = gauss_newton(plain, outer, params) @ ravel_pytree(vector)[0]
    else:
        expected = jax.jvp(jax.grad(lambda p: outer(plain(p))), (params,), (vector,))[1]
    with pytest.warns(kt.FallbackWarning, match=r"test_kernels\.py:\d+.*central differences"):
        found = operator(functools.partial(loss, kernel), params, [x]) @ vector
    assert distance(found, expected) < tolerance


@pytest.mark.usefixtures("x64")
def test_an_opaque_backward_rule_gives_way_to_the_function_that_it_belongs_to():
    kernel = jax.custom_vjp(jnp.tanh)
    backward = opaque(lambda a, g: g / jnp.cosh(a) ** 2)
    kernel.defvjp(lambda a: (jnp.tanh(a), a), lambda a, g: (backward(a, g),))
    params, x = draw(stack=(2, 3, 3), head=(3, 2)), normal(5, 3)
    expected = gauss_newton(lambda p: model(jnp.tanh, p, x), lambda a: jnp.mean(a**2), params)
    assert_close(kt.ggn(functools.partial(loss, kernel), params, [x]).to_dense(), expected)


@pytest.mark.usefixtures("x64")
def test_a_backward_rule_that_jax_cannot_transpose_is_followed_exactly():
    """The rule halves the slope, so the function's own forward mode would be wrong."""
    kernel = jax.custom_vjp(lambda a: a)
    kernel.defvjp(lambda a: (a, None), lambda _, g: (jnp.clip(g, -1e9, 1e9) / 2,))
    twin = lambda a: a / 2 + lax.stop_gradient(a / 2)
    params, x = draw(stack=(2, 3, 3), head=(3, 9)), normal(64, 3)
    expected = gauss_newton(lambda p: model(twin, p, x), lambda a: jnp.mean(a**2), params)
    assert_close(kt.ggn(functools.partial(loss, kernel), params, [x]).to_dense(), expected)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_all_exact_products_and_a_posterior_work_through_ragged_dot():
    params, x, sizes = draw(experts=(2, 3, 4), head=(4, 2)), normal(6, 3), jnp.array([2, 4])
    ragged = lambda p, x: jnp.tanh(lax.ragged_dot(x, p["experts"], sizes)) @ p["head"]
    chosen = np.repeat([0, 1], [2, 4])
    dense = lambda p, x: jnp.tanh(jnp.einsum("ri,rio->ro", x, p["experts"][chosen])) @ p["head"]
    of_ragged = lambda p, x: kt.squared_error(ragged(p, x), 1.0).mean()
    flat, unravel = ravel_pytree(params)
    values = lambda flat: ((dense(unravel(flat), x) - 1) ** 2).mean(1)
    slopes = jax.jacobian(values)(flat)
    expected = {
        kt.ggn: gauss_newton(lambda p: dense(p, x), lambda a: jnp.mean(a**2), params),
        kt.hessian: jax.hessian(lambda flat: values(flat).mean())(flat),
    }
    for operator, matrix in expected.items():
        assert_close(operator(of_ragged, params, [x]).to_dense(), matrix)
    per_example = lambda p, x: kt.squared_error(ragged(p, x), 1.0).mean()
    # Each example has two loss values, whose weights enter by their roots.
    assert_close(kt.empirical_fisher(per_example, params, [x]).to_dense(), slopes.T @ slopes / 3)
    posterior = kt.laplace(of_ragged, params, [x], mode="exact")
    covariance = posterior.covariance(ragged, x).reshape(12, 12)
    assert_close(np.diag(covariance), posterior.predict(ragged, x).variance.ravel())
