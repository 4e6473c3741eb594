"""Sums of operators and their spectra, against dense matrices."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import kfac_tags as kt
from tests.reference import assert_close, normal

pytestmark = pytest.mark.usefixtures("x64")
KEY, N = jax.random.key(0), 40
X, W = np.random.default_rng(0).normal(size=(60, N)), np.zeros(N)
GRAM = 2 * X.T @ X / len(X)
ROTATION = np.linalg.qr(X[:N])[0]


def squares(w, x):
    return jnp.mean((x @ w) ** 2)


def quadratic(w, matrices):
    return (matrices @ w @ w).sum() / 2


def test_operators_negate_scale_and_add():
    exact, blocks = kt.hessian(squares, W, [X]), kt.kfac(squares, W, [X[:30]], mode="exact")
    combined = sum([np.float64(3) * exact, blocks * jnp.asarray(0.5)]) - exact
    expected, vector = 2 * GRAM + X[:30].T @ X[:30] / 30, normal(N)
    assert_close(jax.jit(lambda op: op @ vector)(combined), expected @ vector)
    assert_close(combined.diagonal(), np.diag(expected))
    assert_close(
        combined.solve(vector, 0.1), np.linalg.solve(expected + 0.1 * np.eye(N), vector), 1e-8
    )
    assert_close(combined.logdet(), np.linalg.slogdet(expected)[1])
    assert_close(-(-exact).top_eigenvalues(1), np.linalg.eigvalsh(GRAM)[:1])


@pytest.mark.parametrize("make", [kt.ggn, kt.kfac, kt.ekfac])
def test_a_multiple_has_the_inverse_and_the_determinant_of_the_dense_matrix(make):
    operator, damped = 3 * make(squares, W, [X], mode="exact"), 3 * GRAM + 0.2 * np.eye(N)
    assert_close(operator.inverse_diagonal(damping=0.2), np.diag(np.linalg.inv(damped)))
    assert_close(operator.logdet(0.2), np.linalg.slogdet(damped)[1])
    assert_close(operator.solve(X[0], 0.2), np.linalg.solve(damped, X[0]), 1e-8)


def test_what_has_no_result_is_refused():
    operator = kt.kfac(squares, W, [X[:5]])
    with pytest.raises(ValueError, match=r"test_spectra.py:\d+.*different parameters"):
        operator + kt.kfac(squares, W[:3], [X[:, :3]])
    with pytest.raises(TypeError, match="pass `damping`"):
        operator + 1.0
    with pytest.raises(TypeError, match="one real number"):
        operator * W
    with pytest.raises(ValueError, match="`damping`"):
        operator.inverse_diagonal()
    with pytest.raises(ValueError, match="positive definite"):
        operator.estimate_logdet(KEY)


@jax.jit
def top_two(matrix):
    return kt.hessian(quadratic, W, [matrix[None]]).top_eigenvalues(2)


@hypothesis.given(st.lists(st.sampled_from([-9.0, 0.0, 1.0, 1.001, 5.0]), min_size=1, max_size=N))
def test_top_eigenvalues_under_jit_find_repeated_and_negative_ones(some):
    values = np.resize(some, N)
    found = top_two(ROTATION * values @ ROTATION.T)
    np.testing.assert_allclose(found, np.sort(values)[:-3:-1], atol=1e-8)


@pytest.mark.parametrize("distinct", [1, 3, N])
def test_the_density_of_a_diagonal_matrix_has_its_moments(distinct):
    """Random signs see each eigenvalue of a diagonal matrix with the same weight."""
    spectrum = np.resize(np.linspace(4, -1, distinct), N)
    operator = kt.hessian(lambda w, d: (d * w**2).sum() / 2, W, [spectrum[None]])
    values, weights = operator.spectral_density(KEY, samples=2, steps=8)
    assert values.shape == weights.shape == (16,) and (np.diff(values) >= 0).all()
    for power in range(16):
        np.testing.assert_allclose(weights @ values**power, np.mean(spectrum**power), 1e-8)


def test_the_estimate_of_the_log_determinant_is_near_the_dense_one():
    estimate = jax.jit(lambda op: op.estimate_logdet(KEY, damping=0.1, samples=2000, steps=30))
    expected = np.linalg.slogdet(GRAM + 0.1 * np.eye(N))[1]
    np.testing.assert_allclose(estimate(kt.ggn(squares, W, [X])), expected, atol=0.6)
