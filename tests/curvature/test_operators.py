import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse.linalg
from jax.flatten_util import ravel_pytree

import kfac_tags as kt
from tests.reference import assert_close, draw, gauss_newton, normal, regression

pytestmark = pytest.mark.usefixtures("x64")
SHAPES = {"table": (4, 3), "w": (5, 2), "b": (2,), "scale": (2,), "ice": (2, 2), "short": (1, 2)}


def model(p, ids):
    """Every kind of block: a diagonal factor, part of a leaf, a hole, a diagonal, and none."""
    h = jnp.tanh(p["table"][ids] @ p["w"][:3] + p["b"]) * p["scale"] @ p["ice"]
    return h @ jnp.vstack([p["short"], jnp.ones((1, 2))])


def operator(make=kt.kfac):
    return make(regression(model), draw(**SHAPES), [np.arange(6) % 3], frozen="ice")


def flat(tree):
    return ravel_pytree(tree)[0]


@pytest.mark.slow
@pytest.mark.parametrize("make", [kt.kfac, kt.ekfac, kt.ggn, kt.hessian, kt.empirical_fisher])
def test_methods_agree_with_the_dense_matrix(make):
    op, vector = operator(make), draw(3, **SHAPES)
    dense = np.asarray(op.to_dense())
    spectrum = np.linalg.eigvalsh(dense)[::-1]
    damping = 0.1 - 2 * spectrum[-1]
    damped = dense + damping * np.eye(len(dense))
    assert_close(flat(op.solve(vector, damping)), np.linalg.solve(damped, flat(vector)))
    assert_close(op.top_eigenvalues(3), spectrum[:3])
    (value, _), (first, _) = op.top_eigenpairs(2)
    assert_close(dense @ flat(first), value * flat(first) / np.linalg.norm(flat(first)), 1e-8)
    assert_close(flat(jax.jit(lambda op: op @ vector)(op)), dense @ flat(vector))
    assert_close(flat(op.diagonal()), np.diag(dense))
    assert_close(op.trace(), np.trace(dense))
    assert_close(op.logdet(damping=damping), np.linalg.slogdet(damped)[1])
    keys = jax.random.split(jax.random.key(0), 40_000)
    samples = jax.jit(jax.vmap(lambda key: flat(op.sample(key, damping=damping))))(keys)
    assert_close(np.cov(samples.T), np.linalg.inv(damped), 0.04)


def test_errors():
    op = operator()
    with pytest.raises(ValueError, match="shaped like the parameters"):
        op @ draw(w=(2,))
    with pytest.raises(ValueError, match="at least 0"):
        op.solve(draw(**SHAPES), damping=-1)
    with pytest.raises(ValueError, match="32 parameters"):
        op.to_dense(max_bytes=100)
    with pytest.raises(ValueError, match="no batches"):
        kt.kfac(regression(model), draw(**SHAPES), iter([]))
    with pytest.raises(TypeError, match=r"\[batch\]"):
        kt.kfac(regression(model), draw(**SHAPES), np.arange(3))
    with pytest.raises(ValueError, match="find_non_finite"):
        kt.kfac(regression(lambda w, x: x @ w), np.eye(2), [np.full((1, 2), np.nan)])
    with pytest.raises(ValueError, match="from 1 to 32"):
        op.top_eigenvalues(33)


@pytest.mark.parametrize("fit", [kt.kfac, kt.ekfac])
def test_a_solve_does_not_invert_rounding(fit):
    """A softmax has no curvature along a shift of all its logits."""
    loss = lambda w, x: kt.softmax_cross_entropy(x @ w, jnp.arange(len(x)) % 4).mean()
    with jax.enable_x64(False):
        w, x = normal(3, 4), normal(32, 3)
        op, gradient = fit(loss, w, [x], mode="exact"), jax.grad(loss)(w, x)
        expected = np.linalg.pinv(np.float64(op.to_dense()), 1e-5) @ np.ravel(gradient)
        assert_close(op.solve(gradient).ravel(), expected, 1e-4)
        assert op.logdet() == -np.inf
        assert np.isnan(jax.jit(op.solve)(jnp.ones_like(w))).all()
        for call in (
            lambda: op.solve(jnp.ones_like(w), 1e-12),
            lambda: op.sample(jax.random.key(0)),
        ):
            with pytest.raises(ValueError, match=r"test_operators\.py:\d+.*Pass a `damping` of"):
                call()


def test_scipy_may_pass_stacks_of_vectors_and_of_matrices():
    op = kt.kfac(regression(lambda w, x: x @ w), normal(3, 2), [normal(5, 3)])
    dense, given, stack = np.asarray(op.to_dense()), op.as_scipy(), np.asarray(normal(4, 6, 2))
    assert_close(given @ stack[0], dense @ stack[0])
    assert_close(given.matvec(stack[0, :, 0]), dense @ stack[0, :, 0])
    if hasattr(scipy.sparse.linalg.LinearOperator, "rdot"):  # SciPy 1.18 has brought both
        assert_close(given @ stack, dense @ stack)
        assert_close(given.matvec(stack[..., 0]), stack[..., 0] @ dense)


def logits(p, x):
    return jnp.tanh(x @ p["w"]) @ p["v"]


