"""`find_non_finite`, and faults that the optimizer's own tests leave out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kfac_tags as kt
from tests.reference import draw, normal


def network(between):
    def loss(p, x):
        return kt.squared_error(between(x @ p["z"]) @ p["a"], 0.0).mean()

    return loss


@pytest.mark.parametrize(
    ("between", "scale", "what", "path"),
    [
        (jnp.tanh, jnp.nan, "input", "['z']"),
        (jnp.log, 1.0, "input", "['a']"),
        (lambda h: jnp.sqrt(h - h), 1.0, "cotangent", "['z']"),
        (lambda h: h, 1e25, "loss", None),
        (lambda h: 1e-25 * h, 1e25, "factor", "['z']"),
    ],
)
def test_first_non_finite_layer_is_named(between, scale, what, path):
    params, x = draw(z=(3, 4), a=(4, 2)), scale * normal(5, 3)
    found = kt.find_non_finite(network(between), params, x)
    assert (found.what, found.path) == (what, path)
    assert "test_faults.py" in str(found)


def test_finite_batch_and_bad_parameter():
    params, x, loss = draw(z=(3, 4), a=(4, 2)), normal(5, 3), network(jnp.tanh)
    assert kt.find_non_finite(loss, params, x) is None
    params["a"] *= jnp.inf
    assert kt.find_non_finite(loss, params, x)[:2] == ("parameter", "['a']")


def test_earliest_iteration_of_a_scan_wins():
    def loss(p, x):
        h = jax.lax.scan(lambda h, w: (h @ w["first"] @ w["second"], None), x, p)[0]
        return kt.squared_error(h, 0.0).mean()

    params = {"first": np.ones((4, 1, 1), "f"), "second": np.ones((4, 1, 1), "f")}
    params["second"][:2] = 1e30
    found = kt.find_non_finite(loss, params, np.ones((2, 1), "f"))
    assert (found.what, found.path, found.iteration) == ("output", "['second']", (1,))


def test_transformation_gives_zeros_and_keeps_its_state():
    params, x, loss = draw(z=(3, 4), a=(4, 2)), normal(5, 3), network(lambda h: h)
    tx = kt.scale_by_kfac(loss, x, damping=0.1, key=jax.random.key(0), curvature_period=2)
    state = tx.init(params)
    bad_factors, bad_gradient = (params, 1e25 * x), (jax.tree.map(jnp.log, params), x)
    for faults in ([bad_factors, bad_gradient], [bad_gradient]):  # with new factors, and without
        for grads, batch in faults:
            updates, same = tx.update(grads, state, params, batch=batch)
            jax.tree.map(np.testing.assert_array_equal, same, state)
            assert not any(np.any(a) for a in updates.values())
        updates, state = tx.update(params, state, params, batch=x)
        assert all(np.all(np.abs(a) > 0) for a in updates.values())
