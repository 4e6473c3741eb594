"""Exact diagonals by sample, and samples with weights, against explicit per-sample scores."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec as P

import kfac_tags as kt
from kfac_tags.estimation.per_example import by_sample
from tests.reference import assert_close, draw, normal, regression, true_curvature

pytestmark = pytest.mark.usefixtures("x64")
SHAPES = {"w": (3, 4), "b": (4,), "a": (), "decay": (4,)}
# Of a parameter [4] and distances [electron, 1].
ENVELOPES = [
    lambda a, r: jnp.exp(-a * r),
    lambda a, r: jnp.exp(-jax.nn.softplus(a) * r),
    lambda a, r: a**2 / (2 + a + r),
    lambda a, r: jax.nn.softmax(a) * jnp.cos(r + a[0]),
    lambda a, r: jnp.exp(1j * a * r).real + jnp.cumsum(a[::-1]) * r,
    lambda a, r: kt.register_scale_and_shift(a * r, r, a) ** 2,
]


def log_psi(p, x, envelope=ENVELOPES[1]):
    r = jnp.linalg.norm(x, axis=-1, keepdims=True)
    orbitals = jnp.tanh(x @ p["w"] + p["b"]) * envelope(p["decay"], r)
    return orbitals.sum() + (p["a"] ** 2 / (2 + p["a"] + r)).sum()


def scores(params, xs, *args):
    return jax.vmap(lambda x: jax.grad(log_psi)(params, x, *args))(xs)


@pytest.mark.slow
@hypothesis.given(
    st.sampled_from(ENVELOPES), st.sampled_from(["exact", "sampled", "empirical"]), st.booleans()
)
def test_envelopes_and_jastrow_factors_get_their_exact_diagonal(envelope, mode, centre):
    params, xs = draw(**SHAPES), normal(6, 2, 3)
    batched = jax.vmap(lambda p, x: log_psi(p, x, envelope), (None, 0))
    loss = lambda p, xs: kt.log_density(batched(p, xs), centre=centre).sum()
    found, each = kt.kfac(loss, params, [xs], mode=mode).diagonal(), scores(params, xs, envelope)
    for name in ("a", "decay"):
        assert_close(found[name], each[name].var(0) if centre else (each[name] ** 2).mean(0))


def test_diagonal_is_the_same_when_it_is_summed_in_parts(monkeypatch):
    monkeypatch.setattr(by_sample, "_ELEMENTS", 20)
    params, xs = draw(**SHAPES), normal(7, 2, 3)
    loss = lambda p, xs: kt.log_density(jax.vmap(log_psi, (None, 0))(p, xs)).sum()
    found = kt.kfac(loss, params, [xs]).diagonal()
    assert_close(found["decay"], (scores(params, xs)["decay"] ** 2).mean(0))


def test_fallback_of_a_regression_is_exact_at_a_cost_that_is_linear_in_the_examples():
    model = lambda p, x: jnp.tanh(x @ jnp.sin(p["w"])).cumsum(1) @ p["v"]
    params, x, options = draw(w=(3, 4), v=(4, 2)), normal(5, 2, 3), {"mode": "exact"}
    with pytest.warns(kt.FallbackWarning, match="sin"):
        found = kt.kfac(regression(model), params, [x], **options).diagonal()
    assert_close(found["w"].ravel(), np.diag(true_curvature(model, params, x))[-12:])
    small, large = (
        kt.explain(regression(model), params, normal(n, 2, 3), **options).costs.step_flops
        for n in (64, 640)
    )
    assert large <= 10 * small


def weighted(centre):
    def loss(p, batch):
        xs, weights = batch
        log_p = jax.vmap(log_psi, (None, 0))(p, xs)
        return weights @ kt.log_density(log_p, centre=centre, weights=weights)

    return loss


@pytest.mark.slow
@pytest.mark.parametrize("centre", [False, True])
@pytest.mark.parametrize("split", ["whole", "micro-batches", "batches"])
def test_curvature_is_the_weighted_sum_over_all_parts(centre, split):
    params, xs, weights = draw(**SHAPES), normal(7, 2, 3), jnp.array([0, 0, 0, 1, 2, 0.5, 3])
    each = np.asarray(jax.vmap(lambda s: ravel_pytree(s)[0])(scores(params, xs)))
    each = each - centre * weights @ each / weights.sum()
    expected = each.T @ (weights[:, None] * each)
    batches, options = [(xs, weights)], {"micro_batch_size": 3} if split == "micro-batches" else {}
    if split == "batches":
        batches = [(xs[:4], weights[:4]), (xs[4:], weights[4:])]
    assert_close(kt.ggn(weighted(centre), params, batches, **options).to_dense(), expected)
    for fit in (kt.kfac, kt.ekfac):
        found = fit(weighted(centre), params, batches, mode="exact", **options).diagonal()
        assert_close(found["a"], expected[0, 0])


@pytest.mark.slow
@pytest.mark.parametrize("centre", [False, True])
@pytest.mark.parametrize("sharing", ["expand", "reduce"])
def test_whole_weights_are_repeated_samples(centre, sharing):
    params, xs, counts = draw(**SHAPES), normal(4, 2, 3), np.array([3, 0, 1, 2])
    plain = lambda p, xs: kt.log_density(jax.vmap(log_psi, (None, 0))(p, xs), centre=centre).sum()
    assert_close(
        kt.kfac(weighted(centre), params, [(xs, counts / 6)], sharing=sharing).to_dense(),
        kt.kfac(plain, params, [xs.repeat(counts, 0)], sharing=sharing).to_dense(),
    )


@pytest.mark.slow
@pytest.mark.eight_devices
@pytest.mark.parametrize("rule", ["natural", "spring"])
@pytest.mark.parametrize("pools", [False, True])
def test_weights_of_all_devices_add_up(rule, pools):
    def loss(p, batch, total):
        log_p = jax.vmap(log_psi, (None, 0))(p, batch[0])
        weights = batch[1] / total(batch[1].sum()) if pools else batch[1]
        value = (weights * batch[0][:, 0, 0]) @ kt.log_density(log_p, centre=True, weights=weights)
        return total(value) if pools else value

    def step(params, batch, total=lambda a: a, **options):
        own = lambda p, batch: loss(p, batch, total)
        opt = kt.Optimizer(own, rule=rule, learning_rate=0.1, damping=0.1, **options)
        return opt.step(params, opt.init(params, batch, key=jax.random.key(0)), batch)[0]

    params, batch = draw(**SHAPES), (normal(8, 2, 3), jnp.arange(8.0) / 10)
    spread = jax.shard_map(
        lambda *args: step(*args, lambda a: jax.lax.psum(a, "d"), axis_name="d", mode="exact"),
        mesh=jax.sharding.Mesh(jax.devices()[:2], ("d",)),
        in_specs=(P(), P("d")),
        out_specs=P(),
    )
    assert_close(jax.jit(spread)(params, batch), step(params, batch, mode="exact"))


def test_negative_weights_are_never_used():
    params, batch = draw(**SHAPES), (normal(2, 2, 3), jnp.array([1.0, -1.0]))
    with pytest.raises(ValueError, match=r"test_samples.py:\d+.*negative"):
        weighted(False)(params, batch)
    with pytest.raises(ValueError, match="not finite"):
        kt.kfac(weighted(False), params, [batch])
