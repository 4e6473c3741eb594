"""SPRING with no settings: among the parameters, on sketches, on noisy batches and on densities."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree

import kfac_tags as kt
from kfac_tags.kernels import solvers
from kfac_tags.optim.least_squares import among_parameters, systems
from tests.optim.test_spring import MODELS, batches, by_formula, of_density, surrogate, train
from tests.reference import assert_close, draw, gauss_newton, normal

pytestmark = pytest.mark.usefixtures("x64")
KEY = jax.random.key(0)


def fitted(loss, params, data, **options):
    opt, every = kt.Optimizer(loss, rule="spring", **options), []
    data = list(data)
    state = opt.init(params, data[0], key=KEY)
    for batch in data:
        params, state, stats = opt.step(params, state, batch)
        every.append(stats)
    return params, every


@pytest.fixture
def small_chunks(monkeypatch):
    for name, value in {"_ELEMENTS": 1, "_ROWS": 7, "_STRIP": 3}.items():
        monkeypatch.setattr(among_parameters, name, value)


@pytest.mark.slow
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("name", MODELS)
def test_any_model_follows_the_formula_among_its_parameters(name):
    shapes, model = MODELS[name]
    data = batches(sum(int(np.prod(shape)) for shape in shapes.values()) + 3)[:2]
    assert_close(
        train(surrogate(True, model), draw(**shapes), data),
        by_formula(of_density(True, model), draw(**shapes), data),
    )


def network(p, x):
    return jnp.tanh(x @ p["w"] + p["b"]) @ p["v"]


@pytest.mark.usefixtures("small_chunks")
def test_a_large_batch_is_cut_by_itself_and_takes_the_gauss_newton_step(monkeypatch):
    monkeypatch.setattr(systems, "MOST_ACTIVATIONS", 100)
    monkeypatch.setattr(systems, "_PART_ACTIVATIONS", 100)
    params, points = draw(w=(2, 3), b=(3,), v=(3,)), (normal(23, 2), normal(4, 2, seed=2))
    model = lambda p, points: [network(p, x) for x in points]
    outer = lambda out: ((out[0] - 1) ** 2).mean() + (out[1] ** 2).sum()
    loss = lambda p, points: outer(model(p, points))
    matrix = gauss_newton(lambda p: model(p, points), outer, params) + 0.02 * np.eye(12)
    step = np.linalg.solve(matrix, ravel_pytree(jax.grad(loss)(params, points))[0])
    moved = train(loss, params, [points], learning_rate=1.0, norm_constraint=None)
    assert_close(ravel_pytree(params)[0] - ravel_pytree(moved)[0], step, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("masked", [False, True])
def test_sketches_reach_the_minimum_of_the_whole_loss(monkeypatch, masked):
    """A sum over some examples must not lose weight against the term that has none."""
    monkeypatch.setattr(systems, "WIDEST", 2)
    monkeypatch.setattr(systems, "SKETCH_ROWS", 40)
    x, mask = np.asarray(normal(400, 4)), np.arange(400) % 4 > 0
    y, anchor = x.sum(1) + 0.1 * np.asarray(normal(400, seed=2)), 20 * np.eye(4)[:3]

    def loss(w, batch):
        total = (batch[2] * (batch[0] @ w - batch[1]) ** 2).sum()
        return (300 * total / batch[2].sum() if masked else total) + ((batch[3] @ w) ** 2).sum()

    batch = x, y, mask, anchor
    found, stats = fitted(loss, jnp.zeros(4), [batch] * 60)
    best = np.linalg.lstsq(np.r_[x[mask], anchor], np.r_[y[mask], 0, 0, 0])[0]
    assert_close(stats[0].loss, loss(jnp.zeros(4), batch))
    assert_close(found, best, 0.04)


def test_noisy_batches_converge():
    x, truth = np.asarray(normal(400, 32, 20)), np.asarray(normal(20, seed=2)) / 20**0.5
    y = x @ truth + 0.5 * np.asarray(normal(400, 32, seed=3))
    found, _ = fitted(lambda w, b: ((b[0] @ w - b[1]) ** 2).mean(), jnp.zeros(20), zip(x, y))
    assert ((found - truth) ** 2).sum() < 0.02  # Fitting each batch alone leaves about 0.45.


def test_fresh_batches_with_exact_labels_converge_geometrically():
    x, truth = np.asarray(normal(120, 10, 20)), normal(20, seed=2)
    found, _ = fitted(lambda w, x: ((x @ (w - truth)) ** 2).mean(), jnp.zeros(20), x)
    assert_close(found, truth, 1e-8)


@hypothesis.given(st.integers(0, 99), st.sampled_from([0.0, 1e-20, 1e-3]))
def test_the_definite_solver_fits_what_a_singular_matrix_can_reach(seed, damping):
    rows = np.asarray(normal(6, 3, seed=seed)) * np.logspace(-3, 3, 6)[:, None]
    gram = rows @ rows.T
    found = jax.jit(lambda *a: solvers.definite_solver(*a[:2])(a[2]))(gram, damping, rows[:, 0])
    expected = np.linalg.solve(rows.T @ rows + damping * np.eye(3), rows.T @ rows[:, 0])
    np.testing.assert_allclose(rows.T @ found, expected, atol=1e-6)


def ground_state(unit, start, steps):
    """Fits a Gaussian to an oscillator whose widths are known, from exact samples."""
    widths, rng = np.array([0.5, 1.0, 2.0]), np.random.default_rng(0)

    def loss(a, batch):
        log_p = kt.log_density(-(jnp.exp(a) * batch[0] ** 2).sum(1), centre=True)
        return ((batch[1] - batch[1].mean()) * log_p).mean()

    opt, a = kt.Optimizer(loss, rule="spring"), jnp.log(widths) + start
    state = opt.init(a, (np.zeros((64, 3)), np.zeros(64)), key=KEY)
    for _ in range(steps):
        x = rng.normal(size=(64, 3)) / np.sqrt(2 * np.exp(a))
        energies = unit * (np.exp(a) + (widths**2 - np.exp(2 * a)) * x**2).sum(1) / 2
        a, state, _ = opt.step(a, state, (x, energies))
    return a - np.log(widths)


@pytest.mark.parametrize("start", [1.0, 1e-5])
def test_a_density_finds_its_ground_state_also_from_close_by(start):
    assert abs(ground_state(1.0, start, 100)).max() < 1e-7


def test_the_units_of_the_energy_change_no_step():
    assert_close(ground_state(1e4, 1.0, 10), ground_state(1.0, 1.0, 10), 1e-7)


def test_noisy_batches_bring_a_linear_model_near_the_least_squares_error():
    """That error is `noise² · weights / observations`."""
    x, noise = np.asarray(normal(600, 32, 20)), np.asarray(normal(600, 32, seed=2))
    loss = lambda w, batch: ((batch[0] @ w - batch[1]) ** 2).mean()
    found, _ = fitted(loss, jnp.zeros(20), zip(x, x.sum(-1) / 4 + noise / 2))
    assert ((found - 1 / 4) ** 2).sum() < 5 * 0.25 * 20 / noise.size


def rates_of_linear_density(steps, batch_at):
    """The rates on a density `exp(x @ a)`, whose samples and energies `batch_at(step, a)` gives."""

    def loss(a, batch):
        return ((batch[1] - batch[1].mean()) * kt.log_density(batch[0] @ a, centre=True)).mean()

    opt, a, rates = kt.Optimizer(loss, rule="spring"), jnp.ones(4), []
    state = opt.init(a, batch_at(0, np.asarray(a)), key=KEY)
    for step in range(steps):
        a, state, stats = opt.step(a, state, batch_at(step, np.asarray(a)))
        rates.append(float(stats.learning_rate))
    return np.array(rates), a


def test_rare_samples_do_not_wear_a_densitys_rate_down():
    """A walker near a node has a large score and a large energy."""
    rng = np.random.default_rng(0)

    def batch_at(step, a):
        x, noise = rng.normal(size=(64, 4)), rng.normal(size=64)
        if step >= 200 and step % 10 == 0:
            x[0], noise[0] = 5 * x[0], 300 * noise[0]
        return x, x @ a + noise

    rates, _ = rates_of_linear_density(600, batch_at)
    assert rates[-5] > rates[195] / 10


@pytest.mark.parametrize("seed", range(3))
def test_a_densitys_rate_drops_if_it_turns_unstable_late(seed):
    rng = np.random.default_rng(seed)

    def batch_at(step, a):
        x = rng.normal(size=(64, 4))
        return x, (1 if step < 300 else 1000) * x @ a + rng.normal(size=64)

    assert abs(rates_of_linear_density(500, batch_at)[1]).max() < 1e-2


def _fit(p, batch):
    return ((network(p, batch[0]) - jnp.sin(batch[1])) ** 2).mean()


def _density(p, batch):
    return (batch[1] * kt.log_density(network(p, batch[0]), centre=True)).mean()


@pytest.mark.slow
@pytest.mark.eight_devices
@pytest.mark.parametrize("how", ["jit", "shard_map"])
@pytest.mark.parametrize(("loss", "rows"), [(_fit, 8), (_fit, 24), (_density, 8), (_density, 24)])
def test_devices_tune_as_one_device_does(loss, rows, how):
    params, batch = draw(w=(2, 3), b=(3,), v=(3,)), (normal(rows, 2), normal(rows, seed=2))
    mesh = jax.sharding.Mesh(jax.devices()[:2], "d")
    opt = kt.Optimizer(loss, rule="spring", axis_name="d" if how == "shard_map" else None)
    step, moved, state = opt.step, params, opt.init(params, batch, key=KEY)
    if how == "shard_map":
        specs = {"in_specs": (jax.P(), jax.P(), jax.P("d")), "out_specs": jax.P()}
        step = jax.jit(jax.shard_map(step, mesh=mesh, **specs))
    for _ in range(3):
        moved, state, _ = step(
            moved, state, jax.device_put(batch, jax.NamedSharding(mesh, jax.P("d")))
        )
    assert_close(moved, fitted(loss, params, [batch] * 3)[0], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "bad"), [(100, 1e6), (100, 30.0), (100, np.nan), (0, 1e6), (10, 1e6)]
)
def test_one_bad_batch_does_not_spoil_a_noisy_run(step, bad):
    x = np.asarray(normal(300, 16, 2))
    y = x[..., 0] + 0.1 * np.asarray(normal(300, 16, seed=2))
    y[step, 0] = bad
    loss = lambda p, batch: ((network(p, batch[0]) - batch[1]) ** 2).mean()
    found, _ = fitted(loss, draw(w=(2, 6), b=(6,), v=(6,)), zip(x, y))
    assert loss(found, (x[0], x[0, :, 0])) < 3e-3
