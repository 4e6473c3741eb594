"""Posteriors that take further data, a prior's mean, complex weights and several noises."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import scipy.optimize
import scipy.stats

import kfac_tags as kt
from tests.reference import assert_close, normal

pytestmark = pytest.mark.usefixtures("x64")
X, Y = np.split(np.random.default_rng(0).normal(size=(20, 7)), [6], 1)


def model(w, x):
    return x @ w


def squares(w, x, y):
    return jnp.mean((x @ w - y) ** 2)


def covariance(x, noise, prior):
    return np.linalg.inv(x.T @ x / noise**2 + prior * np.eye(x.shape[1]))


@pytest.mark.parametrize(("method", "rank"), [("dense", None), ("low_rank", 2)])
def test_an_update_gives_the_posterior_of_all_the_data(method, rank):
    settings = {"noise": 0.5, "prior_precision": 2.0, "method": method, "rank": rank}
    sigma = covariance(X[:5], 0.5, 2.0)
    mode = jnp.asarray(sigma @ X[:5].T @ Y[:5] / 0.25)
    posterior = kt.laplace(squares, mode, [(X[:2], Y[:2])], **settings).update([(X[2:5], Y[2:5])])
    assert_close(posterior.predict(model, X).variance[:, 0], np.diag(X @ sigma @ X.T), 1e-8)
    evidence = scipy.stats.multivariate_normal(None, X[:5] @ X[:5].T / 2 + 0.25 * np.eye(5))
    assert_close(posterior.log_marginal_likelihood(), evidence.logpdf(Y[:5, 0]), 1e-8)


def test_blocks_add_the_new_curvature_along_their_eigenvectors():
    posterior = kt.laplace(squares, normal(6, 1), [(X[:12], Y[:12])], method="kfac")
    vectors = np.linalg.eigh(X[:12].T @ X[:12])[1]
    expected = ((X @ vectors) ** 2 / (1 + ((X @ vectors) ** 2).sum(0))).sum(1)
    assert_close(posterior.update([(X[12:], Y[12:])]).predict(model, X).variance[:, 0], expected)


def test_a_prior_mean_shifts_the_evidence_and_is_stored(tmp_path):
    centre, sigma = normal(6, 1), covariance(X, 1.0, 3.0)
    mode = centre + sigma @ X.T @ (Y - X @ centre)
    posterior = kt.laplace(squares, mode, [(X, Y)], prior_precision=3.0, prior_mean=centre)

    def evidence(prior):
        spread = X @ X.T / prior + np.eye(20)
        return scipy.stats.multivariate_normal((X @ centre)[:, 0], spread).logpdf(Y[:, 0])

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", posterior)
        checkpointer.wait_until_finished()
        target = kt.laplace(squares, 0 * mode, [(X[:3], Y[:3])], prior_mean=0 * centre)
        restored = checkpointer.restore(tmp_path / "saved", target)
    assert_close(restored.log_marginal_likelihood(), evidence(3.0), 1e-8)
    best = scipy.optimize.minimize_scalar(lambda a: -evidence(np.exp(a))).x
    assert_close(posterior.tune(noise=False).prior_precision["params"], np.exp(best), 0.03)


def test_complex_weights_have_the_posterior_of_their_two_parts():
    z, w = X[:, :3] + 1j * X[:, 3:], normal(3, 1) + 1j * normal(3, 1, seed=2)
    real = lambda w, z: (z @ w).real
    posterior = kt.laplace(lambda w, z, y: ((real(w, z) - y) ** 2).mean(), w, [(z, Y)])
    rows = np.c_[z.real, -z.imag]
    sigma = covariance(rows, 1.0, 1.0)
    assert_close(posterior.predict(real, z).variance[:, 0], np.diag(rows @ sigma @ rows.T), 1e-8)
    drawn = posterior.sample(jax.random.key(0))
    move = np.r_[(drawn - w).real, (drawn - w).imag][:, 0]
    expected = scipy.stats.multivariate_normal(None, sigma).logpdf(move)
    assert_close(posterior.log_density(drawn), expected, 1e-8)


@pytest.mark.slow
def test_tuning_finds_the_noises_that_maximise_the_evidence():
    rng = np.random.default_rng(1)
    x, truth = rng.normal(size=(2, 30, 8)), rng.normal(size=8)
    y = x @ truth + np.array([[0.05], [1.0]]) * rng.normal(size=(2, 30))

    def loss(w, a, b, s, t):
        return jnp.mean((a @ w - s) ** 2) + 10 * jnp.mean((b @ w - t) ** 2)

    def misfit(logs):
        prior, *noises = np.exp(logs)
        spread = np.vstack(x) @ np.vstack(x).T / prior + np.diag(np.repeat(noises, 30) ** 2)
        return -scipy.stats.multivariate_normal(None, spread).logpdf(y.ravel())

    best = np.exp(scipy.optimize.minimize(misfit, np.zeros(3)).x)
    tuned = kt.laplace(loss, jnp.zeros(8), [(*x, *y)], noise=(1.0, 1.0)).tune()
    np.testing.assert_allclose([tuned.prior_precision["params"], *tuned.noise], best, 0.04)
