import jax
import jax.numpy as jnp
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
    # A query loss counts as it is written: here with the wrong sign, and without the penalty.
    negated = lambda w, b: -jnp.mean((b[0] @ w - b[1]) ** 2)
    assert_close(fitted.scores(queries, batches, query_loss=negated), -scores)


@pytest.mark.slow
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


def explicit_scores(fitted, query_loss, loss, w, batch):
    def each(f):
        one = lambda *example: jax.grad(f)(w, [a[None] for a in example]).ravel()
        return np.asarray(jax.jit(jax.vmap(one))(*batch))

    matrix = np.asarray(fitted.curvature.to_dense()) + 0.1 * np.eye(w.size)
    return each(query_loss) @ np.linalg.solve(matrix, each(loss).T) / len(batch[0])


@pytest.mark.slow
def test_mean_of_sequences_own_means_and_a_query_loss_of_mixed_signs():
    mask = np.float64(np.arange(6) < np.array([1, 2, 6, 5])[:, None])
    w, batch = normal(3, 4), (normal(4, 6, 3), np.arange(24).reshape(4, 6) % 4, mask)
    parts = [tuple(a[at] for a in batch) for at in (slice(2), slice(2, 4))]

    def loss(w, b):
        return ((kt.softmax_cross_entropy(b[0] @ w, b[1]) * b[2]).sum(1) / b[2].sum(1)).mean()

    def margin(w, b):
        return loss(w, b) - loss(w, (b[0], (b[1] + 1) % 4, b[2])) + (b[0] @ w).mean()

    fitted = kt.influence(loss, w, parts, damping=0.1, method="kfac")
    expected = explicit_scores(fitted, loss, loss, w, batch)
    assert_close(fitted.scores(batch, parts), expected)
    assert_close(fitted.self_influence(parts), np.diag(expected))
    found = fitted.scores(batch, parts, query_loss=margin)
    assert_close(found, explicit_scores(fitted, margin, loss, w, batch))


def test_an_example_whose_loss_is_not_finite_is_reported():
    w, batch = normal(2, 3), (normal(5, 2), np.array([0, 1, 2, 3, 0]))
    loss = lambda w, b: kt.softmax_cross_entropy(b[0] @ w, b[1]).mean()
    with pytest.warns(RuntimeWarning, match=r"1 of the 5 examples, first for \[3\]"):
        scores = kt.influence(loss, w, [batch], method="kfac").self_influence([batch])
    np.testing.assert_array_equal(np.isnan(scores), np.arange(5) == 3)
