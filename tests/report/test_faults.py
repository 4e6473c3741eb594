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


def test_transformation_gives_nan_and_keeps_its_state():
    params, x, loss = draw(z=(3, 4), a=(4, 2)), normal(5, 3), network(lambda h: h)
    tx = kt.scale_by_kfac(loss, x, damping=0.1, key=jax.random.key(0), curvature_period=2)
    state = tx.init(params)
    bad_factors, bad_gradient = (params, 1e25 * x), (jax.tree.map(jnp.log, params), x)
    for faults in ([bad_factors, bad_gradient], [bad_gradient]):  # with new factors, and without
        for grads, batch in faults:
            updates, same = tx.update(grads, state, params, batch=batch)
            jax.tree.map(np.testing.assert_array_equal, same, state)
            assert all(np.isnan(a).all() for a in updates.values())
        updates, state = tx.update(params, state, params, batch=x)
        assert all(np.all(np.abs(a) > 0) for a in updates.values())


def test_a_gradient_whose_norm_overflows_and_a_part_of_its_own_are_found():
    steep = lambda p, x: 1e25 * kt.squared_error(x @ p["w"], 0.0).mean()
    with jax.enable_x64(False):
        fault = kt.find_non_finite(steep, {"w": jnp.ones((2, 1))}, jnp.ones((3, 2)))
    assert (fault.what, fault.path) == ("gradient's norm", "['w']")

    normalised = lambda w, x: ((x / x.std() @ w) ** 2).mean()
    x, parts = jnp.array([[1.0], [1], [0], [1]]), {"micro_batch_size": 2, "independent_parts": True}
    assert kt.find_non_finite(normalised, jnp.ones(1), x, micro_batch_size=2) is None
    assert kt.find_non_finite(normalised, jnp.ones(1), x, **parts).what == "input"


def test_a_skipped_step_shows_no_plausible_loss():
    loss = lambda w, x: ((x @ w - 1) ** 2).mean() + jnp.linalg.norm(w)
    opt, w, x = kt.Optimizer(loss, total_steps=10), jnp.zeros(2), jnp.eye(2)
    stats = opt.step(w, opt.init(w, x, key=jax.random.key(0)), x)[2]
    assert stats.skipped and jnp.isnan(stats.loss)


def test_an_estimator_skips_a_batch_that_is_not_finite_unless_it_has_seen_no_other():
    estimator, w, x = kt.Estimator(lambda w, x: ((x @ w) ** 2).mean()), jnp.ones(2), jnp.eye(2)
    state, traces = estimator.init(w, x), []
    for scale in (jnp.nan, 1, jnp.inf):
        state = estimator.update(state, w, scale * x, key=jax.random.key(0))
        traces.append(estimator.operator(state).trace())
    assert jnp.isnan(traces[0]) and traces[1] == traces[2] == pytest.approx(2)


def test_a_state_of_another_head_and_a_huge_count_are_refused():
    loss = lambda p, x: ((jnp.tanh(x @ p["w"]) @ p["head"]) ** 2).mean()
    small, large = ({"w": jnp.eye(2), "head": jnp.ones((2, n))} for n in (1, 3))
    opt, x = kt.Optimizer(loss, total_steps=10), jnp.eye(2)
    with pytest.raises(ValueError, match=r"another model.*head.*\(2, 1\), not \(2, 3\)"):
        opt.step(large, opt.init(small, x, key=jax.random.key(0)), x)
    for name in ("total_steps", "curvature_period"):
        with pytest.raises(ValueError, match=f"{name}=2147483648.*at most"):
            kt.Optimizer(loss, **{name: 2**31})
