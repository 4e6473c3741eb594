"""SPRING against its formula, with dense Jacobians from plain JAX."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import kfac_tags as kt
from kfac_tags.kernels import grams
from tests.reference import assert_close, draw, gauss_newton, normal

pytestmark = pytest.mark.usefixtures("x64")
KEY = jax.random.key(0)
SETTINGS = {"learning_rate": 0.3, "momentum": 0.8, "damping": 0.02, "norm_constraint": 0.01}
SHAPES = {"w": (3, 9), "b": (9,), "wide": (9, 12), "v": (12,), "decay": (3,), "cusp": ()}


def log_psi(p, x):
    """Of [electron, 3]: layers that are shared and not, an envelope and a Jastrow factor."""
    pooled = jnp.tanh(x @ p["w"] + p["b"]).mean(0)
    envelope = jnp.exp(-jnp.abs(p["decay"]) * x**2).sum()
    jastrow = p["cusp"] ** 2 / (2 + p["cusp"] + jnp.linalg.norm(x[0] - x[1]))
    return jnp.tanh(pooled @ p["wide"]) @ p["v"] + jnp.log(envelope) + jastrow


batched = jax.vmap(log_psi, (None, 0))


def batches(count=8):
    return [(normal(count, 2, 3, seed=i), normal(count, seed=9 + i)) for i in range(3)]


def surrogate(centre=True, model=batched):
    return lambda p, batch: (batch[1] * kt.log_density(model(p, batch[0]), centre=centre)).mean()


def by_formula(system, params, data, **settings):
    """`system(flat parameters, batch)` gives `O` and `ε`."""
    rate, momentum, damping, constraint = (SETTINGS | settings).values()
    theta, unravel = ravel_pytree(params)
    phi = np.zeros(theta.size)
    for batch in data:
        o, eps = map(np.asarray, system(unravel(theta), batch))
        matrix = o @ o.T + damping * np.eye(len(o))
        phi = momentum * phi + o.T @ np.linalg.solve(matrix, eps - momentum * o @ phi)
        theta = theta - phi * min(rate, constraint**0.5 / np.linalg.norm(phi))
    return unravel(theta)


def jacobian(function, params):
    flat, unravel = ravel_pytree(params)
    return jax.jit(jax.jacrev(lambda a: ravel_pytree(function(unravel(a)))[0]))(flat)


def of_density(centre=True, model=batched):
    def system(params, batch):
        o, root = jacobian(lambda p: model(p, batch[0]), params), len(batch[1]) ** 0.5
        return (o - centre * o.mean(0)) / root, batch[1] / root

    return system


def train(loss, params, data, wrap=lambda step: step, **settings):
    opt = kt.Optimizer(loss, rule="spring", **SETTINGS | settings)
    state, step = opt.init(params, data[0], key=KEY), wrap(opt.step)
    for batch in data:
        params, state, _ = step(params, state, batch)
    return params


@pytest.mark.slow
@pytest.mark.parametrize(("centre", "momentum"), [(True, 0.8), (False, 0.8), (True, 0.0)])
def test_steps_follow_the_formula(centre, momentum):
    params = draw(**SHAPES)
    assert_close(
        train(surrogate(centre), params, batches(), momentum=momentum),
        by_formula(of_density(centre), params, batches(), momentum=momentum),
    )


MODELS = {
    "tied": (
        {"e": (5, 3)},
        lambda p, x: jnp.tanh(p["e"][(x[..., 0] > 0) + 2 * (x[..., 1] > 0)] @ p["e"].T).sum((1, 2)),
    ),
    "scanned": (
        {"w": (2, 3, 3), "s": (2, 3)},
        lambda p, x: jax.lax.scan(
            lambda h, q: (jnp.tanh(h @ q["w"]) * jnp.exp(q["s"]), None), x, p
        )[0].sum((1, 2)),
    ),
    "one at a time": (SHAPES, lambda p, x: jax.lax.map(lambda a: log_psi(p, a), x)),
    "convolution": (
        {"k": (4, 2, 2)},
        lambda p, x: jnp.sin(jax.lax.conv(x, p["k"], (1,), "SAME")).sum((1, 2)),
    ),
    "normalised weight and a layer before the data": (
        {"w": (3, 4), "u": (2, 4), "c": (4,)},
        lambda p, x: jnp.sin(
            x @ (p["w"] / jnp.linalg.norm(p["w"])) + jnp.tanh(jnp.ones(2) @ p["u"] + p["c"])
        ).sum((1, 2)),
    ),
    "batch norm": (
        {"w": (3, 4), "v": (4,)},
        lambda p, x: jnp.sin(jax.nn.standardize(x @ p["w"], 0)).sum(1) @ p["v"],
    ),
    "a few mixed parameters": (
        {"s": (3,), "v": (3,), "unused": (2,)},
        lambda p, x: jnp.sin(jnp.cumsum(x * p["s"], 0)).sum(1) @ p["v"],
    ),
    "sliced": ({"w": (4, 2)}, lambda p, x: jnp.sin(x @ p["w"][:3] * p["w"][3]).sum((1, 2))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_any_model_follows_the_formula(name):
    (shapes, model), data = MODELS[name], batches()[:2]
    assert_close(
        train(surrogate(True, model), draw(**shapes), data),
        by_formula(of_density(True, model), draw(**shapes), data),
    )


def test_complex_wavefunction_with_weights_uses_both_parts():
    model = lambda p, x: jnp.log(jnp.cosh(x[:, 0] @ (p["re"] + 1j * p["im"]))).sum(1)
    weights = jax.nn.softmax(normal(8))

    def loss(p, batch):
        log_p = kt.log_density(model(p, batch[0]), centre=True, weights=weights)
        return (weights * batch[1] * (1 - 2j) * log_p).real.sum()

    def system(params, batch):
        parts = [
            jacobian(lambda p, f=f: f(model(p, batch[0])), params) for f in (jnp.real, jnp.imag)
        ]
        o = np.concatenate([weights[:, None] ** 0.5 * (a - weights @ a) for a in parts])
        return o, np.outer([1, 2], weights**0.5 * batch[1]).ravel()

    params = draw(re=(3, 4), im=(3, 4))
    assert_close(train(loss, params, batches()), by_formula(system, params, batches()))


def test_tag_in_a_derivative_rule_gives_the_same_steps():
    @jax.custom_jvp
    def energy(p, batch):
        return batch[1].mean()

    @energy.defjvp
    def rule(primals, tangents):
        (p, (x, energies)), direction = primals, tangents[0]
        out, tangent = jax.jvp(lambda p: batched(p, x), (p,), (direction,))
        kt.register_normal_predictive_distribution(out[:, None], variance=1.0)
        return energies.mean(), (energies * tangent).mean()

    params = draw(**SHAPES)
    assert_close(train(energy, params, batches()), by_formula(of_density(False), params, batches()))


def test_transformation_gives_the_direction():
    params, loss = draw(**SHAPES), surrogate(False)
    spring = kt.scale_by_kfac(
        loss, batches()[0], key=KEY, rule="spring", damping=0.02, momentum=0.8
    )
    tx = optax.chain(spring, optax.sgd(0.3))
    moved, state = params, tx.init(params)
    for batch in batches():
        updates, state = tx.update(jax.grad(loss)(moved, batch), state, moved, batch=batch)
        moved = optax.apply_updates(moved, updates)
    assert_close(moved, by_formula(of_density(False), params, batches(), norm_constraint=np.inf))


@pytest.mark.slow
@pytest.mark.eight_devices
@pytest.mark.parametrize("how", ["jit", "shard_map", "pmap"])
def test_devices_give_the_steps_of_the_whole_batch(how):
    params, data, mesh = draw(**SHAPES), batches(), jax.make_mesh((4,), ("d",))
    expected, options = by_formula(of_density(), params, data), {"axis_name": "d"}
    if how == "jit":
        data, options = jax.device_put(data, NamedSharding(mesh, P("d"))), {}
        wrap = lambda step: step
    elif how == "shard_map":
        mesh = jax.sharding.Mesh(mesh.devices, ("d",))
        specs = {"in_specs": (P(), P(), P("d")), "out_specs": P()}
        wrap = lambda step: jax.jit(jax.shard_map(step, mesh=mesh, **specs))
    else:
        data = jax.tree.map(lambda a: a.reshape(4, 2, *a.shape[1:]), data)
        wrap = lambda step: jax.pmap(step, "d", in_axes=(None, None, 0), out_axes=None)
    opt = kt.Optimizer(surrogate(), rule="spring", **SETTINGS, **options)
    state, step = opt.init(params, batches()[0], key=KEY), wrap(opt.step)
    for batch in data:
        params, state, _ = step(params, state, batch)
    assert_close(params, expected)


def network(p, x):
    return jnp.tanh(x @ p["w"] + p["b"]) @ p["v"]


@pytest.mark.slow
@pytest.mark.parametrize("damping", [0.0, 0.1])
def test_least_squares_take_the_gauss_newton_step(damping):
    """A PINN: two sets of points, and a second derivative. Without damping, it has least norm."""

    def residuals(p, points):
        u = lambda x: network(p, x[None])
        return jax.vmap(jax.hessian(u))(points[0]) - 1, jax.vmap(u)(points[1])

    loss = lambda p, points: sum((r**2).mean() for r in residuals(p, points))
    params, points = draw(w=(1, 6), b=(6,), v=(6,)), (3 * normal(3), jnp.array([-1.0, 1.0]))
    outer = lambda both: sum((r**2).mean() for r in both)
    matrix = gauss_newton(lambda p: residuals(p, points), outer, params) + damping * np.eye(18)
    step = np.linalg.pinv(matrix, rtol=1e-12) @ ravel_pytree(jax.grad(loss)(params, points))[0]
    moved = train(loss, params, [points], learning_rate=1.0, damping=damping, norm_constraint=None)
    assert_close(ravel_pytree(params)[0] - ravel_pytree(moved)[0], step, 1e-7)


@pytest.mark.eight_devices
def test_least_squares_on_devices_take_the_same_step():
    params, x = draw(w=(3, 4), b=(4,), v=(4, 2)), normal(8, 3)
    loss, mesh = lambda p, x: (network(p, x) ** 2).mean(), jax.sharding.Mesh(jax.devices()[:2], "d")
    wrap = functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), P(), P("d")), out_specs=P())
    found = train(loss, params, [x], lambda step: jax.jit(wrap(step)), axis_name="d")
    system = lambda p, x: (
        jacobian(lambda p: network(p, x), p) / 8**0.5,
        network(p, x).ravel() / 8**0.5,
    )
    assert_close(found, by_formula(system, params, [x]))


@pytest.mark.parametrize("damping", [1e-3, 1e-5, 1e-6, 1e-9])
def test_noisy_regression_is_solved_in_single_precision(damping):
    x, y = np.asarray(normal(200, 5)), np.asarray(normal(200, seed=2))
    expected = np.linalg.solve(x.T @ x / 100 + damping * np.eye(5), x.T @ y / 100)
    loss = lambda w, batch: ((batch[0] @ w - batch[1]) ** 2).mean()
    with jax.enable_x64(False):
        settings = {"learning_rate": 1.0, "damping": damping, "norm_constraint": None}
        found = train(loss, jnp.zeros(5), [(jnp.asarray(x), jnp.asarray(y))], **settings)
    assert_close(found, expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [0.0, 0.1])
def test_cross_entropy_takes_the_gauss_newton_step(penalty):
    params, x, labels = draw(w=(3, 4), b=(4,), v=(4, 3)), normal(5, 3), jnp.arange(5) % 3
    outer = lambda out: optax.softmax_cross_entropy_with_integer_labels(out, labels).mean()
    loss = lambda p, x: outer(network(p, x)) + penalty * (p["w"] ** 2).sum()
    matrix = gauss_newton(lambda p: network(p, x), outer, params) + 0.02 * np.eye(28)
    step = np.linalg.solve(matrix, ravel_pytree(jax.grad(loss)(params, x))[0])
    moved = train(loss, params, [x], learning_rate=1.0, norm_constraint=None)
    assert_close(ravel_pytree(params)[0] - ravel_pytree(moved)[0], step)


@hypothesis.given(st.lists(st.integers(1, 7), min_size=5, max_size=5), st.booleans())
def test_every_way_to_the_gram_matrix_gives_the_same(sizes, is_tight):
    n, r, g, i, o = sizes
    a, b = normal(n, r % 3 + 1, g, i), normal(n, r % 3 + 1, g, o, seed=2)
    roots = abs(normal(n, 1, seed=3)) * (np.arange(n)[:, None] % 2 == np.arange(r % 3))
    rows = grams.Gradients([(a, b)], [], roots)
    flat = lambda own: np.einsum("nrgi,nrgo->ngio", *own.layers[0]).reshape(-1, g * i * o)
    each = flat(rows) - roots @ flat(rows.typical())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grams, "ELEMENTS", 20 if is_tight else 10**6)
        found = grams.sample_gram(rows, rows if n % 2 else None, rows.typical(), None)
    np.testing.assert_allclose(found, each @ each.T, atol=1e-9)


@pytest.mark.cpu_compiler
@pytest.mark.parametrize("electrons", [1, 32])
def test_a_million_parameters_and_4096_walkers_fit_in_memory(electrons):
    def model(p, x):
        for w in p:
            x = jnp.tanh(x @ w)
        return x.sum((1, 2))

    shaped = lambda *shape: jax.ShapeDtypeStruct(shape, jnp.float32)
    params, batch = [shaped(500, 500)] * 4, (shaped(4096, electrons, 500), shaped(4096))
    opt = kt.Optimizer(surrogate(True, model), rule="spring", **SETTINGS)
    state = jax.eval_shape(lambda p, b: opt.init(p, b, key=KEY), params, batch)
    memory = jax.jit(opt.step).lower(params, state, batch).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.argument_size_in_bytes < 7 * 2**30


def test_step_that_is_not_finite_is_skipped():
    params, (x, energies) = draw(**SHAPES), batches()[0]
    opt = kt.Optimizer(surrogate(), rule="spring", **SETTINGS)
    params, state, _ = opt.step(params, opt.init(params, (x, energies), key=KEY), (x, energies))
    *after, stats = opt.step(params, state, (x, energies.at[0].set(jnp.nan)))
    assert stats.skipped
    assert_close(after, [params, state], 0)


def test_samples_that_mix_are_reported_if_that_is_slow():
    model = lambda p, x: jnp.sin(jax.nn.standardize(x @ p["w"], 0)).sum((1, 2))
    opt = kt.Optimizer(surrogate(True, model), rule="spring", **SETTINGS)
    with pytest.warns(kt.FallbackWarning, match=r"params\['w'\] take 40 passes"):
        opt.init(draw(w=(3, 20)), batches(40)[0], key=KEY)


@pytest.mark.parametrize(
    "setting",
    [
        {"weight_decay": 0.1},
        {"inverse_period": 5},
        {"mode": "empirical"},
    ],
)
def test_settings_that_cannot_apply_are_refused(setting):
    with pytest.raises(ValueError, match=rf"test_spring.py:\d+.*`{next(iter(setting))}`"):
        kt.Optimizer(surrogate(), rule="spring", **SETTINGS | setting)


@pytest.mark.parametrize("name", ["learning_rate", "damping"])
def test_the_natural_rule_cannot_tune_itself_on_a_density(name):
    opt = kt.Optimizer(surrogate(), rule="natural", **SETTINGS | {name: None})
    with pytest.raises(ValueError, match=rf"test_spring.py:\d+.*`{name}`"):
        opt.init(draw(**SHAPES), batches()[0], key=KEY)


@pytest.mark.parametrize("has_layer", [False, True])
@pytest.mark.parametrize(("outlier", "shared"), [(1e5, 0), (1, 1e3), (1e4, 1e2)])
def test_outlying_and_shared_scores_do_no_harm_in_single_precision(outlier, shared, has_layer):
    rng = np.random.default_rng(0)
    x, energies = np.float32(rng.normal(size=(32, 48)) + shared), np.float32(rng.normal(size=32))
    x[0] *= outlier
    model = lambda w, x: (x @ w).sum(1) if has_layer else (x * w).sum(1)
    params = np.zeros((48, 2) if has_layer else 48, "f")
    o = np.float64(np.repeat(x, 1 + has_layer, 1))
    u, s, vt = np.linalg.svd((o - o.mean(0)) / 32**0.5, full_matrices=False)
    expected = -vt.T @ (s / (s * s + 1e-3) * (u.T @ (energies - energies.mean()))) / 32**0.5
    with jax.enable_x64(False):
        settings = {"learning_rate": 1.0, "damping": 1e-3, "norm_constraint": None}
        found = train(surrogate(True, model), params, [(x, energies)], **settings)
    assert_close(np.ravel(found), expected, 2e-3)


def test_micro_batches_give_the_steps_of_the_whole_batch():
    params = draw(**SHAPES)
    found = train(surrogate(), params, batches(), micro_batch_size=4)
    assert_close(found, by_formula(of_density(), params, batches()))
    with pytest.raises(ValueError, match=r"test_spring.py:\d+.*`micro_batch_size` that divides"):
        train(surrogate(), params, batches(), micro_batch_size=3)


@pytest.mark.slow
@pytest.mark.eight_devices
def test_micro_batches_on_devices_give_the_steps_of_the_whole_batch():
    params, mesh = draw(**SHAPES), jax.sharding.Mesh(jax.devices()[:2], "d")
    wrap = functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), P(), P("d")), out_specs=P())
    options = {"axis_name": "d", "micro_batch_size": 2}
    found = train(surrogate(), params, batches(), lambda step: jax.jit(wrap(step)), **options)
    assert_close(found, by_formula(of_density(), params, batches()))


@pytest.mark.parametrize("scale", [1.0, 1e-12])
def test_least_squares_need_no_settings_and_their_loss_never_rises(scale):
    """Rosenbrock's valley, where the first Gauss-Newton step raises the loss a hundredfold."""
    residuals = lambda p: jnp.stack([10 * (p[1] - p[0] ** 2), 1 - p[0]])
    loss = lambda p, zeros: scale * kt.squared_error(residuals(p), zeros).sum()
    opt, params, zeros = kt.Optimizer(loss, rule="spring"), jnp.array([-1.2, 1.0]), jnp.zeros(2)
    state, losses = opt.init(params, zeros, key=KEY), []
    for _ in range(60):
        params, state, stats = opt.step(params, state, zeros)
        losses.append(stats.loss)
    assert (np.diff(losses) <= 0).all()
    assert_close(params, jnp.ones(2))
