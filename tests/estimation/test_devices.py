"""Promise 5: splitting a batch over devices or into micro-batches changes nothing."""

import functools
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import kfac_tags as kt
from tests.reference import assert_close, draw, gauss_newton, normal

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.eight_devices]
KEY = jax.random.key(0)


def mesh(kind=AxisType.Auto, **sizes):
    sizes = sizes or {"data": 8}
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes))


def values(p, batch):
    def layer(h, w):
        return lax.cond(w[0, 0] > 0, lambda: jnp.tanh(h @ w), lambda: h), None

    h = lax.scan(layer, p["table"][batch["x"]] * p["scale"], p["stack"])[0]
    return kt.softmax_cross_entropy(h @ p["w"] + p["b"], batch["y"])


def loss(p, batch):
    each = values(p, batch) * batch["mask"]
    return each.sum() / jnp.maximum(batch["mask"].sum(), 1) + 0.01 * (p["w"] ** 2).sum()


def problem():
    """The parts differ in their number of values, and one has none."""
    rng = np.random.default_rng(0)
    mask = np.float64(rng.random((16, 2)) < 0.7)
    mask[4:6] = 0
    batch = {"x": rng.integers(5, size=(16, 2)), "y": rng.integers(3, size=(16, 2)), "mask": mask}
    return draw(table=(5, 8), scale=(8,), stack=(2, 8, 8), w=(8, 3), b=(3,)), batch


def steps(step, params, state, batch):
    """Enough steps to reach each branch of the self-tuning."""
    for _ in range(11):
        params, state, stats = step(params, state, batch)
    return params, state.preconditioner.sums.blocks, stats.loss


@functools.cache
def on_one_device():
    params, batch = problem()
    opt = kt.Optimizer(loss, mode="exact")
    return steps(opt.step, params, opt.init(params, batch, key=KEY), batch)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_batch_and_parameters(kind):
    (params, batch), grid = problem(), mesh(kind, data=4, model=2)
    specs = dict.fromkeys(params, P()) | {"w": P("model"), "table": P(None, "data")}
    params = jax.device_put(params, {k: NamedSharding(grid, spec) for k, spec in specs.items()})
    batch = jax.device_put(batch, NamedSharding(grid, P("data")))
    opt = kt.Optimizer(loss, mode="exact", strict=True)
    found = steps(opt.step, params, opt.init(params, batch, key=KEY), batch)
    assert_close(found, on_one_device(), 1e-7)
    assert found[0]["w"].sharding.is_equivalent_to(params["w"].sharding, 2)


def pooled(p, batch):
    total, count = lax.psum(((values(p, batch) * batch["mask"]).sum(), batch["mask"].sum()), "data")
    return total / count + 0.01 * (p["w"] ** 2).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "options"), [(loss, {"micro_batch_size": 1}), (pooled, {})], ids=["own", "pooled"]
)
def test_shard_map(function, options):
    params, batch = problem()
    opt = kt.Optimizer(function, mode="exact", axis_name="data", strict=True, **options)
    step = jax.shard_map(opt.step, mesh=mesh(), in_specs=(P(), P(), P("data")), out_specs=P())
    start = jax.device_put((params, opt.init(params, batch, key=KEY)), NamedSharding(mesh(), P()))
    assert_close(steps(jax.jit(step), *start, batch), on_one_device(), 1e-7)


@pytest.mark.slow
def test_pmap():
    params, batch = problem()
    opt = kt.Optimizer(loss, mode="exact", axis_name="data")
    batch = jax.tree.map(lambda a: a.reshape(8, 2, 2), batch)
    start = jax.pmap(lambda b: (params, opt.init(params, b, key=KEY)), "data")(batch)
    found = steps(jax.pmap(opt.step, "data"), *start, batch)
    assert_close(jax.tree.map(lambda a: np.asarray(a)[5], found), on_one_device(), 1e-7)


@pytest.mark.slow
def test_micro_batches_with_a_smaller_last_one():
    params, batch = problem()
    opt = kt.Optimizer(loss, mode="exact", micro_batch_size=6)
    found = steps(opt.step, params, opt.init(params, batch, key=KEY), batch)
    assert_close(found, on_one_device(), 1e-7)


