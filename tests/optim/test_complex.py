"""Complex parameters against their real and imaginary parts, differentiated by plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree

import kfac_tags as kt
from tests.reference import assert_close, draw

pytestmark = pytest.mark.usefixtures("x64")
KEY, RNG = jax.random.key(0), np.random.default_rng(1)
X, ENERGIES = RNG.normal(size=(10, 4)), RNG.normal(size=10) + 1j * RNG.normal(size=10)
RBM = {"w": (4, 3), "b": (3,), "a": (4,)}


def log_cosh(z):
    return jnp.log(jnp.cosh(z)).reshape(len(z), -1).sum(1)


MODELS = {
    "rbm": (RBM, lambda p, x: log_cosh(x @ p["w"] + p["b"]) + x @ p["a"]),
    "cast inputs": (RBM, lambda p, x: log_cosh(x.astype(complex) @ p["w"] - p["b"]) + x @ p["a"]),
    "deep": (
        {"w": (4, 3), "v": (2, 3), "b": (2,), "s": (2,)},
        lambda p, x: log_cosh(p["s"] * (jnp.tanh(x @ p["w"]) @ p["v"].T + p["b"])),
    ),
    "not holomorphic": (
        {"w": (4, 3), "v": (3, 2)},
        lambda p, x: log_cosh(abs(x @ p["w"]) * (x @ p["w"]).conj() @ p["v"].conj()),
    ),
    "convolution": (
        {"k": (3, 1, 2)},
        lambda p, x: log_cosh(lax.conv(x[:, None].astype(complex), p["k"], (1,), "SAME")),
    ),
    "table": ({"e": (2, 3)}, lambda p, x: log_cosh(p["e"][(x > 0).astype(int)].sum(1))),
}


def complex_params(shapes):
    return jax.tree.map(lambda a, b: (a + 1j * b) / 2, draw(**shapes), draw(1, **shapes))


def surrogate(model):
    def loss(p, x, energies):
        log_p = kt.log_density(model(p, x), centre=True)
        return ((energies - energies.mean()).conj() * log_p).real.mean()

    return loss


def flat(tree):
    return ravel_pytree(jax.tree.map(lambda a: (a.real, a.imag), tree))[0]


def scores(model, params):
    """The centred, complex derivatives of the model in the parts of the parameters."""
    vector, unravel = ravel_pytree(jax.tree.map(lambda a: (a.real, a.imag), params))
    whole = lambda v: {name: lax.complex(*pair) for name, pair in unravel(v).items()}
    o = np.asarray(jax.jit(jax.jacfwd(lambda v: model(whole(v), X)))(vector))
    return (o - o.mean(0)) / len(X) ** 0.5


@pytest.mark.parametrize("name", MODELS)
def test_layers_of_complex_weights_get_blocks(name):
    shapes, model = MODELS[name]
    report = kt.explain(surrogate(model), complex_params(shapes), X, ENERGIES, strict=True)
    assert all(entry.block == "kronecker" for entry in report.entries if len(entry.shape) > 1)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "deep")) for name in MODELS]
)
def test_spring_takes_the_step_of_the_dense_geometric_tensor(name):
    shapes, model = MODELS[name]
    params = complex_params(shapes)
    o = scores(model, params)
    forces = (o.conj().T @ ENERGIES).real / len(X) ** 0.5
    expected = -np.linalg.solve((o.conj().T @ o).real + 0.01 * np.eye(len(forces)), forces)
    opt = kt.Optimizer(surrogate(model), rule="spring", learning_rate=1.0, damping=0.01)
    moved = opt.step(params, opt.init(params, X, ENERGIES, key=KEY), X, ENERGIES)[0]
    assert_close(flat(moved) - flat(params), expected)


@pytest.mark.slow
def test_single_precision_takes_the_same_step():
    shapes, model = MODELS["deep"]
    params, found = complex_params(shapes), []
    for is_double in (True, False):
        with jax.enable_x64(is_double):
            p, *batch = jax.tree.map(lambda a: jnp.asarray(np.asarray(a)), (params, X, ENERGIES))
            settings = {"learning_rate": 1.0, "damping": 0.01, "micro_batch_size": 5}
            opt = kt.Optimizer(surrogate(model), rule="spring", **settings)
            found.append(np.asarray(flat(opt.step(p, opt.init(p, *batch, key=KEY), *batch)[0])))
    assert_close(*found, 1e-4)


def test_a_holomorphic_product_is_that_of_the_complex_geometric_tensor():
    model, params = MODELS["rbm"][1], complex_params(RBM)
    vector, unravel = ravel_pytree(params)
    o = jax.jacfwd(lambda v: model(unravel(v), X), holomorphic=True)(vector)
    tensor = np.cov(np.conj(o).T, bias=True)
    exact = kt.ggn(surrogate(model), params, [(X, ENERGIES)])
    assert_close(exact @ params, unravel(tensor @ vector))
    solved = np.linalg.solve(tensor + np.eye(len(vector)), vector)
    assert_close(exact.solve(params, 1.0), unravel(solved), 1e-8)
    assert exact.domain["w"].dtype == params["w"].dtype and exact.size == 2 * vector.size


@pytest.mark.parametrize("as_pair", [False, True])
def test_a_block_is_exact_for_one_example_and_couples_the_two_parts(as_pair):
    """With real inputs, that holds also for a model that is not holomorphic."""
    activation = lambda z: z * abs(z) + z.conj()
    model = lambda p, x: activation(x @ p["w"] + p["b"]).sum(1)
    params = complex_params({"w": (4, 3), "b": (3,)})
    pairs = jax.tree.map(lambda a: (a.real, a.imag), params)
    of_pairs = lambda p, x: model({name: re + 1j * im for name, (re, im) in p.items()}, x)
    vector, unravel = ravel_pytree(pairs)
    o = jax.jacfwd(lambda v: of_pairs(unravel(v), X[:1]))(vector)
    function, given = (of_pairs, pairs) if as_pair else (model, params)
    loss = lambda p, x: kt.log_density(function(p, x)).real.mean()
    blocks = kt.kfac(loss, given, [X[:1]], mode="exact", strict=True)
    assert_close(blocks.to_dense(), (o.conj().T @ o).real)
    assert_close(blocks.trace(), (abs(o) ** 2).sum())


def misfit(p, x):
    errors = jnp.tanh(x @ p["w"]) @ p["v"] - (1 + 2j) * jnp.tanh(x[:, :2] / 2)
    return (errors.real**2 + errors.imag**2).mean()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"total_steps": 150}, {"rule": "spring"}])
def test_every_rule_fits_complex_weights(settings):
    params = complex_params({"w": (4, 6), "v": (6, 2)})
    opt, first = kt.Optimizer(misfit, **settings, strict=True), misfit(params, X)
    state = opt.init(params, X, key=KEY)
    for _ in range(150):
        params, state, _ = opt.step(params, state, X)
    assert misfit(params, X) < 1e-2 * first


@pytest.mark.slow
def test_transformations_take_the_conjugate_gradient_as_optax_does():
    params = complex_params({"w": (4, 6), "v": (6, 2)})
    gradient = jax.tree.map(jnp.conj, jax.grad(misfit)(params, X))
    frozen = lambda path: path == "['v']"
    fixed = {"learning_rate": 1.0, "momentum": 0.0, "damping": 0.1}
    natural = kt.scale_by_kfac(misfit, X, key=KEY, damping=0.1, frozen=frozen)
    for tx, settings in (
        (kt.orthogonal(misfit, params, X, total_steps=9, frozen=frozen), {"total_steps": 9}),
        (optax.chain(natural, optax.sgd(1.0)), fixed),
    ):
        tx, opt = optax.with_extra_args_support(tx), kt.Optimizer(misfit, frozen="v", **settings)
        updates = tx.update(gradient, tx.init(params), params, batch=X)[0]
        moved = opt.step(params, opt.init(params, X, key=KEY), X)[0]
        assert_close(optax.apply_updates(params, updates), moved)
        assert not updates["v"].any()
