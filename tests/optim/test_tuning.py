"""The optimizer with no settings."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import kfac_tags as kt
from tests import models
from tests.reference import assert_close, draw, normal

PROBLEMS = [models.autoencoder, models.convnet, models.transformer]


@functools.cache
def trainer(problem, batch_size):
    """One compiled run, which takes the scales of the loss and of the inputs."""

    def run(loss_scale, input_scale):
        params, loss, data = problem(input_scale)
        opt = kt.Optimizer(lambda p, batch: loss_scale * loss(p, batch))
        trained, stats = models.train(opt, params, data, batch_size, 300)
        return loss(trained, data), stats.skipped.any()

    return jax.jit(run)


@pytest.mark.slow
@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("batch_size", [16, models.SIZE])
def test_defaults_train_at_any_scale(problem, batch_size):
    params, loss, data = problem()
    for scales in [(1.0, 1.0), (1e3, 1.0), (1e-3, 1.0), (1.0, 255.0)]:
        final, skipped = trainer(problem, batch_size)(*scales)
        assert final < loss(params, data) / 20, scales
        assert not skipped


@pytest.mark.slow
@pytest.mark.parametrize(
    "fixed",
    [
        {"learning_rate": 0.1},
        {"momentum": 0.9},
        {"momentum": 0.0},
        {"damping": 1e-3},
        {"learning_rate": 0.1, "momentum": 0.5},
    ],
)
def test_any_setting_can_be_fixed(fixed):
    params, loss, data = models.autoencoder()
    trained, stats = models.train(kt.Optimizer(loss, **fixed), params, data, 16, 300)
    assert loss(trained, data) < loss(params, data) / 20
    for name in fixed.keys() - {"learning_rate"}:
        np.testing.assert_allclose(getattr(stats, name), fixed[name], rtol=1e-6)


@pytest.mark.usefixtures("x64")
def test_fixed_learning_rate_scales_the_step_while_the_rest_is_tuned():
    """One number has the curvature `2 mean(x²)`, which is also its first damping."""
    x, w = normal(16, 1), jnp.ones((1, 1))
    loss = lambda w, x: kt.squared_error(x @ w, 0.0).mean()
    opt, curvature = kt.Optimizer(loss, learning_rate=0.01), 2 * np.mean(x**2)
    moved, _, stats = opt.step(w, opt.init(w, x, key=jax.random.key(0)), x)
    assert_close(stats.damping, curvature)
    assert_close(w - moved, 0.01 * curvature * w / (2 * curvature**0.5) ** 2)


def least_squares(noise):
    x = np.asarray(normal(256, 5)) * np.array([100, 10, 1, 1, 0.1])
    y = x @ np.arange(1.0, 6) + 3 + noise * np.asarray(normal(256, seed=3))
    loss = lambda p, batch: kt.squared_error(batch[0] @ p["w"] + p["b"], batch[1]).mean()
    return {"w": jnp.zeros(5), "b": jnp.zeros(())}, loss, (x, y), np.append(x, np.ones((256, 1)), 1)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("penalty", ["none", "untagged", "weight_decay"])
def test_full_batch_converges_to_the_closed_form(penalty):
    params, loss, data, x = least_squares(1.0)
    l2 = 0.0 if penalty == "none" else 50.0
    if penalty == "untagged":
        opt = kt.Optimizer(lambda p, b: loss(p, b) + l2 / 2 * (p["w"] @ p["w"] + p["b"] ** 2))
    else:
        opt = kt.Optimizer(loss, weight_decay=l2)
    trained, _ = models.train(opt, params, data, 256, 100)
    best = np.linalg.solve(x.T @ x / 128 + l2 * np.eye(6), x.T @ data[1] / 128)
    assert_close(np.append(trained["w"], trained["b"]), best, 1e-5)


@pytest.mark.slow
def test_noisy_batches_settle_near_the_optimum():
    params, loss, data, x = least_squares(30.0)
    trained, _ = models.train(kt.Optimizer(loss), params, data, 16, 2000)
    assert loss(trained, data) < 1.05 * np.linalg.lstsq(x, data[1])[1][0] / 256


@pytest.mark.slow
def test_loss_may_be_negative():
    x = normal(256, 3)
    y = jnp.sin(x[:, 0]) + 0.01 * normal(256, seed=4)

    def loss(p, batch):
        out = jnp.tanh(batch[0] @ p["w"] + p["b"]) @ p["v"] + p["c"]
        return kt.normal_nll(out[:, 0], batch[1], jnp.exp(out[:, 1])).mean()

    def adam(rate):
        tx = optax.adam(optax.linear_schedule(rate, 0, 500))

        def step(carry, rows):
            updates, state = tx.update(jax.grad(loss)(carry[0], (x[rows], y[rows])), carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        order = np.random.default_rng(0).integers(256, size=(500, 32))
        return loss(jax.lax.scan(step, (params, tx.init(params)), order)[0][0], (x, y))

    params = draw(w=(3, 16), b=(16,), v=(16, 2), c=(2,))
    trained, _ = models.train(kt.Optimizer(loss), params, (x, y), 32, 500)
    typical = np.median(jax.vmap(adam)(jnp.array([0.003, 0.01, 0.03, 0.1, 0.3])))
    assert loss(trained, (x, y)) < typical < 0


@pytest.mark.usefixtures("x64")
def test_step_minimises_the_exact_quadratic_approximation_along_its_direction():
    """Close to a minimum of a noisy fit, where no bound applies."""
    params, x = draw(w=(3, 2), v=(2, 2)), normal(64, 3)
    model = lambda p: jnp.tanh(x @ p["w"]) @ p["v"]
    residual = normal(64, 2, seed=5)
    jacobian = np.hstack([a.reshape(128, -1) for a in jax.jacrev(model)(params).values()])
    residual -= 0.999 * (jacobian @ np.linalg.lstsq(jacobian, residual.ravel())[0]).reshape(64, 2)
    y = model(params) + residual
    loss = lambda p, _: kt.squared_error(model(p), y).mean()
    opt = kt.Optimizer(loss, damping=0.1)
    new, *_ = opt.step(params, opt.init(params, None, key=jax.random.key(0)), None)
    step = np.concatenate([(new[name] - params[name]).ravel() for name in sorted(params)])
    gradient = -jacobian.T @ np.ravel(residual) / 64
    curvature = jacobian.T @ jacobian / 64 + 0.1 * np.eye(10)
    assert_close(-gradient @ step, step @ curvature @ step, 1e-8)


@pytest.mark.slow
def test_default_trains_through_a_kernel_that_jax_cannot_see_into():
    def on_host(f, like, *args):
        return jax.pure_callback(f, jax.ShapeDtypeStruct(like.shape, like.dtype), *args)

    squash = jax.custom_vjp(lambda x: on_host(np.tanh, x, x))
    backward = lambda y, g: np.asarray(g) * (1 - np.asarray(y) ** 2)
    squash.defvjp(lambda x: (squash(x),) * 2, lambda y, g: (on_host(backward, g, y, g),))
    x = normal(64, 3)
    loss = lambda p, x: kt.squared_error(squash(x @ p["w"]) @ p["v"], jnp.tanh(x[:, :2])).mean()
    params = draw(w=(3, 8), v=(8, 2))
    trained, _ = models.train(kt.Optimizer(loss), params, x, 32, 150)
    assert loss(trained, x) < loss(params, x) / 100