def linear(w, x):
    return kt.squared_error(x @ w, 1.0).mean()


@pytest.mark.parametrize("make", [kt.kfac, kt.ekfac, kt.ggn])
def test_operators_take_explicitly_sharded_arrays(make):
    grid, w, x = mesh(AxisType.Explicit), normal(8, 1), normal(16, 8)
    sharded_w, sharded_x = jax.device_put((w, x), NamedSharding(grid, P("data")))
    assert_close(make(linear, sharded_w, [sharded_x], mode="exact") @ sharded_w, x.T @ x @ w / 8)


def lookup(p, x):
    return p["table"][x] * p["scale"]


def lookup_loss(p, x):
    return kt.squared_error(lookup(p, x), 1.0).mean()


def own_and_mutual_influence(p, x):
    found = kt.influence(lookup_loss, p, [x], mode="exact")
    return found.self_influence([x]), found.scores(x, [x])


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda p, x: kt.hessian(lookup_loss, p, [x]) @ p,
        lambda p, x: kt.laplace(lookup_loss, p, [x]).predict(lookup, x),
        own_and_mutual_influence,
    ],
    ids=["hessian", "laplace", "influence"],
)
def test_an_explicit_mesh_changes_no_result(call):
    params, x = draw(table=(5, 8), scale=(8,)), np.arange(16) % 5
    assert_close(call(*on_an_explicit_mesh(params, x)), call(jax.device_put(params), x))


def on_an_explicit_mesh(params, x):
    split, whole = (NamedSharding(mesh(AxisType.Explicit), spec) for spec in (P("data"), P()))
    return jax.device_put((params, x), ({"table": whole, "scale": split}, split))


def test_a_fault_is_found_on_an_explicit_mesh():
    params = {"table": normal(5, 8), "scale": np.full(8, np.nan)}
    fault = kt.find_non_finite(lookup_loss, *on_an_explicit_mesh(params, np.arange(16) % 5))
    assert (fault.what, fault.path) == ("parameter", "['scale']")


def test_model_state_that_the_loss_has_averaged_stays_shared():
    def with_state(w, batch):
        return linear(w, batch["x"]), batch["mean"] + lax.pmean((batch["x"] @ w).mean(0), "data")

    w, batch = normal(3, 2), {"x": normal(16, 3), "mean": normal(2)}
    opt = kt.Optimizer(
        with_state, learning_rate=1, momentum=0, damping=1, has_aux=True, axis_name="data"
    )
    specs = (P(), P(), {"x": P("data"), "mean": P()})
    step = jax.jit(jax.shard_map(opt.step, mesh=mesh(), in_specs=specs, out_specs=P()))
    aux = step(w, opt.init(w, batch, key=KEY), batch)[2].aux
    assert_close(aux, batch["mean"] + (batch["x"] @ w).mean(0))


def test_averaged_loss_with_a_custom_derivative_gets_the_whole_gradient():
    product = jax.custom_jvp(jnp.matmul)
    product.defjvp(lambda p, t: (p[0] @ p[1], t[0] @ p[1] + p[0] @ t[1]))
    averaged = lambda w, x: lax.pmean(kt.squared_error(product(x, w), 1.0).mean(), "data")
    w, x = normal(3, 2), normal(16, 3)
    opt = kt.Optimizer(
        averaged, learning_rate=1, momentum=0, damping=0, mode="exact", axis_name="data"
    )
    step = jax.shard_map(opt.step, mesh=mesh(), in_specs=(P(), P(), P("data")), out_specs=P())
    new, *_ = jax.jit(step)(w, opt.init(w, x, key=KEY), x)
    assert_close(new, np.linalg.lstsq(x, np.ones((16, 2)))[0])


def test_micro_batches_join_aux_and_keep_named_leaves_whole():
    def with_aux(w, batch):
        out = (batch["x"] - batch["shift"]) @ w
        noise = jax.random.normal(batch["key"], (len(out),))
        return kt.squared_error(out, 1.0).mean(), {"out": out, "mean": out.mean(0), "noise": noise}

    w, batch = normal(7, 2), {"x": normal(7, 7), "shift": normal(7), "key": KEY}
    opt = kt.Optimizer(
        with_aux,
        learning_rate=1,
        momentum=0,
        damping=1,
        has_aux=True,
        micro_batch_size=3,
        unsplit="shift",
    )
    aux = opt.step(w, opt.init(w, batch, key=KEY), batch)[2].aux
    out = (batch["x"] - batch["shift"]) @ w
    assert len(set(aux.pop("noise").tolist())) == 7
    assert_close(aux, {"out": out, "mean": out.mean(0)})