def penalty(p):
    return 0.3 * (p["w"] ** 4).sum()


def classify(p, batch):
    return kt.softmax_cross_entropy(logits(p, batch[0]), batch[1]).mean() + penalty(p)


class Loader:
    """Unequal batches that are no list."""

    x, y = np.random.default_rng(0).normal(size=(7, 3)), np.arange(7) % 3

    def __iter__(self):
        yield from ((self.x[:5], self.y[:5]), (self.x[5:], self.y[5:]))


@pytest.mark.slow
def test_exact_operators_equal_plain_jax(capsys):
    params = draw(w=(3, 4), v=(4, 3))
    vector, unravel = ravel_pytree(params)
    each = lambda z: -jax.nn.log_softmax(z)[np.arange(7), Loader.y]
    plain = lambda p: each(logits(p, Loader.x)).mean() + penalty(p)
    hessian = jax.jit(jax.hessian(lambda v: plain(unravel(v))))(vector)
    grads = jax.jit(jax.jacrev(lambda v: each(logits(unravel(v), Loader.x))))(vector)
    ggn = gauss_newton(lambda p: logits(p, Loader.x), lambda z: each(z).mean(), params)
    assert_close(kt.ggn(classify, params, Loader(), progress=True).to_dense(), ggn)
    assert "ggn: batch 2" in capsys.readouterr().err
    assert_close(kt.hessian(classify, params, Loader()).to_dense(), hessian)
    assert_close(kt.hessian(lambda p, _: plain(p), params, [None]).to_dense(), hessian)
    fisher = kt.empirical_fisher(classify, params, Loader(), micro_batch_size=3)
    assert_close(fisher.to_dense(), grads.T @ grads / 7)


def test_ggn_is_exact_through_a_custom_vjp():
    squash = jax.custom_vjp(jnp.tanh)
    squash.defvjp(lambda x: (jnp.tanh(x),) * 2, lambda y, g: (g * (1 - y**2),))
    w, x = normal(3, 2), normal(5, 3)
    expected = gauss_newton(lambda w: jnp.tanh(x @ w), lambda out: jnp.mean(out**2), w)
    assert_close(kt.ggn(regression(lambda w, x: squash(x @ w)), w, [x]).to_dense(), expected, 1e-13)


def test_conjugate_gradients_warn_and_take_a_preconditioner():
    w, x = normal(12, 2), normal(40, 12) * np.geomspace(1, 100, 12)
    loss = regression(lambda w, x: x @ w)
    op, expected = kt.ggn(loss, w, [x]), np.linalg.solve(x.T @ x / 40 + 0.1 * np.eye(12), w)
    with pytest.warns(kt.ConvergenceWarning, match="after 2 steps"):
        op.solve(w, 0.1, max_steps=2)
    approximate = kt.kfac(loss, w, [x], mode="exact")
    assert_close(op.solve(w, 0.1, preconditioner=approximate, max_steps=2), expected)
    assert_close(jax.jit(lambda op: op.solve(w, 0.1))(op), expected)
    assert not op.solve(0 * w).any()
    assert_close(op.top_eigenvalues(2), np.full(2, np.linalg.eigvalsh(x.T @ x / 40)[-1]))


def test_large_exact_operator_refuses_and_estimates():
    x = np.diag(np.linspace(1, 2, 70))
    op = kt.ggn(regression(lambda w, x: x @ w), np.zeros((70, 70)), [x])
    for method in (op.trace, op.diagonal, op.logdet):
        with pytest.raises(ValueError, match="4,900 parameters"):
            method()
    assert_close(op.estimate_trace(jax.random.key(0), 2), 2 * (x**2).sum() / 70)


def test_default_tolerance_is_one_that_coarse_products_can_reach():
    """The operands keep ten bits, as in a GPU's default products."""
    coarse = lambda a: jax.lax.reduce_precision(a, 8, 10)
    w, x = jnp.float32(normal(6, 3)), jnp.float32(normal(32, 6))
    operator = kt.ggn(lambda w, x: kt.squared_error(coarse(x @ coarse(w)), 0.0).mean(), w, [x])
    matrix = np.array(x.T @ x / 48)
    assert_close(operator.solve(w, 0.1), np.linalg.solve(matrix + 0.1 * np.eye(6), w), 0.01)
    assert_close(operator.top_eigenvalues(1)[0], np.linalg.eigvalsh(matrix)[-1], 0.01)


def test_too_many_eigenpairs_and_leaves_that_are_no_arrays_are_refused_at_once():
    loss = lambda w, b: kt.squared_error(b["x"] @ w, 0.0).mean()
    w, batch = jnp.zeros((1000, 1000)), {"x": jnp.ones((2, 1000))}
    with pytest.raises(ValueError, match=r"5,000 largest.*test_operators\.py.*GiB"):
        kt.ggn(loss, w, [batch]).top_eigenvalues(5000)
    with pytest.raises(TypeError, match=r"\['name'\].*is a str, not an array"):
        kt.kfac(loss, w, [batch | {"name": "a"}])
    with pytest.raises(TypeError, match=r"UserDict, not an array.*dict\("):
        kt.ggn(loss, w, [collections.UserDict(batch)])
