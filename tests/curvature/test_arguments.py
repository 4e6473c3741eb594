"""A loss of several arguments gives what the same loss of one batch gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kfac_tags as kt
from tests.reference import assert_close, normal

KEY = jax.random.key(0)
W, X, Y = (jnp.float32(a) for a in (normal(3, 1), normal(6, 3), normal(6, 1, seed=1)))
BATCHES = [(X[:4], Y[:4]), [X[4:], Y[4:]]]  # PyTorch's loaders give lists
HESSIAN = 2 * np.asarray(X.T @ X) / 6


def loss(w, x, y):
    return ((x @ w - y) ** 2).mean()


@functools.wraps(loss)
def of_a_batch(w, batch):
    return loss(w, *batch)


def passing_on(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


class Module:
    def __call__(self, w, x, y, scale=1):
        return scale * loss(w, x, y)


@pytest.mark.parametrize(
    "function",
    [
        loss,
        jax.jit(loss),
        Module(),
        functools.partial(jax.jit(Module()), scale=1),
        of_a_batch,
        jax.jit(of_a_batch),
        functools.partial(jax.jit(of_a_batch)),
        functools.partial(passing_on(lambda w, batch, scale: scale * loss(w, *batch)), scale=1),
        passing_on(loss),
    ],
)
def test_every_spelling_gives_the_closed_form(function):
    assert_close(kt.hessian(function, W, BATCHES).to_dense(), HESSIAN, 1e-5)


def test_fits_equal_the_closed_form():
    assert_close(kt.kfac(loss, W, BATCHES, mode="exact").to_dense(), HESSIAN, 1e-5)
    found = kt.laplace(loss, W, BATCHES, noise=1.0).covariance(lambda w, x: x @ w, X)
    assert_close(found.reshape(6, 6), X @ np.linalg.solve(X.T @ X + np.eye(3), X.T), 1e-4)


def test_influence_and_its_query_loss():
    gradients = np.asarray(2 * (X @ W - Y) * X)
    expected = gradients @ np.linalg.solve(HESSIAN, gradients.T) / 6
    fitted = kt.influence(loss, W, BATCHES, damping=0.0, mode="exact").refined(BATCHES)
    assert_close(fitted.scores((X, Y), BATCHES, query_loss=loss), expected, 1e-3)


def test_estimator_takes_the_arguments_one_by_one_or_as_a_tuple():
    estimator = kt.Estimator(loss, mode="exact")
    state = estimator.update(estimator.init(W, X, Y), W, X, Y, key=KEY)
    state = estimator.update(state, W, (X, Y), key=KEY)
    assert_close(estimator.operator(state).to_dense(), HESSIAN, 1e-5)
    optional = kt.Estimator(lambda w, x, y=0.0: 2 * loss(w, x, y), mode="exact")
    state = optional.update(optional.init(W, X, Y), W, X, Y, key=KEY)
    assert_close(optional.operator(state).to_dense(), 2 * HESSIAN, 1e-5)


def test_a_batch_that_does_not_fit_is_named():
    with pytest.raises(TypeError, match=r"`loss` \(test_arguments.*needs 2 arguments.*a tuple"):
        kt.ggn(loss, W, [X[:2]])
