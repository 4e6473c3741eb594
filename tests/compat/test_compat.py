"""kfac-jax's names, against its recorded steps and on small programs shaped like its clients."""

import functools
import io
import json
import pathlib
import pickle
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kfac_tags as kt
from kfac_tags import compat
from kfac_tags.compat import kfac_jax
from tests.compat.ten_steps import CASES, ten_steps
from tests.reference import assert_close, draw, normal

pytestmark = pytest.mark.usefixtures("x64")
FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"
KEY, AXIS = jax.random.PRNGKey(0), "walkers"
SETTINGS = {"learning_rate": 0.1, "momentum": 0.0, "damping": 0.01}
pmean = functools.partial(kfac_jax.utils.pmean_if_pmap, axis_name=AXIS)


@pytest.mark.parametrize("case", CASES)
def test_ten_steps_are_those_of_kfac_jax(case):
    expected = json.loads((FIXTURES / "kfac_jax/ten_steps.json").read_text())[case]
    found = ten_steps(kfac_jax, case)
    assert_close(np.array(found["change"]), np.array(expected["change"]), 1e-10)
    assert found["stats"] == pytest.approx(expected["stats"], rel=1e-10)


def log_psi(p, x):
    y = kfac_jax.register_dense(x @ p["w"], x, p["w"], variant="repeated_dense")
    scaled = kfac_jax.register_scale_and_shift(
        p["decay"] * x[:, :1], x[:, :1], scale=p["decay"], shift=None
    )
    return (jnp.tanh(y) * jnp.exp(-jnp.abs(scaled))).sum() + p["a"] ** 2 / (
        2 + p["a"] + x[0] @ x[0]
    )


def wavefunction():
    return draw(w=(3, 4), decay=(4,), a=()), normal(16, 2, 3)


batched = jax.vmap(log_psi, (None, 0))


def local_energies(p, x):
    laplacian = lambda x: jnp.trace(jax.hessian(log_psi, 1)(p, x).reshape(6, 6))
    return jax.vmap(laplacian)(x)


@jax.custom_jvp
def energy(p, key, x):
    local = local_energies(p, x)
    return pmean(local.mean()) + 0j, {"local": local, "clipped": local}


@energy.defjvp
def energy_rule(primals, tangents):
    (p, _, x), (mean, aux) = primals, energy(*primals)
    out, tangent = jax.jvp(lambda p: batched(p, x), (p,), (tangents[0],))
    kfac_jax.register_normal_predictive_distribution(out[:, None])
    aux = aux | {"clipped": mean.real}
    return (mean.real, aux), ((tangent * (aux["local"] - mean.real)).mean(), aux)


def by_hand(p, key, x):
    local = local_energies(p, x)
    mean = pmean(local.mean())

    def surrogate(p):
        kfac_jax.register_normal_predictive_distribution((out := batched(p, x))[:, None])
        return ((local - mean) * out).mean()

    return (mean, {"local": local}), jax.grad(surrogate)(p)


def make(function=None, **arguments):
    usual = {"num_burnin_steps": 0, "estimation_mode": "fisher_exact", "pmap_axis_name": AXIS}
    function = function or jax.value_and_grad(energy, has_aux=True)
    return kfac_jax.Optimizer(
        function, 0.0, value_func_has_aux=True, value_func_has_rng=True, **usual | arguments
    )


def expected_step(params, x):
    """K-FAC for the matrix, and the exact diagonal for the rest."""
    local, scores = local_energies(params, x), jax.vmap(jax.grad(log_psi), (None, 0))(params, x)
    gradient = {k: np.tensordot(local - local.mean(), a, 1) / 16 for k, a in scores.items()}
    step = {k: gradient[k] / (2 * (a**2).mean(0) + 0.01) for k, a in scores.items()}
    g = (1 - np.tanh(x @ params["w"]) ** 2) * np.exp(-np.abs(params["decay"] * x[..., :1]))
    a, b = np.einsum("nei,nej->ij", x, x) / 32, 2 * np.einsum("nei,nej->ij", g, g) / 16
    pi = np.sqrt(np.trace(a) / 3 / (np.trace(b) / 4))
    a, b = a + 0.1 * pi * np.eye(3), b + 0.1 / pi * np.eye(4)
    step["w"] = np.linalg.solve(a, gradient["w"]) @ np.linalg.inv(b)
    return {k: params[k] - 0.1 * step[k] for k in params}


