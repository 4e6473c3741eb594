"""`log_density` and FermiNet's idiom, against explicit per-sample scores."""

import logging

import folx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import kfac_tags as kt
from tests.reference import assert_close, draw, indices, keep_blocks, normal

pytestmark = pytest.mark.usefixtures("x64")
SHAPES = {"w": (3, 4), "b": (4,), "scale": (4,), "v": (4,)}


def network(p, x, tag=False):
    y = x @ p["w"] + p["b"]
    y = kt.register_dense(y, x, p["w"], p["b"]) if tag else y
    return jnp.tanh(y * p["scale"]) @ p["v"]


def scores(f, params, xs):
    return np.asarray(jax.vmap(lambda x: ravel_pytree(jax.grad(f)(params, x))[0])(xs))


def kfac_of_scores(params, xs):
    """K-FAC of `network`: the last layer and the scale are exact."""
    at, each = indices(params), scores(network, params, xs)
    expected = keep_blocks(each.T @ each / len(xs), (at["v"],))
    inputs, outputs = np.append(xs, np.ones((len(xs), 1)), 1), each[:, at["b"]]
    first = np.append(at["w"], at["b"])
    expected[np.ix_(first, first)] = np.kron(inputs.T @ inputs, outputs.T @ outputs) / len(xs) ** 2
    return expected


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sampled", "exact", "empirical"])
@pytest.mark.parametrize("use", [jnp.sum, lambda log_p: 0.0 * log_p[0], lambda _: jnp.zeros(())])
def test_curvature_is_the_mean_outer_product_of_the_scores(mode, use):
    params, xs = draw(**SHAPES), normal(7, 3)
    loss = lambda p, xs: use(kt.log_density(network(p, xs)))
    assert_close(kt.kfac(loss, params, [xs], mode=mode).to_dense(), kfac_of_scores(params, xs))


@pytest.mark.parametrize("over", [jax.vmap, lambda f: lambda xs: jax.lax.map(f, xs)])
def test_density_may_be_tagged_sample_by_sample(over):
    params, xs = draw(**SHAPES), normal(7, 3)
    loss = lambda p, xs: over(lambda x: kt.log_density(network(p, x)))(xs).sum()
    assert_close(kt.kfac(loss, params, [xs]).to_dense(), kfac_of_scores(params, xs))


@pytest.mark.parametrize("sharing", ["expand", "reduce"])
def test_centred_curvature_is_the_covariance_where_a_block_can_hold_it(sharing):
    def log_p(p, x):
        features = jnp.tanh(x * p["scale"] + p["odd"]) + jnp.sin(jnp.ones(2) @ p["w"] + x)
        return features @ p["v"] + p["b"]

    params, xs = draw(scale=(3,), odd=(3,), w=(2, 3), v=(3,), b=()), normal(7, 3)
    params["b"], at = params["b"] + 1, indices(params)
    batched = lambda p, x: (
        jnp.tanh(x * p["scale"] + p["odd"]) + jnp.sin((1 + 0 * x[:, :2]) @ p["w"] + x)
    )
    loss = lambda p, xs: kt.log_density(batched(p, xs) @ p["v"] + p["b"], centre=True).sum()
    op = kt.kfac(loss, params, [xs], mode="exact", diagonal="odd", sharing=sharing)
    covariance = np.cov(scores(log_p, params, xs).T, bias=True)
    assert_close(op.to_dense(), keep_blocks(covariance, (at["w"],), (at["v"], at["b"])))


def test_centred_curvature_is_positive_semidefinite_and_smaller():
    params, xs = draw(**SHAPES), normal(7, 3) + 1
    loss = lambda p, xs: kt.log_density(network(p, xs), centre=True).sum()
    centred = kt.kfac(loss, params, [xs]).to_dense()
    assert np.linalg.eigvalsh(centred).min() > -1e-12
    assert (np.trace(centred) < np.trace(kfac_of_scores(params, xs))).all()


def by_hessian(f):
    return lambda x: jnp.trace(jax.hessian(f)(x))


def by_loop(f):
    def laplacian(x):
        _, second = jax.linearize(jax.grad(f), x)
        return jax.lax.fori_loop(0, 3, lambda i, total: total + second(jnp.eye(3)[i])[i], 0.0)

    return laplacian


def by_folx(f):
    return lambda x: folx.forward_laplacian(f, 2)(x).laplacian


def idiom(laplacian, tag):
    batched = jax.vmap(lambda p, x: network(p, x, tag), (None, 0))

    @jax.custom_jvp
    def energy(p, xs):
        local = jax.vmap(laplacian(lambda x: network(p, x, tag)))(xs)
        return local.mean(), local

    @energy.defjvp
    def energy_jvp(primals, tangents):
        mean, local = energy(*primals)
        log_psi, tangent = jax.jvp(batched, primals, tangents)
        kt.register_normal_predictive_distribution(log_psi[:, None])
        return (mean, local), (tangent @ (local - mean) / len(local), jnp.zeros_like(local))

    return energy


@pytest.mark.slow
@pytest.mark.parametrize("laplacian", [by_hessian, by_loop, by_folx])
@pytest.mark.parametrize("tag", [False, True])
def test_ferminet_idiom_has_twice_the_mean_outer_product(laplacian, tag, caplog):
    params, xs = draw(**SHAPES), normal(7, 3)
    energy = jax.jit(idiom(laplacian, tag)) if tag else idiom(laplacian, tag)
    op = kt.kfac(energy, params, [xs], has_aux=True)
    assert_close(op.to_dense(), 2 * kfac_of_scores(params, xs))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]

    local = np.asarray(jax.vmap(by_hessian(lambda x: network(params, x)))(xs))
    opt = kt.Optimizer(energy, learning_rate=1e24, damping=1e24, has_aux=True)
    new, _, stats = opt.step(params, opt.init(params, xs, key=jax.random.key(0)), xs)
    assert_close((stats.loss, stats.aux, stats.momentum), (local.mean(), local, 0.0))
    gradient = (local - local.mean()) @ scores(network, params, xs) / 7
    assert_close(ravel_pytree(params)[0] - ravel_pytree(new)[0], gradient)


