import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import kfac_tags as kt
from tests.curvature import networks
from tests.reference import assert_close, normal, regression

pytestmark = pytest.mark.usefixtures("x64")


def test_scores_agree_with_leave_one_out_refits_of_a_ridge_regression():
    n, l2 = 400, 0.1
    x = np.asarray(normal(n + 3, 4))
    y = x @ np.arange(4.0) + np.asarray(normal(n + 3, seed=2))
    queries, x, y = (x[n:], y[n:]), x[:n], y[:n]

    def fit(keep):
        return np.linalg.solve(x[keep].T @ x[keep] + n * l2 * np.eye(4), x[keep].T @ y[keep])

    w = fit(slice(None))
    errors = lambda w: (queries[0] @ w - queries[1]) ** 2
    rises = np.stack([errors(fit(np.arange(n) != i)) - errors(w) for i in range(n)], 1)
    loss = lambda w, b: kt.squared_error(b[0] @ w, b[1]).mean() + l2 * w @ w
    batches = [(x[:250], y[:250]), (x[250:], y[250:])]
    fitted = kt.influence(loss, w, batches, damping=2 * l2)
    scores = fitted.scores(queries, iter(batches))
    assert_close(scores, rises, 0.05)
    for harmful, order in ((False, np.argsort(-scores)), (True, np.argsort(scores))):
        top = fitted.top_k(queries, batches, 5, harmful=harmful)
        np.testing.assert_array_equal(top.indices, order[:, :5])
        np.testing.assert_array_equal(top.scores, np.take_along_axis(scores, order[:, :5], 1))
    doubled = fitted.scores(queries, batches, query_loss=lambda w, b: 2 * loss(w, b))
    assert_close(doubled, 2 * scores)


@pytest.mark.parametrize("network", [*networks.ALL, networks.packed])
def test_scores_equal_those_of_explicit_gradients(network):
    model, params, x, _ = network()
    flat, unravel = ravel_pytree(params)
    each = lambda v: (model(unravel(v), x) ** 2).reshape(len(x), -1).mean(1)
    grads = np.asarray(jax.jit(jax.jacrev(each))(flat))
    fitted = kt.influence(regression(model), params, [x], damping=0.05)
    matrix = np.asarray(fitted.curvature.to_dense()) + 0.05 * np.eye(flat.size)
    expected = grads @ np.linalg.solve(matrix, grads.T) / len(x)
    assert_close(fitted.scores(x, [x]), expected)
    assert_close(fitted.self_influence([x]), np.diag(expected))