@pytest.mark.slow
@pytest.mark.parametrize("function", [None, by_hand])
def test_wavefunction_takes_the_natural_step(function):
    (params, x), opt = wavefunction(), make(function)
    moved, _, stats = opt.step(params, opt.init(params, KEY, x), KEY, batch=x, **SETTINGS)
    assert_close(moved, expected_step(params, x))
    assert_close(stats["aux"]["local"], local_energies(params, x))


@pytest.mark.eight_devices
def test_devices_take_that_step_and_resume_from_a_numpy_checkpoint():
    (params, x), utils = wavefunction(), kfac_jax.utils
    opt = make(multi_device=True, learning_rate_schedule=lambda t: 0.1 / (1 + t))
    copies = utils.replicate_all_local_devices(params, axis_name=AXIS)
    batch = utils.broadcast_all_local_devices(x.reshape(8, 2, 2, 3), axis_name=AXIS)
    _, keys = utils.p_split(utils.make_different_rng_key_on_all_devices(KEY))
    assert len(np.unique(keys, axis=0)) == 8
    damping = utils.replicate_all_local_devices(jnp.asarray(0.01))
    step = functools.partial(opt.step, rng=keys, batch=batch, momentum=0, damping=damping)
    moved, state, stats = step(copies, opt.init(copies, keys, batch))
    assert_close(jax.tree.map(lambda a: a[5], moved), expected_step(params, x))
    assert_close(stats["aux"]["local"][5], local_energies(params, x).reshape(8, 2).mean(0))

    file = io.BytesIO()
    copy = jax.pmap(functools.partial(jax.tree.map, lambda a: (1.0 * a).astype(a.dtype)))
    np.savez(file, state=np.asarray(copy(state), dtype=object))
    file.seek(0)
    restored = np.load(file, allow_pickle=True)["state"].tolist()
    assert isinstance(restored, kfac_jax.Optimizer.State)
    assert_close(step(moved, restored)[:2], step(moved, state)[:2], 0)


def test_stored_state_keeps_opening():
    """The fixture is the state after one step, as a program pickles it."""
    (params, x), opt = wavefunction(), make()
    moved, state, _ = opt.step(params, opt.init(params, KEY, x), KEY, batch=x, **SETTINGS)
    stored = pickle.loads((FIXTURES / "compat_1/state.pickle").read_bytes())
    assert_close(*(opt.step(moved, s, KEY, batch=x, **SETTINGS)[:2] for s in (stored, state)))


def test_function_state_is_passed_on_and_the_batch_size_scales_the_curvature():
    def loss(w, calls, x):
        out = x.reshape(-1, 1) @ w
        kfac_jax.register_squared_error_loss(out, jnp.ones_like(out))
        return ((out - 1) ** 2).sum() / len(x), calls + 1

    opt = kfac_jax.Optimizer(jax.value_and_grad(loss, has_aux=True), 0.0, value_func_has_state=True)
    w, x, settings = jnp.zeros((1, 1)), normal(4, 3), SETTINGS | {"learning_rate": 1, "damping": 0}
    w, _, calls, _ = opt.step(w, opt.init(w, KEY, x, 0), KEY, batch=x, func_state=4, **settings)
    # Each burn-in batch starts from the given state, and the step from their mean.
    assert (w.item(), calls) == (pytest.approx(x.sum() / (x**2).sum()), 6)


def test_layer_without_samples_is_reported_and_takes_one_pass():
    def loss(p, key, x):
        out = jnp.tanh(x @ p["w"] + jnp.ones(2) @ p["u"]).sum(1)
        kfac_jax.register_normal_predictive_distribution(out[:, None])
        return out.mean(), None

    opt, params = make(jax.value_and_grad(loss, has_aux=True)), draw(w=(3, 4), u=(2, 4))
    with pytest.warns(kt.FallbackWarning, match="unbiased estimates"):
        state = opt.init(params, KEY, x := normal(8, 3))
    sums = opt.step(params, state, KEY, batch=x, **SETTINGS)[1].estimator_state
    g = 1 - np.tanh(x @ params["w"] + params["u"].sum(0)) ** 2
    assert_close(sums["sums/blocks/params['w']/0/outputs"][0], 2 * g.T @ g / 8)


def test_step_that_is_not_finite_is_skipped():
    (params, x), opt = wavefunction(), make()
    state = opt.init(params, KEY, x)
    moved, _, stats = opt.step(params, state, KEY, batch=x.at[0].set(jnp.nan), **SETTINGS)
    assert stats["skipped"] and np.isnan(stats["loss"])
    assert_close(moved, params, 0)


