"""Sharded states, losses that name explicit axes, and frozen weights that stay where they are."""

import functools
import itertools
import pathlib
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, reshard
from jax.sharding import PartitionSpec as P

import kfac_tags as kt
from benchmarks.costs import large
from tests.estimation.test_devices import mesh
from tests.reference import assert_close, draw, normal

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.eight_devices]
KEY = jax.random.key(0)
FIXED = {"learning_rate": 0.1, "momentum": 0.0, "damping": 0.1, "mode": "exact"}


def plain(p, x):
    return ((jnp.tanh(x @ p["u"]) @ p["v"] - 1) ** 2).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"), [(AxisType.Auto, FIXED), (AxisType.Explicit, {"total_steps": 9})]
)
@pytest.mark.parametrize(("spec", "parts"), [(P(), 1), (P("model"), 2), (P("data", "model"), 8)])
def test_factors_are_divided_as_their_weight_is(kind, settings, spec, parts):
    params, x, grid = draw(u=(32, 96), v=(96, 1)), normal(16, 32), mesh(kind, data=4, model=2)
    opt = kt.Optimizer(plain, max_factor_size=48, wide_factors="blocks", **settings)
    specs = {"u": spec, "v": P()}, P("data")
    placed = jax.device_put((params, x), jax.tree.map(lambda s: NamedSharding(grid, s), specs))
    first, jitted = (init(*placed, key=KEY) for init in (opt.init, jax.jit(opt.init)))
    assert_close(jitted, first)
    moved, second, _ = opt.step(placed[0], first, placed[1])
    assert_sharded_alike((moved, second), (placed[0], first))
    for state in (first, jitted):
        sums = jax.tree.leaves(state.preconditioner.sums.blocks["params['u']"])
        factors = [a for a in sums if a.ndim == 3]
        assert {a.size // a.addressable_data(0).size for a in factors} == {parts}
        for moments in (state.last_step, getattr(state.preconditioner, "first_moments", {})):
            assert_sharded_alike(list(moments.values()), list(placed[0].values()))
    assert_close((moved, second), opt.step(params, opt.init(params, x, key=KEY), x)[:2], 1e-7)


def test_a_state_lies_on_the_one_device_of_its_parameters():
    params, x = jax.device_put((draw(u=(3, 4), v=(4, 1)), normal(5, 3)), jax.devices()[3])
    state = kt.Optimizer(plain, total_steps=9).init(params, x, key=KEY)
    assert {device for a in jax.tree.leaves(state) for device in a.devices()} == {jax.devices()[3]}


def stacked(p, x):
    h = lax.scan(lambda h, w: (h + jnp.tanh(h @ w[0]) @ w[1], None), x, (p["u"], p["v"]))[0]
    return ((h @ p["head"] - 1) ** 2).mean()


def chain(p, x):
    for layer in p:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return (x**2).mean()


def products_of_one_device(step, *args):
    return jax.jit(step).lower(*args).compile().cost_analysis()["flops"]


@pytest.mark.slow
@pytest.mark.cpu_compiler
@pytest.mark.parametrize("style", ["mesh", "shard_map"])
@pytest.mark.parametrize(
    "widths", [[63] * 9, [61, 62, 63, 64, 65, 66, 67, 68, 69]], ids=["alike", "all different"]
)
def test_no_device_repeats_the_work_on_a_layer(style, widths):
    sizes = itertools.pairwise([*widths, 1])
    params = [draw(i, w=(m, n), b=(n,)) for i, (m, n) in enumerate(sizes)]
    params, x = jax.tree.map(lambda a: a / 5, params), normal(8, widths[0])
    alone = kt.Optimizer(chain, total_steps=9)
    opt = kt.Optimizer(chain, total_steps=9, axis_name="data" if style == "shard_map" else None)
    step, specs = opt.step, {"in_specs": (P(), P(), P("data")), "out_specs": P()}
    if style == "shard_map":
        step = jax.jit(jax.shard_map(step, mesh=mesh(), **specs))
    placed = jax.device_put((params, x), tuple(NamedSharding(mesh(), s) for s in (P(), P("data"))))
    one, eight = (
        (p, o.init(p, x, key=KEY), x) for o, (p, x) in ((alone, (params, x)), (opt, placed))
    )
    assert products_of_one_device(step, *eight) < products_of_one_device(alone.step, *one) / 5
    assert_close(step(*eight)[:2], alone.step(*one)[:2], 1e-7)


def on_automatic_axes(spec):
    grid = mesh(AxisType.Auto)
    params = draw(u=(8, 32, 32), v=(8, 32, 32), head=(32, 8))
    places = NamedSharding(grid, spec), NamedSharding(grid, P("data"))
    return jax.device_put((params, normal(16, 32)), places)


def assert_sharded_alike(found, expected):
    for (path, a), b in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected)):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim), jax.tree_util.keystr(path)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [FIXED | {"momentum": 0.5}, {"total_steps": 9}])
