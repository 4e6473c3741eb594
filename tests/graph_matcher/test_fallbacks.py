import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import kfac_tags as kt
from tests.reference import (
    assert_close,
    draw,
    exact,
    keep_blocks,
    normal,
    regression,
    true_curvature,
)

pytestmark = pytest.mark.usefixtures("x64")


def twice(w, x):
    return jnp.tanh(jnp.tanh(x @ w) @ w)


def looped(w, x):
    return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, jnp.tanh(s[1] @ w)), (0, x))[1]


def batched_loop(w, x):
    def row(x):
        return lax.while_loop(
            lambda s: s[0] < 2, lambda s: (s[0] + 1, jnp.tanh(s[1] @ w)), (0 * x[0], x)
        )[1]

    return jax.vmap(row)(x)


kernel = jax.custom_vjp(twice)
kernel.defvjp(lambda *args: jax.vjp(twice, *args), lambda pull, g: pull(g))
rounded = jax.custom_jvp(lambda w: jnp.round(w))
rounded.defjvp(lambda primals, tangents: (jnp.round(*primals), *tangents))

CASES = {
    "while": (looped, "while_loop"),
    "batched while": (batched_loop, "while_loop"),
    "custom_vjp": (kernel, "custom_vjp"),
    "straight through": (lambda w, x: x @ rounded(w), "custom_jvp"),
    "nonlinear": (lambda w, x: x @ jnp.tanh(w), "`tanh`"),
    "weight norm": (lambda w, x: x @ (w / jnp.linalg.norm(w, axis=0)), "`mul`"),
    "mask": (lambda w, x: x @ (w * np.tri(3)), "masked"),
    "data": (lambda w, x: x @ (w * x[:3]), "and other arrays"),
    "masked vector": (
        lambda w, x: jnp.tile(x, 3) @ jnp.where(np.arange(9) > 2, w.ravel(), 0),
        "and other arrays",
    ),
    "overlap": (lambda w, x: x @ w[:, :2] * (x @ w[:, 1:]), "do not line up"),
    "also a shift": (lambda w, x: jnp.tanh(x @ w) + w[0], "do not line up"),
}


@pytest.mark.parametrize("name", CASES)
def test_fallback_is_reported_once_and_is_the_true_diagonal(name):
    function, reason = CASES[name]
    params, x = draw(w=(3, 3)), normal(4, 3)
    model = lambda p, x: function(p["w"], x)
    plain = (lambda p, x: twice(p["w"], x)) if "while" in name else model
    with pytest.warns(kt.FallbackWarning) as caught:
        found = exact(model, params, x)
    (warning,) = caught
    assert "params['w']" in str(warning.message)
    assert reason in str(warning.message)
    assert "(test_fallbacks.py:" in str(warning.message)
    assert_close(found, keep_blocks(true_curvature(plain, params, x)))
    with pytest.raises(kt.FallbackError, match=reason):
        exact(model, params, x, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("function", [looped, batched_loop, kernel])
def test_gradient_is_right_and_the_default_trains(function):
    params, x = draw(w=(3, 3)), normal(4, 3)
    loss = regression(lambda p, x: function(p["w"], x))
    grads = jax.grad(lambda p: jnp.mean(twice(p["w"], x) ** 2))(params)
    opt = kt.Optimizer(loss, learning_rate=1e12, momentum=0.0, damping=1e12, diagonal="w")
    new, *_ = opt.step(params, opt.init(params, x, key=jax.random.key(0)), x)
    assert_close(params["w"] - new["w"], grads["w"])

    opt = kt.Optimizer(loss, diagonal="w")
    state, first = opt.init(params, x, key=jax.random.key(0)), loss(params, x)
    for _ in range(100):
        params, state, stats = opt.step(params, state, x)
    assert stats.loss < first / 20


@pytest.mark.slow
def test_unused_frozen_integer_and_empty_leaves_are_fine():
    params = draw(w=(3, 2), ice=(2, 2), spare=(2,), void=(0, 2)) | {"count": jnp.array(3)}
    x = normal(4, 3)
    loss = regression(lambda p, x: (x @ p["w"] + x[:, :0] @ p["void"]) @ p["ice"] * p["count"])
    assert kt.explain(loss, params, x, frozen="ice").fallbacks == {}
    opt = kt.Optimizer(loss, frozen="['ice']", strict=True)
    new, _, _ = opt.step(params, opt.init(params, x, key=jax.random.key(0)), x)
    assert {name for name in params if not np.array_equal(params[name], new[name])} == {"w"}
    assert jax.tree.map(jnp.result_type, new) == jax.tree.map(jnp.result_type, params)


def test_parameter_that_only_an_untagged_term_uses_is_reported():
    loss = lambda p, x: kt.squared_error(x @ p["w"], 0.0).sum() + p["t"] ** 2 + (p["w"] ** 2).sum()
    fallbacks = kt.explain(loss, draw(w=(3,), t=()), normal(4, 3)).fallbacks
    assert list(fallbacks) == ["['t']"]
    assert "no tagged loss" in fallbacks["['t']"]


def test_a_complex_weight_that_enters_a_scan_gets_a_diagonal():
    model = lambda p, x: jax.lax.map(lambda row: jnp.tanh(row @ p["w"]).real, x)
    report = kt.explain(regression(model), {"w": jnp.ones((3, 2), complex)}, normal(4, 3))
    assert sorted(report.fallbacks) == ["['w'].imag", "['w'].real"]


def test_path_that_names_nothing_is_refused():
    with pytest.raises(ValueError, match=r"frozen='v'.*names no parameter"):
        exact(lambda p, x: x @ p["w"], draw(w=(3,)), normal(4, 3), frozen="v")
