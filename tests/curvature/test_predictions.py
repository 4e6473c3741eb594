"""What a posterior says of outputs and of other parameters, against dense matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse.linalg
import scipy.stats
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec as P

import kfac_tags as kt
from kfac_tags.curvature import block_operators
from tests.curvature import networks
from tests.estimation.test_devices import mesh
from tests.reference import assert_close, normal, regression, true_curvature

pytestmark = pytest.mark.usefixtures("x64")
KEY = jax.random.key(0)


def jacobian(model, params, x):
    flat, unravel = ravel_pytree(params)
    return np.asarray(jax.jit(jax.jacrev(lambda v: model(unravel(v), x)))(flat))


@pytest.mark.parametrize("network", [networks.mlp, networks.tied_recurrent, networks.packed])
def test_covariance_and_log_density(network):
    model, params, x, _ = network()
    loss, (flat, unravel) = regression(model), ravel_pytree(params)
    settings = {"prior_precision": 0.7, "noise": 0.5, "method": "kfac", "mode": "exact"}
    posterior = kt.laplace(loss, params, [x], **settings)
    j = jacobian(model, params, x)
    curvature = kt.kfac(loss, params, [x], mode="exact").to_dense() * j[..., 0].size / (2 * 0.25)
    covariance = np.linalg.inv(curvature + 0.7 * np.eye(flat.size))
    assert_close(posterior.covariance(model, x), np.inner(j @ covariance, j))
    other = flat + normal(flat.size, seed=5)
    value, slope = jax.value_and_grad(lambda v: posterior.log_density(unravel(v)))(other)
    assert_close(value, scipy.stats.multivariate_normal(flat, covariance).logpdf(other))
    assert_close(slope, np.linalg.solve(covariance, flat - other))


def test_a_posterior_as_the_next_prior_gives_the_joint_solution():
    x, y = normal(12, 3), normal(12, 1, seed=2)
    ridge = lambda n: np.linalg.solve(x[:n].T @ x[:n] + np.eye(3), x[:n].T @ y[:n])
    loss = lambda w, b: ((b[0] @ w - b[1]) ** 2).sum() / 2
    w, second = jnp.asarray(ridge(6)), (x[6:], y[6:])
    prior = kt.laplace(loss, w, [(x[:6], y[:6])])
    opt = kt.Optimizer(lambda w, b: loss(w, b) - prior.log_density(w))
    state = opt.init(w, second, key=KEY)
    for _ in range(300):
        w, state, _ = opt.step(w, state, second)
    assert_close(w, ridge(12), 1e-4)


def test_a_prior_is_a_penalty_and_leaves_the_curvature_of_the_data_as_it_is():
    model, params, x, _ = networks.mlp()
    loss = lambda p, x: (model(p, x) ** 2).mean()
    batch = x, kt.laplace(loss, params, [x])
    both = lambda p, batch: loss(p, batch[0]) - batch[1].log_density(p) / 10
    found = kt.ggn(both, params, [batch], strict=True).to_dense()
    assert_close(found, true_curvature(model, params, x))
    assert not kt.explain(lambda p, x: both(p, (x, batch[1])), params, x).fallbacks


@pytest.mark.slow
@pytest.mark.parametrize("is_softmax", [True, False])
def test_sampled_predictive_is_the_mean_over_linearised_draws(is_softmax):
    model, params, x, _ = networks.mlp()
    tag = kt.softmax_cross_entropy if is_softmax else kt.sigmoid_cross_entropy
    loss = lambda p, x: tag(model(p, x), jnp.full((len(x), 2), 0.5)).mean()
    posterior, flat = kt.laplace(loss, params, [x]), lambda tree: ravel_pytree(tree)[0]
    moves = np.stack([flat(posterior.sample(k)) - flat(params) for k in jax.random.split(KEY, 7)])
    changes = np.inner(moves, jacobian(model, params, x))
    expected = (jax.nn.softmax if is_softmax else jax.nn.sigmoid)(model(params, x) + changes).mean(
        0
    )
    drawn = {"samples": 7, "key": KEY}
    assert_close(posterior.probabilities(model, x, **drawn, micro_batch_size=2), expected)
    assert_close(posterior.predict(model, x, **drawn).variance, (changes**2).mean(0))
    with pytest.raises(TypeError, match=r"key=None \(test_predictions"):
        posterior.probabilities(model, x, samples=7)


def test_a_noise_for_each_output_gives_the_closed_form_of_linear_regression():
    x, y, noise = normal(9, 3), normal(9, 2, seed=2), np.array([0.3, 2.0])
    precisions = [x.T @ x / s**2 + np.eye(3) for s in noise]
    w = np.stack([np.linalg.solve(p, x.T @ t / s**2) for p, t, s in zip(precisions, y.T, noise)], 1)
    loss, batches = lambda w, b: ((b[0] @ w - b[1]) ** 2).mean(), [(x[:5], y[:5]), (x[5:], y[5:])]
    posterior = kt.laplace(loss, w, batches, noise=2 * noise).replace(noise=noise)
    expected = np.stack([np.diag(x @ np.linalg.solve(p, x.T)) for p in precisions], 1)
    assert_close(posterior.predict(lambda w, x: x @ w, x).variance, expected)
    marginals = (scipy.stats.multivariate_normal(None, x @ x.T + s**2 * np.eye(9)) for s in noise)
    assert_close(
        posterior.log_marginal_likelihood(), sum(m.logpdf(t) for m, t in zip(marginals, y.T))
    )
    assert_close(posterior.tune().noise[1] / posterior.tune().noise[0], noise[1] / noise[0])
    with pytest.raises(ValueError, match="new fit"):
        posterior.replace(noise=noise[::-1])
    with pytest.raises(ValueError, match=r"shape \(3,\).*test_predictions"):
        kt.laplace(loss, w, batches, noise=np.ones(3))


def dense_variances(posterior, model, params, x):
    j = jacobian(model, params, x)
    precision = posterior.curvature.to_dense() * posterior.count / 2 + np.eye(j.shape[-1])
    return (j @ np.linalg.inv(precision) * j).sum(-1)


def test_micro_batches_follow_the_axis_of_the_inputs_and_never_change_a_model():
    model, params, x, _ = networks.mlp()
    posterior = kt.laplace(regression(model), params, [x], method="kfac", micro_batch_size=2)
    turned, mixing = lambda p, x: model(p, x).T, lambda p, x: model(p, x - x.mean(0))
    for other in (turned, mixing):
        expected = dense_variances(posterior, other, params, x)
        assert_close(posterior.predict(other, x).variance, expected)
    with pytest.raises(ValueError, match=r"test_predictions.*`micro_batch_size`"):
        posterior.predict(mixing, x, micro_batch_size=2)


@pytest.mark.eight_devices
def test_predictions_inside_shard_map():
    (model, params, *_), x = networks.mlp(), normal(16, 3)
    posterior = kt.laplace(regression(model), params, [x], method="kfac")
    predict = jax.shard_map(
        lambda x: posterior.predict(model, x), mesh=mesh(), in_specs=P("data"), out_specs=P("data")
    )
    assert_close(jax.jit(predict)(x).variance, dense_variances(posterior, model, params, x))


def test_scipy_finds_the_eigenvalues_of_an_operator():
    model, params, x, _ = networks.mlp()
    op, dense = kt.ggn(regression(model), params, [x]).as_scipy(), true_curvature(model, params, x)
    assert_close(op.T @ np.eye(len(dense), 3), dense[:, :3])
    assert_close(scipy.sparse.linalg.eigsh(op, 2)[0], np.linalg.eigvalsh(dense)[-2:])


def test_solves_decompose_once_also_under_jit(monkeypatch):
    model, params, x, _ = networks.mlp()
    op, flat = kt.kfac(regression(model), params, [x]), ravel_pytree(params)[0]
    assert "eigh" not in str(jax.make_jaxpr(op.solve)(params, 0.1))
    monkeypatch.delattr(block_operators, "decompose")
    for damping in (0.1, 0.1, 0.5):
        expected = np.linalg.solve(op.to_dense() + damping * np.eye(flat.size), flat)
        assert_close(ravel_pytree(op.solve(params, damping))[0], expected)
