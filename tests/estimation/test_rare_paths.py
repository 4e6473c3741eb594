"""Splits and spellings that few losses need, each against a dense reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import kfac_tags as kt
from tests.reference import assert_close, gauss_newton, normal

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]
KEY = jax.random.key(0)


def test_a_loss_that_fits_only_one_micro_batch_gets_independent_parts():
    w, x = normal(3), normal(8, 3)
    fixed = lambda w, x: ((x.reshape(2, 3) @ w) ** 2).mean()
    found = kt.ggn(fixed, w, [x], micro_batch_size=2, independent_parts=True).to_dense()
    assert_close(found, 2 * x.T @ x / 8)


def test_the_aux_of_independent_parts_is_joined_or_averaged():
    def loss(w, x):
        out = x @ w - (x @ w).mean()
        return (out**2).mean(), {"each": out, "mean": x.mean(), "size": jnp.int32(len(x))}

    w, x = normal(3), normal(8, 3)
    opt = kt.Optimizer(loss, has_aux=True, micro_batch_size=3, independent_parts=True)
    aux = opt.step(w, opt.init(w, x, key=KEY), x)[2].aux
    each = np.concatenate([a - a.mean() for a in np.split(np.asarray(x @ w), [3, 6])])
    assert_close(aux, {"each": each, "mean": x.mean(), "size": 2})


def automatic_mesh():
    return jax.make_mesh((8,), ("data",), (jax.sharding.AxisType.Auto,))


def product_on_devices(operator, over_devices):
    """Its product with `w` on two batches of a masked loss, and that of their masked mean."""
    w, x, mask = normal(3), normal(32, 3), (np.arange(32) % 5 > np.arange(32) // 16) * 1.0

    def loss(w, x, mask):
        return over_devices((mask * (x @ w) ** 2).sum(), mask.sum())

    def product(w, batches):
        return operator(loss, w, batches, axis_name="data") @ w

    mapped = jax.shard_map(product, mesh=automatic_mesh(), in_specs=(P(), P("data")), out_specs=P())
    found = jax.jit(mapped)(w, [(x[:16], mask[:16]), (x[16:], mask[16:])])
    return found, 2 * (x.T * mask) @ x @ w / mask.sum()


@pytest.mark.eight_devices
@pytest.mark.parametrize("operator", [kt.ggn, kt.hessian])
@pytest.mark.parametrize("collective", [lax.psum, lax.pmean])
def test_a_mask_that_is_summed_over_the_devices_weighs_the_batches(collective, operator):
    mean = lambda total, count: collective(total, "data") / collective(count, "data")
    assert_close(*product_on_devices(operator, mean))


@pytest.mark.eight_devices
def test_a_mean_of_each_devices_own_masked_mean_is_refused_in_a_stream():
    mean = lambda total, count: lax.pmean(total / jnp.maximum(count, 1), "data")
    with pytest.raises(ValueError, match="sums over the devices itself, and not over the batches"):
        product_on_devices(kt.ggn, mean)


@pytest.mark.eight_devices
def test_an_inner_jit_with_shardings_keeps_its_layer():
    mesh = automatic_mesh()
    layer = jax.jit(jnp.matmul, out_shardings=NamedSharding(mesh, P("data")))
    w, x = normal(3, 2), jax.device_put(normal(8, 3), NamedSharding(mesh, P("data")))
    found = kt.kfac(lambda w, x: (layer(x, w) ** 2).mean(), w, [x], mode="exact", strict=True)
    assert_close(found.to_dense(), np.kron(np.asarray(x).T @ np.asarray(x) / 8, np.eye(2)))


def test_a_convolution_has_exact_products_with_many_vectors_at_once():
    w, x = normal(2, 1, 3), normal(4, 1, 6)
    model = lambda w, x: jnp.tanh(lax.conv(x, w, (1,), "SAME"))
    expected = gauss_newton(lambda w: model(w, x), lambda a: (a**2).mean(), w)
    loss = lambda w, x: kt.squared_error(model(w, x), 0.0).mean()
    assert_close(kt.ggn(loss, w, [x]).to_dense(), expected)


def test_each_value_of_several_losses_is_one_observation():
    w, x, z = normal(3), normal(6, 3), normal(2, 3, seed=1)
    loss = lambda w, x, z: kt.squared_error(x @ w, 1.0).mean() + kt.squared_error(z @ w, 1.0).sum()
    posterior = kt.laplace(loss, w, [(x, z)], prior_precision=2.0)
    found = posterior.covariance(lambda w, x: x @ w, np.eye(3))
    assert_close(found, np.linalg.inv(x.T @ x + z.T @ z + 2 * np.eye(3)))


@pytest.mark.eight_devices
def test_a_tuned_step_on_a_penalty_is_the_same_if_the_loss_averages_the_devices():
    w, x = normal(3), normal(16, 3)
    loss = lambda w, x: kt.squared_error(x @ w, 1.0).mean() + 5 * (w**2).sum()
    one = kt.Optimizer(loss, mode="exact")
    many = kt.Optimizer(lambda *a: lax.pmean(loss(*a), "data"), mode="exact", axis_name="data")
    specs = {"in_specs": (P(), P(), P("data")), "out_specs": P()}
    step = jax.jit(jax.shard_map(many.step, mesh=automatic_mesh(), **specs))
    expected = one.step(w, one.init(w, x, key=KEY), x)[0]
    assert_close(step(w, many.init(w, x, key=KEY), x)[0], expected, 1e-6)
