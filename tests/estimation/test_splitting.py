"""Splitting a batch changes nothing, however the loss pools its examples."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import kfac_tags as kt
from tests.reference import assert_close, draw, normal

pytestmark = pytest.mark.usefixtures("x64")
KEY = jax.random.key(0)
FIXED = {"learning_rate": 0.1, "momentum": 0.0, "damping": 0.1, "mode": "exact"}
FIXED |= {"curvature_period": 1, "inverse_period": 1}
POOLINGS = {
    "sum": lambda v, b: (v * b["mask"]).sum(),
    "signed mean": lambda v, b: (v * b["advantage"][:, None]).mean(),
    "weighted mean": lambda v, b: (v * b["weight"]).sum() / b["weight"].sum(),
    "mean of means": lambda v, b: ((v * b["mask"]).sum(1) / b["mask"].sum(1)).mean(),
    "two divisors": lambda v, b: (v * b["mask"]).sum() / b["mask"].sum() + (v * b["weight"]).sum(),
}


def problem(pooling):
    rng = np.random.default_rng(0)
    batch = {
        "ids": rng.integers(8, size=(8, 3)),
        "y": rng.integers(2, size=(8, 3)),
        "mask": np.float64(np.arange(3) <= rng.integers(3, size=(8, 1))),
        "weight": rng.random((8, 3)),
        "advantage": np.array([1, 2, 1, 0.5, -1, -2, -1, -0.5]),
        "table": normal(8, 4),  # as long as the batch, and the largest of its arrays
    }

    def loss(w, b):
        values = kt.softmax_cross_entropy(b["table"][b["ids"]] @ w, b["y"])
        return pooling(values, b) + 0.1 * (w**2).sum()

    return loss, normal(4, 2), batch


def halves(batch, at=3):
    cut = lambda part: {k: a if k == "table" else a[part] for k, a in batch.items()}
    return [cut(slice(at)), cut(slice(at, None))]


def step(loss, w, batch, wrap=lambda f: f, **options):
    opt = kt.Optimizer(loss, **FIXED, **options)
    moved, _, stats = wrap(opt.step)(w, opt.init(w, batch, key=KEY), batch)
    return moved, stats.loss, stats.gradient_norm


@pytest.mark.slow
@pytest.mark.parametrize("name", POOLINGS)
def test_micro_batches(name):
    loss, w, batch = problem(POOLINGS[name])
    found = step(loss, w, batch, micro_batch_size=1 if name == "sum" else 3)
    value, gradient = jax.jit(jax.value_and_grad(loss))(w, batch)
    assert_close(found, (step(loss, w, batch)[0], value, optax.tree.norm(gradient)))


@pytest.mark.eight_devices
@pytest.mark.parametrize("name", ["sum", "two divisors"])
def test_devices(name):
    loss, w, batch = problem(POOLINGS[name])
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = (P(), P(), dict.fromkeys(batch, P("data")) | {"table": P()})
    wrap = lambda f: jax.jit(jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=P()))
    assert_close(step(loss, w, batch, wrap, axis_name="data"), step(loss, w, batch))


@pytest.mark.slow
@pytest.mark.parametrize("name", list(POOLINGS)[:4])
def test_several_batches_have_the_hessian_of_their_union(name):
    loss, w, batch = problem(POOLINGS[name])
    expected = jax.jit(jax.hessian(loss))(w, batch).reshape(8, 8)
    assert_close(kt.hessian(loss, w, halves(batch)).to_dense(), expected)


def test_a_batch_size_that_is_written_out_stays_the_divisor():
    w, x = normal(3, 1), normal(8, 3)
    loss = lambda w, x: kt.squared_error(x @ w, 0.0).sum() / 4
    assert_close(kt.kfac(loss, w, [x[:4], x[4:]]).to_dense(), x.T @ x / 2)


@pytest.mark.parametrize("fit", [kt.kfac, kt.ekfac, kt.ggn])
def test_scores_are_centred_on_the_mean_of_all_parts(fit):
    loss = lambda p, x: kt.log_density(x @ p["w"] + (x[:, :2] * p["s"]).sum(1), centre=True).mean()
    params, x = draw(w=(3,), s=(2,)), normal(8, 3) + np.arange(8)[:, None]
    found = fit(loss, params, [x[:4], x[4:]], mode="exact", micro_batch_size=2).diagonal()
    assert_close(found, {"w": np.var(x, 0), "s": np.var(x[:, :2], 0)})


@pytest.mark.parametrize(
    ("pooling", "reason"),
    [
        (lambda v, b: jnp.sqrt(v.mean()), "`sqrt`.*not linear"),
        (lambda v, b: ((v - v.mean()) ** 2).sum(), "`sub`.*whole batch"),
        (lambda v, b: (v @ v.T).mean(), "`dot_general`.*mixes"),
        (lambda v, b: v.max(), "`reduce_max`.*mixes"),
        (lambda v, b: jnp.cumsum(v, 0).mean(), "`cumsum`.*mixes"),
    ],
)
def test_a_loss_that_couples_its_examples_is_refused(pooling, reason):
    loss, w, batch = problem(pooling)
    opt = kt.Optimizer(loss, **FIXED, micro_batch_size=4)
    state = jax.eval_shape(lambda: opt.init(w, batch, key=KEY))
    with pytest.raises(ValueError, match=f"cannot stand for the whole.*{reason}"):
        jax.eval_shape(opt.step, w, state, batch)


def test_a_loss_without_a_positive_weight_says_so():
    loss, w, batch = problem(lambda v, b: -v.mean())
    with pytest.warns(kt.FallbackWarning, match="no curvature"):
        kt.Optimizer(loss).init(w, batch, key=KEY)


def test_an_unused_leaf_of_length_one_is_not_the_batch():
    def loss(w, b):
        return kt.squared_error(jnp.tanh(b["x"].swapaxes(0, 1) @ w), 0.0).mean()

    w, batch = normal(3, 2), {"x": normal(4, 5, 3)}
    both = (
        kt.influence(loss, w, [b], method="kfac") for b in (batch, batch | {"epoch": np.ones(1)})
    )
    plain, other = both
    assert_close(
        other.self_influence([batch | {"epoch": np.ones(1)}]), plain.self_influence([batch])
    )
