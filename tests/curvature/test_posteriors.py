"""Posteriors that couple the layers, and their tuning, against dense Jacobians."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import scipy.optimize
import scipy.special
from jax.flatten_util import ravel_pytree

import kfac_tags as kt
from kfac_tags.curvature.bayes import methods
from kfac_tags.estimation.splitting import streams
from tests.reference import assert_close, draw, normal

pytestmark = pytest.mark.usefixtures("x64")
X, Y = np.split(np.random.default_rng(0).normal(size=(24, 5)), [3], 1)
LABELS = np.arange(24) % 2


def model(p, x):
    return jnp.tanh(x @ p["w"] + p["b"]) * p["s"] @ p["v"]


def squares(p, x, y):
    return jnp.mean((model(p, x) - y) ** 2)


def cross_entropy(p, x, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(p, x), labels).mean()


def weights():
    return draw(w=(3, 5), b=(5,), s=(5,), v=(5, 2))


def jacobian(params, x):
    flat, unravel = ravel_pytree(params)
    return np.asarray(jax.jit(jax.jacrev(lambda a: model(unravel(a), x)))(flat))


def prior_of(posterior):
    return float(next(iter(posterior.prior_precision.values())))


@pytest.mark.parametrize(
    ("rank", "of_head"), [(None, 7.0), (4, 2.0), pytest.param(4, 7.0, marks=pytest.mark.slow)]
)
def test_eigenpairs_give_the_posterior_of_the_dense_matrix(rank, of_head):
    params, new = weights(), normal(3, 3, seed=7)
    settings = {"noise": 0.5, "prior_precision": 2.0, "method": "low_rank" if rank else "dense"}
    posterior = kt.laplace(squares, params, [(X[:9], Y[:9]), (X[9:], Y[9:])], rank=rank, **settings)
    posterior = posterior.replace(prior_precision={"params['v']": of_head})

    rows, flat = jacobian(params, X).reshape(48, -1), ravel_pytree(params)[0]
    values, vectors = (a[..., -(rank or 0) :] for a in np.linalg.eigh(rows.T @ rows / 0.25))
    priors = np.repeat([2.0, 2.0, of_head, 2.0], [5, 5, 10, 15])
    precision, j = vectors * values @ vectors.T + np.diag(priors), jacobian(params, new)
    covariance = np.einsum("abi,ij,cdj->abcd", j, np.linalg.inv(precision), j)
    assert_close(posterior.covariance(model, new), covariance, 1e-7)
    assert_close(posterior.predict(model, new).variance, np.einsum("abab->ab", covariance), 1e-7)

    logdet = np.linalg.slogdet(precision)[1]
    fit = -((model(params, X) - Y) ** 2).sum() / 0.5 - 24 * np.log(np.pi / 2)
    evidence = fit - (priors @ flat**2 + logdet - np.log(priors).sum()) / 2
    assert_close(posterior.log_marginal_likelihood(), evidence, 1e-7)
    density = (logdet - 35 * np.log(2 * np.pi) - flat @ precision @ flat) / 2
    assert_close(posterior.log_density(jax.tree.map(jnp.zeros_like, params)), density, 1e-7)
    drawn = jax.vmap(lambda key: ravel_pytree(posterior.sample(key))[0])(
        jax.random.split(jax.random.key(0), 20_000)
    )
    assert_close(np.cov(drawn.T), np.linalg.inv(precision), 0.05)


@pytest.mark.slow
def test_tuning_maximises_the_exact_evidence_of_the_linearised_regression():
    """The weights are random, and so far from any mode."""
    params = weights()
    y = np.asarray(model(draw(3, w=(3, 5), b=(5,), s=(5,), v=(5, 2)), X)) + 0.1 * Y
    rows = jacobian(params, X).reshape(48, -1)
    targets = np.ravel(y - model(params, X)) + rows @ ravel_pytree(params)[0]

    def surprise(logs):
        marginal = rows @ rows.T / np.exp(logs[0]) + np.exp(2 * logs[1]) * np.eye(48)
        return targets @ np.linalg.solve(marginal, targets) + np.linalg.slogdet(marginal)[1]

    tuned = kt.laplace(squares, params, iter([(X[:9], y[:9]), (X[9:], y[9:])])).tune()
    expected = np.exp(scipy.optimize.minimize(surprise, np.zeros(2)).x)
    np.testing.assert_allclose([prior_of(tuned), tuned.noise], expected, 0.02)
    assert_close(tuned.mean, params, 0)


@pytest.mark.slow
def test_a_tuned_classifier_has_the_prior_and_the_curvature_of_the_linearised_mode():
    params, labels = weights(), (X[:, 0] + Y[:, 0] / 2 > 0).astype(int)
    tuned = kt.laplace(cross_entropy, params, [(X, labels)]).tune()
    prior, flat = prior_of(tuned), np.asarray(ravel_pytree(params)[0])
    rows = np.diff(jacobian(params, X), axis=1)[:, 0]
    offsets = np.diff(model(params, X))[:, 0] - rows @ flat

    def objective(theta):
        return (
            np.logaddexp(0, (1 - 2 * labels) * (offsets + rows @ theta)).sum()
            + prior * theta @ theta / 2
        )

    mode = scipy.optimize.minimize(objective, flat).x
    p = scipy.special.expit(offsets + rows @ mode)
    covariance = np.linalg.inv(rows.T * p * (1 - p) @ rows + prior * np.eye(35))
    np.testing.assert_allclose(prior * mode @ mode, 35 - prior * np.trace(covariance), 0.05)
    margin = lambda p, x: jnp.diff(model(p, x))[:, 0]
    assert_close(tuned.predict(margin, X).variance, np.diag(rows @ covariance @ rows.T), 0.05)


@pytest.mark.slow
def test_the_default_is_the_most_exact_method_that_fits(monkeypatch):
    def chosen(count):
        posterior = kt.laplace(cross_entropy, weights(), [(X[:count], LABELS[:count])])
        assert posterior.method in repr(posterior)
        return posterior.method, posterior.rank

    assert chosen(24) == ("dense", None)
    monkeypatch.setattr(methods, "MOST_DECOMPOSED", 34)
    monkeypatch.setattr(methods, "MOST_RANK", 10)
    assert [chosen(5), chosen(6)] == [("low_rank", 10), ("kfac", None)]


def test_batches_that_cannot_be_read_again_get_blocks_from_their_one_reading(monkeypatch):
    monkeypatch.setattr(streams, "MOST_KEPT_BYTES", 0)
    posterior = kt.laplace(squares, weights(), iter([(X, Y)] * 2))
    assert posterior.method == "kfac"
    with pytest.raises(ValueError, match="only once"):
        posterior.tune()


@pytest.mark.slow
def test_a_wide_regression_in_single_precision_gets_the_dense_error_bar_in_a_gap():
    curve = lambda p, x: jnp.tanh(jnp.tanh(x @ p["w"] + p["b"]) @ p["u"] / 5) @ p["v"]
    params, rng = draw(w=(1, 70), b=(70,), u=(70, 70), v=(70, 1)), np.random.default_rng(0)
    x = rng.choice([-1, 1], (600, 1)) * rng.uniform(1, 3, (600, 1))
    gradient = lambda x: ravel_pytree(jax.grad(lambda p: curve(p, x)[0])(params))[0]
    rows, at_gap = np.asarray(jax.vmap(gradient)(x)), np.asarray(gradient(np.zeros(1)))
    known = np.linalg.solve(rows @ rows.T + 0.25 * np.eye(600), rows @ at_gap)
    with jax.enable_x64(False):
        params, x = jax.tree.map(np.float32, (params, x))
        posterior = kt.laplace(lambda p, x: jnp.mean(curve(p, x) ** 2), params, [x], noise=0.5)
        found = posterior.predict(curve, np.zeros((1, 1), "f")).variance.item()
    assert posterior.method == "low_rank"
    np.testing.assert_allclose(found, at_gap @ at_gap - known @ rows @ at_gap, 0.05)


def test_a_restored_posterior_is_whole_and_is_tuned_only_with_its_batches(tmp_path):
    posterior, saver = kt.laplace(squares, weights(), [(X, Y)]), ocp.StandardCheckpointer()
    saver.save(tmp_path / "posterior", posterior)
    saver.wait_until_finished()
    restored = saver.restore(
        tmp_path / "posterior", kt.laplace(squares, weights(), [(X[:2], Y[:2])])
    )
    assert_close(jax.tree.leaves(restored), jax.tree.leaves(posterior), 0)
    tuned = restored.tune(batches=[(X, Y)]), posterior.tune()
    assert_close(*([each.noise, each.prior_precision] for each in tuned), 1e-4)
    for tune in (kt.Posterior.tune, jax.jit(kt.Posterior.tune)):
        with pytest.raises(ValueError, match=r"test_posteriors.py.*batches=\.\.\."):
            tune(restored)
    with pytest.raises(ValueError, match="Pass the batches that it has seen"):
        restored.tune(batches=[(X[:2], Y[:2])])


def test_draws_for_bfloat16_weights_have_the_closed_forms_variance():
    x, w = np.float32(normal(4096, 2)), jnp.array([[1.5], [-1.25]], jnp.bfloat16)
    posterior = kt.laplace(lambda w, x: ((x @ w.astype("f")) ** 2).mean(), w, [x], noise=0.05)
    drawn = jax.vmap(posterior.sample)(jax.random.split(jax.random.key(0), 4000))
    expected = np.diag(np.linalg.inv(x.T @ x / 0.05**2 + np.eye(2)))
    np.testing.assert_allclose(np.var(np.float64(drawn), 0).ravel(), expected, 0.1)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"method": "low_rank"}, "go together"),
        ({"rank": 3}, "go together"),
        ({"method": "low_rank", "rank": 36}, "from 1 to 35"),
        ({"method": "dense", "mode": "empirical"}, "Leave out `mode`"),
        ({"method": "full"}, "'dense'"),
    ],
)
def test_a_method_that_cannot_apply_is_refused(settings, words):
    with pytest.raises(ValueError, match=rf"test_posteriors.py:\d+.*{words}"):
        kt.laplace(squares, weights(), [(X, Y)], **settings)
