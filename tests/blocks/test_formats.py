"""A state or a curvature of an unknown format is refused, and never trained on."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kfac_tags as kt
from tests.reference import assert_close, draw, normal

KEY, PARAMS, X = jax.random.key(0), draw(w=(3, 2)), normal(8, 3)
REFUSED = r"test_formats\.py:\d+ has format 99.*reads format 1.*Install"


def loss(p, x):
    return kt.squared_error(x @ p["w"], 1.0).mean()


def from_the_future(tree):
    """`tree` as a later version might have written it."""
    is_format = lambda path: jax.tree_util.keystr(path).endswith(".format")
    return jax.tree.map_with_path(lambda path, a: a + 98 if is_format(path) else a, tree)


def test_optimizer_raises_or_under_jit_skips():
    opt = kt.Optimizer(loss, learning_rate=0.1, momentum=0.0, damping=0.1)
    params, state, stats = opt.step(PARAMS, opt.init(PARAMS, X, key=KEY), X)
    assert not stats.skipped
    state = from_the_future(state)
    with pytest.raises(ValueError, match=REFUSED):
        opt.step(params, state, X)
    *after, stats = jax.jit(opt.step)(params, state, X)
    assert stats.skipped
    assert_close(after, [params, state], 0)


def test_transformation_raises_or_under_jit_gives_nan():
    tx = kt.scale_by_kfac(loss, X, damping=0.1, key=KEY)
    state = from_the_future(tx.init(PARAMS))
    with pytest.raises(ValueError, match=REFUSED):
        tx.update(PARAMS, state, PARAMS, batch=X)
    updates, after = jax.jit(tx.update)(PARAMS, state, PARAMS, batch=X)
    assert jnp.isnan(updates["w"]).all()
    assert_close(after, state, 0)


def test_estimator_raises_or_under_jit_leaves_the_state():
    estimator = kt.Estimator(loss)
    state = from_the_future(estimator.init(PARAMS, X))
    for use in (estimator.operator, lambda state: estimator.update(state, PARAMS, X, key=KEY)):
        with pytest.raises(ValueError, match=REFUSED):
            use(state)
    assert_close(jax.jit(estimator.update)(state, PARAMS, X, key=KEY), state, 0)
    assert np.isnan(jax.jit(lambda state: estimator.operator(state).trace())(state))


@pytest.mark.parametrize("fit", [kt.kfac, kt.ekfac])
def test_operator_raises_or_under_jit_gives_nan(fit):
    operator = dataclasses.replace(fit(loss, PARAMS, [X]), format=jnp.int32(99))
    for use in (
        lambda op: (op @ PARAMS)["w"],
        lambda op: op.solve(PARAMS, 1.0)["w"],
        lambda op: op.sample(KEY, 1.0)["w"],
        lambda op: op.logdet(1.0),
        lambda op: op.trace(),
        lambda op: op.to_dense(),
    ):
        with pytest.raises(ValueError, match=REFUSED):
            use(operator)
        assert np.isnan(jax.jit(use)(operator)).all()


def test_posterior_and_influence_raise():
    posterior, scorer = (from_the_future(f(loss, PARAMS, [X])) for f in (kt.laplace, kt.influence))
    for use in (
        posterior.log_marginal_likelihood,
        posterior.tune,
        lambda: posterior.sample(KEY),
        lambda: posterior.predict(lambda p, x: x @ p["w"], X),
        lambda: scorer.scores(X, [X]),
        lambda: scorer.self_influence([X]),
    ):
        with pytest.raises(ValueError, match=REFUSED):
            use()