@pytest.mark.parametrize(
    ("of_params", "of_state"), [(P(), P()), (P(None, "data"), P()), (P(), P("data"))]
)
def test_a_step_on_automatic_axes_returns_all_as_it_came(settings, of_params, of_state):
    (params, x), opt = on_automatic_axes(of_params), kt.Optimizer(stacked, **settings)
    place = lambda a: jax.device_put(
        a, x.sharding.update(spec=of_state if a.ndim > 1 and len(a) > 1 else P())
    )
    state = jax.tree.map(place, opt.init(params, x, key=KEY))
    compiled = jax.jit(opt.step).lower(params, state, x).compile()
    found = compiled(*compiled(params, state, x)[:2], x)[:2]
    assert_sharded_alike(found, (params, state))
    params, x = jax.device_get((params, x))
    expected = opt.step(*opt.step(params, opt.init(params, x, key=KEY), x)[:2], x)[:2]
    assert_close(found, expected, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [P(), P(None, "data")])
def test_updates_are_sharded_like_the_parameters(spec):
    params, x = on_automatic_axes(spec)
    tx = kt.scale_by_kfac(stacked, x, damping=0.1, key=KEY)
    assert_sharded_alike(jax.jit(tx.update)(params, tx.init(params), params, batch=x)[0], params)


@pytest.mark.slow
def test_sharded_curvature_gives_vectors_that_every_process_can_read():
    params, x = on_automatic_axes(P())
    op, posterior = kt.kfac(stacked, params, [x]), kt.laplace(stacked, params, [x])
    assert not all(a.is_fully_replicated for a in jax.tree.leaves(op))
    for vector in (op @ params, op.solve(params, 0.1), op.diagonal(), posterior.sample(KEY)):
        assert_sharded_alike(vector, params)


@jax.custom_vjp
def halved_slope(x):
    return x


halved_slope.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent / 2,))


def model(p, ids, explicit=True):
    def spec(*names):
        return P(*names) if explicit else None

    @jax.checkpoint
    def layer(h, w):
        return jax.nn.relu(jnp.dot(h, w, out_sharding=spec("data", "model"))) + h, None

    h = p["table"].at[ids].get(out_sharding=spec("data", "model"))
    h = lax.scan(layer, h, p["stack"])[0]
    return (reshard(h, P("data")) if explicit else h) @ p["head"]


def loss(p, ids, explicit=True, last=lambda a: a):
    logits = last(model(p, ids, explicit))
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids % 3).mean()


def step(loss, _, p, ids, **options):
    opt = kt.Optimizer(loss, strict=True, **FIXED, **options)
    return opt.step(p, opt.init(p, ids, key=KEY), ids)[0]


def transformed(loss, _, p, ids):
    tx = kt.scale_by_kfac(loss, ids, damping=0.1, key=KEY, mode="exact")
    return tx.update(p, tx.init(p), p, batch=ids)[0]


CALLS = {
    "step": step,
    "micro_batches": functools.partial(step, micro_batch_size=8),
    "custom_vjp": lambda f, *args: step(functools.partial(f, last=halved_slope), *args),
    "transformation": transformed,
    "ggn": lambda f, _, p, ids: kt.ggn(f, p, [ids]) @ p,
    "influence": lambda f, _, p, ids: kt.influence(f, p, [ids], mode="exact").scores(ids, [ids]),
    "laplace": lambda f, model, p, ids: kt.laplace(f, p, [ids]).probabilities(model, ids),
    "explain": lambda f, _, p, ids: kt.explain(f, p, ids, strict=True).costs.step_flops,
}


@pytest.mark.parametrize(
    "name",
    [n if n in ("step", "explain") else pytest.param(n, marks=pytest.mark.slow) for n in CALLS],
)
def test_a_loss_may_name_explicit_axes(name):
    params, ids = draw(table=(6, 4), stack=(2, 4, 4), head=(4, 3)), np.arange(16) % 6
    twins = (functools.partial(f, explicit=False) for f in (loss, model))
    expected = CALLS[name](*twins, params, ids)
    specs = {"table": P(None, "model"), "stack": P(None, "model"), "head": P()}, P("data")
    with jax.set_mesh(mesh(AxisType.Explicit, data=4, model=2)):
        found = CALLS[name](loss, model, *jax.device_put((params, ids), specs))
    assert_close(found, expected, 1e-7)


def test_frozen_weights_are_neither_copied_nor_donated():
    params, x = draw(u=(3, 4), v=(4, 1)), normal(5, 3)
    opt = kt.Optimizer(plain, frozen="u", donate=True, **FIXED)
    before = np.array(params["u"])
    assert opt.step(params, opt.init(params, x, key=KEY), x)[0]["u"] is params["u"]
    np.testing.assert_array_equal(params["u"], before)


@pytest.mark.slow
def test_the_shapes_of_seven_billion_parameters_are_spread_over_eight_devices():
    with jax.enable_x64(False), jax.set_mesh(grid := mesh(AxisType.Explicit, devices=8)):
        params, tokens = large.shapes(grid, unrolled=False)
        opt = kt.Optimizer(large.loss, total_steps=100, strict=True)
        state = jax.eval_shape(lambda *args: opt.init(*args, key=KEY), params, tokens)
        roots = jax.eval_shape(opt.step, params, state, tokens)[1].preconditioner.roots
    dense = [a for a in jax.tree.leaves(roots) if a.ndim == 3]
    assert large.held_bytes(dense) == 32 * 7 * 4096**2 * 4 // 8


@pytest.mark.slow
def test_every_call_works_across_two_hosts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command, root = (
        [sys.executable, "-m", "tests.estimation.hosts"],
        pathlib.Path(__file__).parents[2],
    )
    hosts = [subprocess.Popen([*command, str(port), n, tmp_path], cwd=root) for n in "01"]
    try:
        assert [host.wait(300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
            host.wait()
