"""`scale_by_kfac` inside the wrappers of optax and flax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import kfac_tags as kt
from tests.reference import assert_close, draw, normal

pytestmark = pytest.mark.usefixtures("x64")
KEY = jax.random.key(0)


def loss(p, batch):
    return ((jnp.tanh(batch[0] @ p["v"]) @ p["w"] - batch[1]) ** 2).mean()


def problem(rows=6):
    return draw(v=(3, 4), w=(4, 2)), (normal(rows, 3), normal(rows, 2, seed=2))


def kfac(**settings):
    return kt.scale_by_kfac(
        loss, problem()[1], key=KEY, mode="exact", **{"damping": 0.1} | settings
    )


def jitted(tx):
    return optax.GradientTransformationExtraArgs(tx.init, jax.jit(tx.update))


def solved(x, gradient, damping=0.1):
    """The damped K-FAC step of the last layer, whose output factor is the identity."""
    a = x.T @ x / len(x)
    pi = np.sqrt(np.trace(a) / len(a))
    return np.linalg.solve(a + pi * damping**0.5 * np.eye(len(a)), gradient) / (
        1 + damping**0.5 / pi
    )


def last_layer(params, batch, damping=0.1):
    return solved(jnp.tanh(batch[0] @ params["v"]), jax.grad(loss)(params, batch)["w"], damping)


def update(tx, params, batch, state=None, jit=False):
    step = lambda state, p, b: tx.update(jax.grad(loss)(p, b), state, p, batch=b, all_params=p)
    state = tx.init(params) if state is None else state
    return (jax.jit(step) if jit else step)(state, params, batch)


@pytest.mark.parametrize("jit", [False, True])
def test_multi_transform_preconditions_some_weights_and_leaves_the_rest_to_adam(jit):
    params, batch = problem()
    chain = optax.chain(kfac(), optax.scale(2.0))
    every = {"kfac": chain, "adam": optax.scale_by_adam(), "idle": kfac()}
    tx = optax.multi_transform(every, {"v": "adam", "w": "kfac"})
    updates, state = update(tx, params, batch, jit=jit)
    assert_close(updates["w"], 2 * last_layer(params, batch))
    assert_close(updates["v"], jnp.sign(jax.grad(loss)(params, batch)["v"]), 1e-4)
    assert list(state.inner_states["kfac"].inner_state[0].sums.blocks) == ["params['w']"]


def test_masks_nest():
    params, batch = problem()
    tx = optax.masked(optax.masked(kfac(), {"v": False, "w": True}), True)
    assert_close(update(tx, params, batch)[0]["w"], last_layer(params, batch))


def test_a_jit_inside_the_mask_changes_nothing():
    params, batch = problem()
    tx = optax.masked(jitted(kfac()), {"v": False, "w": True})
    assert_close(update(tx, params, batch)[0]["w"], last_layer(params, batch))


def test_a_mask_without_all_parameters_gives_the_remedy():
    params, batch = problem()
    tx = optax.masked(kfac(), {"v": False, "w": True})
    with pytest.raises(TypeError, match=r"test_wrappers\.py:\d+.*all_params=params"):
        tx.update(params, tx.init(params), params, batch=batch)


def test_a_state_that_cannot_grow_needs_example_parameters():
    (params, batch), mask = problem(), {"v": False, "w": True}
    with pytest.raises((TypeError, ValueError), match="EmptyWithoutExampleParams"):
        update(optax.apply_if_finite(optax.masked(kfac(), mask), 1), params, batch)
    inner = kfac(example_params=jax.eval_shape(lambda: params))
    tx = optax.apply_if_finite(optax.masked(inner, mask), 1)
    assert_close(update(tx, params, batch)[0]["w"], last_layer(params, batch))


def test_injected_hyperparameters_change_without_a_new_trace():
    (params, batch), traces = problem(), []
    counted = lambda p, b: traces.append(1) or loss(p, b)
    make = optax.inject_hyperparams(kt.scale_by_kfac, ("loss", "example_batch"))
    tx = make(counted, batch, key=KEY, damping=0.1, inverse_period=1, mode="exact")
    updates, state = update(tx, params, batch)
    assert_close(updates["w"], last_layer(params, batch))
    state.hyperparams["damping"], before = jnp.asarray(2.0, float), len(traces)
    assert_close(update(tx, params, batch, state)[0]["w"], last_layer(params, batch, 2.0))
    assert len(traces) == before


def test_injected_orthogonal_rule_equals_the_plain_one():
    params, batch = problem()
    settings = {"rule": "orthogonal", "momentum": 0.5, "curvature_period": 2, "key": KEY}
    make = optax.inject_hyperparams(kt.scale_by_kfac, ("loss", "example_batch", "key"))
    found, plain = (
        update(f(loss, batch, **settings), params, batch) for f in (make, kt.scale_by_kfac)
    )
    assert_close(found[0], plain[0])
    assert set(found[1].hyperparams) == {"momentum", "curvature_period", "decay"}


def test_multi_steps_takes_the_layers_factors_from_the_last_mini_batch():
    params, batch = problem(12)
    tx, state = optax.MultiSteps(kfac(), 2), None
    for i in range(2):
        updates, state = update(tx, params, tuple(a[6 * i : 6 * i + 6] for a in batch), state)
    expected = solved(jnp.tanh(batch[0][6:] @ params["v"]), jax.grad(loss)(params, batch)["w"])
    # `MultiSteps` adds up gradients in float32.
    assert_close(updates["w"], expected, 1e-5)


@pytest.mark.slow
def test_multi_steps_takes_the_gradients_factors_from_the_whole_step():
    params, batch = problem(12)
    make = lambda: kt.scale_by_kfac(loss, batch, key=KEY, rule="orthogonal")
    tx, state = optax.MultiSteps(make(), 2), None
    for i in range(2):
        updates, state = update(tx, params, tuple(a[6 * i : 6 * i + 6] for a in batch), state)
    assert_close((updates, state.inner_opt_state), update(make(), params, batch), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["natural", "orthogonal", "spring"])
def test_a_gradient_that_is_not_finite_gives_nan_and_leaves_the_state(rule):
    params, batch = problem()
    tx = kfac(rule=rule)
    state = update(tx, params, batch)[1]
    updates, kept = update(tx, params, (batch[0].at[0, 0].set(jnp.nan), batch[1]), state)
    assert all(np.isnan(a).all() for a in updates.values())
    assert_close(kept, state, 0)


def test_tree_map_params_finds_no_copy_of_the_parameters():
    params, _ = problem()
    make = lambda: optax.chain(kfac(), optax.trace(0.9))
    tx = make()
    state = tx.init(params)
    marked = optax.tree_map_params(tx, lambda _: "like", state, transform_non_params=lambda _: 0)
    assert marked == (jax.tree.map(lambda _: 0, state[0]), jax.tree.map(lambda _: "like", state[1]))
    assert_close(optax.tree_map_params(make(), lambda a: a, state), state)


def test_nnx_optimizer():
    x, y = problem()[1]
    model = nnx.Linear(3, 2, use_bias=False, param_dtype=float, rngs=nnx.Rngs(0))
    graph, before = nnx.graphdef(model), model.kernel[...]
    own = lambda p, b: optax.squared_error(nnx.merge(graph, p)(b[0]), b[1]).mean()
    scale = kt.scale_by_kfac(own, (x, y), damping=0.1, mode="exact", key=KEY)
    optimizer = nnx.Optimizer(model, optax.chain(scale, optax.sgd(1.0)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, jax.grad(own)(nnx.state(model), (x, y)), batch=(x, y))

    step(model, optimizer)
    assert_close(before - model.kernel[...], solved(x, x.T @ (x @ before - y) / len(x)))
    assert optimizer.opt_state[0].steps[...] == 1


def test_train_state_is_pointed_to_the_transformation_that_needs_no_batch():
    params, _ = problem()
    state = TrainState.create(apply_fn=None, params=params, tx=kfac())
    with pytest.raises(TypeError, match=r"test_wrappers\.py:\d+.*kfac_tags\.orthogonal"):
        state.apply_gradients(grads=params)