def test_transformation_in_shard_map_is_newtons_method():
    w, x = normal(3, 2), normal(16, 3)
    tx = kt.scale_by_kfac(linear, x, damping=0.0, key=KEY, mode="exact", axis_name="data")

    @jax.jit
    @jax.shard_map(mesh=mesh(), in_specs=(P(), P(), P("data")), out_specs=P())
    def step(w, state, x):
        grads = jax.grad(lambda w: lax.pmean(linear(w, x), "data"))(w)
        return optax.apply_updates(w, -tx.update(grads, state, w, batch=x)[0])

    assert_close(step(w, tx.init(w), x), np.linalg.lstsq(x, np.ones((16, 2)))[0])


def test_devices_draw_different_samples():
    """One example, copied to all: one draw has rank 1, and eight draws give the full rank."""
    w, x = normal(1, 4), np.ones((8, 1))
    estimator = kt.Estimator(linear, axis_name="data")
    update = jax.shard_map(
        lambda state, x: estimator.update(state, w, x, key=KEY),
        mesh=mesh(),
        in_specs=(P(), P("data")),
        out_specs=P(),
    )
    found = estimator.operator(jax.jit(update)(estimator.init(w, x), x)).to_dense()
    expected = gauss_newton(lambda w: x @ w, lambda out: jnp.mean((out - 1) ** 2), w)
    assert_close(np.diag(found), np.diag(expected))
    assert np.linalg.matrix_rank(found) > 2


def test_each_device_inverts_its_share():
    def deep(ws, x):
        return kt.squared_error(functools.reduce(jnp.matmul, ws, x), 0.0).mean()

    ws, x = [np.eye(24)] * 8, jax.device_put(normal(16, 24), NamedSharding(mesh(), P("data")))
    opt = kt.Optimizer(deep, learning_rate=1, momentum=0, damping=1)
    text = jax.jit(opt.step).lower(ws, opt.init(ws, x, key=KEY), x).compile().as_text()
    loops = " ".join(re.findall(r"= (\(.*\)) while\(", text))
    assert set(re.findall(r"f64\[(\d+),24,24\]", loops)) == {"2"}


def test_fault_on_one_device_skips_the_step_on_all():
    w, x = normal(3, 2), normal(16, 3).at[5, 1].set(jnp.nan)
    opt = kt.Optimizer(linear, learning_rate=1, momentum=0, damping=1, axis_name="data")
    step = jax.pmap(opt.step, "data", in_axes=(None, None, 0))
    new, _, stats = step(w, opt.init(w, x, key=KEY), x.reshape(8, 2, 3))
    assert stats.skipped.all()
    np.testing.assert_array_equal(new, np.broadcast_to(w, new.shape))


def test_missing_and_unknown_axis_names_are_refused():
    w, x = normal(3, 2), normal(16, 3)
    opt, named = kt.Optimizer(linear), kt.Optimizer(linear, axis_name="date")
    state = opt.init(w, x, key=KEY)
    with pytest.raises(ValueError, match=r"test_devices\.py.*'data'.*`axis_name`"):
        jax.shard_map(
            lambda x: opt.step(w, state, x), mesh=mesh(), in_specs=P("data"), out_specs=P()
        )(x)
    with pytest.raises(ValueError, match=r"'date' \(test_devices\.py.*no axis"):
        named.step(w, state, x)


@pytest.mark.slow
def test_two_processes_agree_with_one():
    script = pathlib.Path(__file__).parents[2] / "examples" / "distributed.py"
    printed = subprocess.check_output(
        [sys.executable, script, "--steps", "6"], text=True, timeout=400
    )
    losses = dict(re.findall(r"(jit|shard_map|process \d): loss (\d\.\d{6})", printed))
    assert len(losses) == 4
    np.testing.assert_allclose([float(a) for a in losses.values()], float(losses["jit"]), rtol=1e-3)
