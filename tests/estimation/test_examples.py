"""Splitting, `sharing="reduce"` and per-example gradients agree on where the examples lie."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree

import kfac_tags as kt
from tests.reference import assert_close, draw, gauss_newton, normal

pytestmark = pytest.mark.usefixtures("x64")


def last_output(p, x):
    """A recurrent network on a time-major batch, [time, example, feature]."""
    cell = lambda h, row: (jnp.tanh(row @ p["w"] + h / 2), None)
    return lax.scan(cell, jnp.zeros((x.shape[1], 3)), x)[0] @ p["head"]


def summed(p, x, y):
    return ((last_output(p, x) - y) ** 2).sum()


def problem():
    return draw(w=(4, 3), head=(3,)), normal(5, 8, 4), normal(8)


def test_a_time_major_batch_is_split_by_its_examples():
    params, x, y = problem()
    expected = gauss_newton(lambda p: last_output(p, x), lambda a: (a**2).sum(), params)
    halves = [(x[:, :5], y[:5]), (x[:, 5:], y[5:])]
    assert_close(kt.ggn(summed, params, halves, micro_batch_size=2).to_dense(), expected)


def test_a_time_major_batch_has_the_gradients_of_its_examples():
    params, x, y = problem()
    flat, unravel = ravel_pytree(params)
    slopes = jax.jacobian(lambda a: (last_output(unravel(a), x) - y) ** 2)(flat)
    assert_close(kt.empirical_fisher(summed, params, [(x, y)]).to_dense(), slopes.T @ slopes)


def test_reduce_is_exact_for_a_linear_mean_over_the_leading_axis_of_time():
    w, x = normal(4, 2), normal(5, 8, 4)
    loss = lambda w, x: (((x @ w).mean(0) - 1) ** 2).mean()
    found = kt.kfac(loss, w, [x], mode="exact", sharing="reduce", strict=True).to_dense()
    assert_close(found, np.kron(x.mean(0).T @ x.mean(0) / 8, np.eye(2)))


def test_the_hessian_of_a_term_without_a_layer_is_that_of_the_joined_batch():
    w, x = normal(3), normal(7, 3)
    loss = lambda w, x: (w**4).sum() * x.mean()
    found = kt.hessian(loss, w, [x[:2], x[2:]]).to_dense()
    assert_close(found, np.diag(12 * w**2 * x.mean()))


def test_the_hessian_of_a_penalty_counts_once_in_a_stream():
    w, x = normal(3), normal(7, 3)
    found = kt.hessian(lambda w, x: (w**4).sum(), w, [x[:2], x[2:]]).to_dense()
    assert_close(found, np.diag(12 * w**2))