@pytest.mark.parametrize("laplacian", [by_hessian, by_folx])
def test_uses_in_the_local_energy_stay_out_of_the_curvature(laplacian):
    def loss(p, xs):
        local = jax.vmap(laplacian(lambda x: network(p, x, True)))(xs)
        return (jax.lax.stop_gradient(local) * kt.log_density(network(p, xs, True))).mean()

    params, xs = draw(**SHAPES), normal(7, 3)
    assert_close(kt.kfac(loss, params, [xs]).to_dense(), kfac_of_scores(params, xs))


def test_network_that_is_called_twice_keeps_its_blocks():
    params, xs = draw(**SHAPES), normal(7, 3)
    twice = lambda p, xs: kt.log_density(jnp.logaddexp(network(p, xs), network(p, -xs))).sum()
    stacked = lambda p, xs: kt.log_density(jnp.logaddexp(*network(p, jnp.stack([xs, -xs])))).sum()
    assert [e.block for e in kt.explain(twice, params, xs).entries].count("kronecker") == 3
    assert_close(*(kt.kfac(loss, params, [xs]).to_dense() for loss in (twice, stacked)))


@pytest.mark.parametrize(
    ("tag", "centre"),
    [
        (kt.log_density, False),
        (lambda a: kt.log_density(a, centre=True), True),
        (lambda a: kt.register_normal_predictive_distribution(a, variance=1.0)[0], False),
    ],
)
def test_complex_wavefunction_has_the_real_part_of_the_geometric_tensor(tag, centre):
    params, xs = draw(w=(3,), v=(3,)), normal(7, 3)
    log_psi = lambda p, x: jnp.log(jnp.cosh(x @ p["w"] + 1j * (x**2 @ p["v"])))
    real, imaginary = (
        scores(lambda p, x, f=f: f(log_psi(p, x)), params, xs) for f in (jnp.real, jnp.imag)
    )
    each = real + 1j * imaginary
    each -= centre * each.mean(0)
    loss = lambda p, xs: (1j * tag(log_psi(p, xs))).real.sum()
    assert_close(kt.ggn(loss, params, [xs]).to_dense(), (each.conj().T @ each).real / 7)
    assert_close(loss(params, xs), -log_psi(params, xs).imag.sum())


@pytest.mark.parametrize("returns", ["a real part", "another aux"])
def test_rule_may_return_other_types_than_its_function(returns):
    @jax.custom_jvp
    def energy(p, xs):
        return xs.mean() + (1j if returns == "a real part" else 0), xs[:, 0]

    @energy.defjvp
    def rule(primals, tangents):
        log_psi, tangent = jax.jvp(network, primals, tangents)
        kt.register_normal_predictive_distribution(log_psi[:, None], variance=1.0)
        aux = primals[1][0, 0] if returns == "another aux" else primals[1][:, 0]
        return (primals[1].mean(), aux), (tangent @ primals[1][:, 1], 0 * aux)

    params, xs = draw(**SHAPES), normal(7, 3)
    assert_close(kt.kfac(energy, params, [xs], has_aux=True).to_dense(), kfac_of_scores(params, xs))
    opt = kt.Optimizer(energy, learning_rate=1e24, damping=1e24, has_aux=True)
    new, _, stats = opt.step(params, opt.init(params, xs, key=jax.random.key(0)), xs)
    value, gradient = jax.value_and_grad(energy, has_aux=True)(params, xs)
    assert_close((stats.loss, stats.aux), value)
    assert_close(jax.tree.map(jnp.subtract, params, new), gradient)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_layers_in_a_rule_keep_their_lines(wrap):
    energy = wrap(idiom(by_hessian, False))
    report = kt.explain(lambda p, x: energy(p, x)[0], draw(**SHAPES), normal(7, 3))
    assert report.entries[-1].line == f"test_densities.py:{network.__code__.co_firstlineno + 1}"


def test_tag_without_targets_has_an_objective_only_if_the_scalar_bends():
    def momentum(outer):
        def loss(p, xs):
            kt.register_normal_predictive_distribution((out := network(p, xs))[:, None])
            return outer(out, xs[:, 0]).mean()

        opt, params = kt.Optimizer(loss, learning_rate=0.01, damping=0.1), draw(**SHAPES)
        state = opt.init(params, xs := normal(7, 3), key=jax.random.key(0))
        for _ in range(2):
            params, state, stats = opt.step(params, state, xs)
        return stats.momentum

    assert momentum(lambda out, e: 2 * (e - e.mean()) * out) == 0
    assert momentum(lambda out, e: (out - e) ** 2) > 0


@pytest.mark.parametrize("settings", [{}, {"learning_rate": 0.1}, {"damping": 0.1}])
def test_there_is_no_objective_to_tune_on(settings):
    params, xs = draw(**SHAPES), normal(7, 3)
    for loss in (
        lambda p, xs: idiom(by_hessian, False)(p, xs)[0],
        lambda p, xs: kt.log_density(network(p, xs)).sum(),
    ):
        with pytest.raises(ValueError, match="Pass `learning_rate` and `damping`"):
            kt.Optimizer(loss, **settings).init(params, xs, key=jax.random.key(0))
