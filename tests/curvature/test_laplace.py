import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import kfac_tags as kt
from tests.curvature import networks
from tests.reference import assert_close, draw, normal, regression

pytestmark = pytest.mark.usefixtures("x64")
PRIOR, NOISE = 2.0, 0.3


def linear(p, x):
    return x @ p["w"] + p["b"]


def with_ones(x):
    return np.hstack([x, np.ones((len(x), 1))])


def bayesian_regression(reduce=jnp.mean):
    x = np.asarray(normal(30, 3))
    y = np.asarray(x @ normal(3, 2, seed=2) + 1 + NOISE * normal(30, 2, seed=3))
    design = with_ones(x)
    covariance = np.linalg.inv(design.T @ design / NOISE**2 + PRIOR * np.eye(4))
    best = covariance @ design.T @ y / NOISE**2
    loss = lambda p, b: reduce(kt.squared_error(linear(p, b[0]), b[1])) + (p["w"] ** 2).sum()
    batches = iter([(x[:19], y[:19]), (x[19:], y[19:])])
    params = {"w": best[:3], "b": best[3]}
    return (
        kt.laplace(loss, params, batches, prior_precision=PRIOR, noise=NOISE),
        design,
        y,
        covariance,
    )


@pytest.mark.parametrize("reduce", [jnp.mean, jnp.sum, lambda a: a.sum(-1).mean() / 2])
def test_linear_regression_equals_the_closed_form_however_it_is_reduced(reduce):
    posterior, design, y, covariance = bayesian_regression(reduce)
    marginal = design @ design.T / PRIOR + NOISE**2 * np.eye(30)
    evidence = (
        -(y * np.linalg.solve(marginal, y)).sum() / 2 - np.linalg.slogdet(2 * np.pi * marginal)[1]
    )
    assert_close(posterior.log_marginal_likelihood(), evidence)
    new = np.asarray(normal(5, 3, seed=4))
    mean, variance = posterior.predict(linear, new)
    assert_close(mean, with_ones(new) @ covariance @ design.T @ y / NOISE**2)
    assert_close(
        variance, np.diag(with_ones(new) @ covariance @ with_ones(new).T)[:, None].repeat(2, 1)
    )


def test_samples_have_the_posteriors_moments():
    posterior, _, _, covariance = bayesian_regression()
    drawn = jax.vmap(posterior.sample)(jax.random.split(jax.random.key(0), 20_000))
    assert_close(drawn["w"].mean(0), posterior.mean["w"], 0.01)
    assert_close(np.cov(np.c_[drawn["w"][..., 1], drawn["b"][:, 1]].T), covariance, 0.04)


@pytest.mark.parametrize("per_layer", [False, True])
@pytest.mark.parametrize(("method", "slack"), [("kfac", 1e-8), ("dense", 1e-2)])
def test_tuning_reaches_the_maximum_of_the_marginal_likelihood(per_layer, method, slack):
    model, params, x, _ = networks.mlp()
    tuned = kt.laplace(regression(model), params, [x], method=method).tune(
        per_layer=per_layer, refit=False
    )
    priors = tuned.prior_precision
    assert len({float(a) for a in priors.values()}) == (3 if per_layer else 1)

    def evidence(priors, noise):
        return tuned.replace(prior_precision=priors, noise=noise).log_marginal_likelihood()

    of_priors, of_noise = jax.grad(evidence, (0, 1))(priors, tuned.noise)
    slopes = list(of_priors.values()) if per_layer else [sum(of_priors.values())]
    np.testing.assert_allclose([*slopes, of_noise], 0, atol=slack)


@pytest.mark.slow
@pytest.mark.parametrize("network", [*networks.ALL, networks.packed])
def test_predictive_variance_equals_that_of_the_dense_jacobian(network):
    model, params, x, _ = network()
    flat, unravel = ravel_pytree(params)
    jacobian = jax.jit(jax.jacrev(lambda v: model(unravel(v), x)))(flat)
    posterior = kt.laplace(
        regression(model), params, [x], method="kfac", mode="exact", prior_precision=0.5
    )
    curvature = kt.kfac(regression(model), params, [x], mode="exact").to_dense()
    precision = jacobian[..., 0].size / 2 * np.asarray(curvature) + 0.5 * np.eye(flat.size)
    expected = np.einsum("...i,ij,...j->...", jacobian, np.linalg.inv(precision), jacobian)
    assert_close(posterior.predict(model, x).variance, expected)


def test_last_layer_of_a_classifier():
    model, params, x, _ = networks.mlp()
    x, label = x[:1], np.array([1])
    loss = lambda p, b: kt.softmax_cross_entropy(model(p, b[0]), b[1]).mean()
    posterior = kt.laplace(loss, params, [(x, label)] * 3, subset="v", method="ekfac")
    hidden = np.tanh((x @ params["w"] + params["b"]) * params["s"])[0]
    p, jacobian = np.asarray(jax.nn.softmax(hidden @ params["v"])), np.kron(hidden, np.eye(2))
    precision = 3 * jacobian.T @ (np.diag(p) - np.outer(p, p)) @ jacobian + np.eye(8)
    evidence = 3 * np.log(p[1]) - ((params["v"] ** 2).sum() + np.linalg.slogdet(precision)[1]) / 2
    assert_close(posterior.log_marginal_likelihood(), evidence)
    # Two independent logits of this variance would give their difference its true one.
    difference = jacobian[0] - jacobian[1]
    variance = difference @ np.linalg.solve(precision, difference) / 2
    expected = jax.nn.softmax(hidden @ params["v"] / np.sqrt(1 + np.pi / 8 * variance))
    assert_close(posterior.probabilities(model, x)[0], expected)
    np.testing.assert_array_equal(posterior.sample(jax.random.key(0))["w"], params["w"])
    with pytest.raises(ValueError, match="no meaning"):
        posterior.replace(noise=1.0)
    with pytest.raises(ValueError, match="no layer"):
        posterior.replace(prior_precision={"v": 1.0})


def test_wide_head_never_holds_its_jacobian():
    params, x = draw(w=(16, 3000), b=(3000,)), normal(64, 16)
    loss = lambda p, x: kt.softmax_cross_entropy(linear(p, x), np.zeros(64, int)).mean()
    posterior = jax.eval_shape(lambda: kt.laplace(loss, params, [x]))
    compiled = jax.jit(lambda posterior: posterior.predict(linear, x)).lower(posterior).compile()
    jacobian_bytes = 64 * 3000 * (17 * 3000) * 8
    assert compiled.memory_analysis().temp_size_in_bytes < jacobian_bytes / 200


def test_probabilities_follow_the_class_axis_and_ignore_a_common_shift():
    def model(p, x):
        return (x @ p["w"] + 30 * x @ p["common"]).swapaxes(1, 2)

    params, x = {"w": normal(4, 3), "common": jnp.zeros((4, 1))}, normal(6, 5, 4)
    loss = lambda p, x: kt.softmax_cross_entropy(model(p, x), jnp.zeros((6, 5), int), 1).mean()
    posterior = kt.laplace(loss, params, [x], subset="common")
    assert posterior.predict(model, x).variance.mean() > 100
    assert_close(posterior.probabilities(model, x), jax.nn.softmax(model(params, x), 1), 1e-5)