@pytest.mark.parametrize(
    ("argument", "error"),
    [
        ({"use_adaptive_damping": True}, NotImplementedError),
        ({"use_exact_inverses": True}, NotImplementedError),
        ({"patterns_to_skip": ["dense"]}, NotImplementedError),
        ({"auto_register_kwargs": {"allow_multiple_registrations": True}}, NotImplementedError),
        ({"estimation_mode": "fisher"}, ValueError),
        ({"curvature_eam": 0.9}, TypeError),
    ],
)
def test_argument_that_is_not_honoured_raises(argument, error):
    with pytest.raises(error, match=r"test_compat.py:\d+") as raised:
        make(**argument)
    assert next(iter(argument)) in str(raised.value)


def test_setting_must_be_given_once():
    (params, x), opt = wavefunction(), make(damping_schedule=lambda _: 0.1)
    state = opt.init(params, KEY, x)
    with pytest.raises(ValueError, match="needs one damping"):
        opt.step(params, state, KEY, batch=x, **SETTINGS)
    with pytest.raises(ValueError, match="needs one momentum"):
        opt.step(params, state, KEY, batch=x, learning_rate=0.1)


PROGRAM = """
import sys
import kfac_jax
from kfac_jax import Optimizer, utils
from kfac_jax.tag_graph_matcher import DEFAULT_GRAPH_PATTERNS, GraphPattern

class Block(kfac_jax.DenseTwoKroneckerFactored):
    @utils.auto_scope_method
    def update(self, state: kfac_jax.KroneckerFactored.State, data: kfac_jax.LayerVjpData[int]): ...

kfac_jax.set_default_tag_to_block_ctor("mine", Block)
patterns = (GraphPattern(name="mine", tag_primitive=kfac_jax.LayerTag("mine", 1, 1)),)
extra = {"graph_patterns": patterns + DEFAULT_GRAPH_PATTERNS}
Optimizer(print, 0.0, auto_register_kwargs=extra, layer_tag_to_block_ctor={"dense": Block})
print(__name__, sys.argv[1:], Optimizer.__module__)
"""


def test_program_with_custom_blocks_runs_unedited(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "kfac_tags.compat", tmp_path / "train.py", "-m", "--steps=3"]
    printed = subprocess.check_output(command, text=True, cwd=FIXTURES.parents[1])
    assert printed == "__main__ ['-m', '--steps=3'] kfac_tags.compat.kfac_jax.optimizer\n"


def test_install_refuses_to_mix_with_kfac_jax_itself(monkeypatch):
    monkeypatch.setitem(sys.modules, "kfac_jax", types.ModuleType("kfac_jax"))
    with pytest.raises(RuntimeError, match="before the other imports"):
        compat.install()


def one_step(batches, given=None, **arguments):
    def squares(w, batch):
        out = (batch[0] @ w).reshape(-1, 1)
        kfac_jax.register_squared_error_loss(out, jnp.ones_like(out))
        return ((out - 1) ** 2).sum() / len(batch[0])

    arguments = {
        "l2_reg": 0.0,
        "num_burnin_steps": 0,
        "estimation_mode": "fisher_exact",
    } | arguments
    opt, w = kfac_jax.Optimizer(jax.value_and_grad(squares), **arguments), jnp.zeros((1, 1))
    state = opt.init(w, KEY, batches[0])
    for batch in batches:
        w, state, stats = opt.step(w, state, KEY, batch=batch, momentum=0.0, **given)
    return w.item(), stats


def test_the_first_array_gives_the_batch_size_and_l2_is_not_multiplied():
    x, given = normal(4, 3, 1), {"learning_rate": 1.0, "damping": 0.01}
    found, stats = one_step([(x, jnp.ones(7))], given=given, l2_reg=0.5, precon_damping_mult=10.0)
    assert found == pytest.approx(x.sum() / 2 / ((x**2).sum() / 2 + 0.6))
    assert (stats["batch_size"], stats["precon_damping"]) == (4, pytest.approx(0.1))


def test_a_schedule_gets_the_examples_so_far_and_defaults_are_accepted():
    batches, schedule = (
        [(normal(n, 1),) for n in (4, 3, 5)],
        lambda step, data_seen: data_seen / 100,
    )
    defaults = {"precon_power": -1.0, "use_step_rejection": False, "invalid_metric_value": -1.0}
    stats = one_step(batches, given={"damping": 0.1}, learning_rate_schedule=schedule, **defaults)[
        1
    ]
    assert (stats["learning_rate"], stats["data_seen"], stats["rho"]) == (0.07, 12, -1)
    with pytest.raises(NotImplementedError, match="precon_power"):
        one_step(batches, precon_power=-0.5)
