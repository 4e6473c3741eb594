"""Both optimizers with fixed settings, against the formulas."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import kfac_tags as kt
from tests.reference import assert_close, draw, normal

pytestmark = pytest.mark.usefixtures("x64")
KEY = jax.random.key(0)
FIXED = {"learning_rate": 0.1, "momentum": 0.5, "damping": 0.01}
MIX = np.array([[1.0, 0.5], [0, 2]])


def loss(p, x):
    return kt.squared_error((x @ p["w"] + p["b"]) @ MIX, 1.0).sum(1).mean()


def problem():
    return draw(w=(3, 2), b=(2,)), normal(6, 8, 3)


def joined(p):
    return np.vstack([p["w"], p["b"]])


def textbook(params, xs, rate, momentum, damping, periods=(1, 1), constraint=np.inf, l2=0.0):
    """K-FAC for `loss`, from Martens and Grosse."""
    w, last, total, weight = joined(params), 0, 0, 0
    for t, x in enumerate(xs):
        a = np.append(x, np.ones((len(x), 1)), 1)
        gradient = 2 * a.T @ (a @ w @ MIX - 1) @ MIX.T / len(a) + l2 * w
        if t % periods[0] == 0:
            total, weight = 0.8 * total + a.T @ a / len(a), 0.8 * weight + 1
        if t % periods[1] == 0:
            left, right = total / weight, 2 * MIX @ MIX.T
            pi, root = np.sqrt(np.trace(left) / 4 / (np.trace(right) / 2)), np.sqrt(damping(t) + l2)
            left, right = left + pi * root * np.eye(4), right + root / pi * np.eye(2)
        direction = np.linalg.solve(left, gradient) @ np.linalg.inv(right)
        last = (
            momentum(t) * last
            - min(rate(t), np.sqrt(constraint / np.sum(direction * gradient))) * direction
        )
        w = w + last
    return w


def run(opt, params, xs):
    state = opt.init(params, xs[0], key=KEY)
    for x in xs:
        params, state, stats = opt.step(params, state, x)
    return params, state, stats


@pytest.mark.parametrize(
    ("periods", "constraint", "l2"), [((1, 1), None, 0.0), ((2, 3), None, 0.3), ((1, 5), 0.01, 0.0)]
)
def test_steps_follow_the_formula(periods, constraint, l2):
    params, xs = problem()
    schedules = [
        optax.linear_schedule(*ends, 4) for ends in ((0.5, 0.25), (0.0, 0.5), (1.0, 0.125))
    ]
    opt = kt.Optimizer(
        loss,
        **dict(zip(FIXED, schedules)),
        curvature_period=periods[0],
        inverse_period=periods[1],
        norm_constraint=constraint,
        weight_decay=l2,
        mode="exact",
    )
    expected = textbook(params, xs, *schedules, periods, constraint or np.inf, l2)
    assert_close(joined(run(opt, params, xs)[0]), expected, 1e-7)


def test_transformation_follows_the_formula_and_chains():
    params, xs = problem()
    kfac = kt.scale_by_kfac(loss, xs[0], damping=0.01, key=KEY, mode="exact")
    tx = optax.chain(kfac, optax.sgd(0.1, momentum=0.5))

    def step(carry, x):
        updates, state = tx.update(
            jax.grad(loss)(carry[0], x), carry[1], carry[0], batch=x, value=1
        )
        return (optax.apply_updates(carry[0], updates), state), None

    (trained, _), _ = jax.lax.scan(step, (params, tx.init(params)), xs)
    assert_close(
        joined(trained), textbook(params, xs, lambda _: 0.1, lambda _: 0.5, lambda _: 0.01)
    )
    with pytest.raises(TypeError, match="batch=batch"):
        tx.update(params, tx.init(params), params)


def test_no_decay_spares_a_parameter():
    params, xs = problem()
    params |= draw(spared=(2,), decayed=(2,))
    trained = run(
        kt.Optimizer(loss, **FIXED, weight_decay=0.09, no_decay="spared"), params, xs[:1]
    )[0]
    assert_close(trained["spared"], params["spared"])
    assert_close(trained["decayed"], params["decayed"] * (1 - 0.1 * 0.09 / (0.01 + 0.09)))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, FIXED])
def test_step_is_traced_once_and_scans(settings):
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=1)
    def counted(p, x):
        return loss(p, x), {"mean": x.mean()}

    params, xs = problem()
    opt = kt.Optimizer(counted, has_aux=True, **settings)
    looped, _, stats = run(opt, params, xs)
    assert_close(stats.aux, {"mean": xs[-1].mean()})

    def step(carry, x):
        *carry, stats = opt.step(*carry, x)
        return carry, stats.loss

    (scanned, _), losses = jax.lax.scan(step, [params, opt.init(params, xs[0], key=KEY)], xs)
    assert_close(scanned, looped)
    assert_close(losses[0], loss(params, xs[0]))


@pytest.mark.parametrize("donate", [False, True])
def test_donation_reuses_the_memory_and_changes_no_result(donate):
    params, xs = problem()
    constant = [lambda _, value=value: value for value in FIXED.values()]
    expected = textbook(params, xs[:3], *constant)
    opt = kt.Optimizer(loss, **FIXED, mode="exact", donate=donate)
    given = jax.tree.map(jnp.copy, run(opt, params, xs[:2])[:2])
    assert_close(joined(opt.step(*given, xs[2])[0]), expected)
    assert {leaf.is_deleted() for leaf in jax.tree.leaves(given) if leaf.ndim} == {donate}


@pytest.mark.parametrize("settings", [{}, FIXED])
def test_gradient_and_curvature_share_one_forward_pass(settings):
    runs = []

    def counted(p, x):
        jax.debug.callback(lambda _: runs.append(1), p["w"])
        return loss(p, x)

    params, xs = problem()
    run(kt.Optimizer(counted, **settings), params, xs[:3])
    jax.effects_barrier()
    assert len(runs) == 3


@pytest.mark.parametrize("settings", [{}, FIXED])
def test_bad_batch_changes_nothing(settings):
    params, xs = problem()
    opt = kt.Optimizer(loss, **settings)
    params, state, stats = run(opt, params, xs[:2])
    assert not stats.skipped
    for bad in (jnp.nan, jnp.inf, 1e200):
        *after, stats = opt.step(params, state, xs[2].at[0, 0].set(bad))
        assert stats.skipped
        assert_close(after, [params, state], 0)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, FIXED, FIXED | {"damping": 0.0}])
def test_singular_factors_give_no_nan(settings):
    def masked(p, batch):
        values = kt.squared_error(jax.nn.relu(batch[0] @ p["w"]) @ p["v"], 1.0)
        return (values * batch[1]).sum()

    params = jax.tree.map(jnp.float32, draw(w=(3, 4)) | {"v": jnp.zeros(4)})
    batches = [(np.ones((2, 3), "f"), np.full(2, keep, "f")) for keep in (0, 1, 1, 0)]
    trained, state, _ = run(kt.Optimizer(masked, **settings), params, batches)
    assert state.preconditioner.steps == 4
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((trained, state)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_parameters_keep_their_type_and_get_float32_curvature(dtype):
    params, xs = jax.tree.map(lambda a: a.astype(dtype), problem())
    narrow = lambda p, x: kt.squared_error(x @ p["w"] + p["b"], 1.0).mean()
    trained, state, _ = run(kt.Optimizer(narrow), params, xs)
    assert trained["w"].dtype == dtype
    assert state.preconditioner.sums.blocks["params['w']"][0].inputs.dtype == jnp.float32
    assert narrow(trained, xs) < narrow(params, xs)


def test_batch_may_change_size():
    params, xs = problem()
    batches = [xs[0], xs[1, :3]]
    constant = [lambda _, value=value: value for value in FIXED.values()]
    opt = kt.Optimizer(loss, **FIXED, mode="exact", decay=0.8, curvature_period=2)
    assert_close(joined(run(opt, params, batches)[0]), textbook(params, batches, *constant, (2, 1)))


@pytest.mark.parametrize(
    ("function", "settings", "error", "message"),
    [
        (lambda p, x: x.sum(), {}, kt.NoLossError, "no parameter to train"),
        (
            lambda p, x: (p["b"].sum(), loss(p, x)),
            {"has_aux": True},
            kt.NoLossError,
            "reaches the scalar",
        ),
        (lambda p, x: kt.squared_error(x @ p["w"], 0.0), {}, ValueError, r"shape \(8, 2\).*mean"),
        (lambda p, x: (loss(p, x), 1), {}, TypeError, "has_aux=True"),
        (lambda p, x: loss(p, x), {"has_aux": True}, TypeError, "must return a pair"),
        (loss, {"damping": -1.0}, ValueError, "at least 0"),
        (loss, {"damping": optax.constant_schedule(-1.0)}, ValueError, "at least 0"),
        (loss, {"learning_rate": float("nan")}, ValueError, "at least 0"),
        (loss, {"momentum": 1.0}, ValueError, "below 1"),
        (loss, {"inverse_period": 0}, ValueError, "whole number"),
        (loss, {"mode": "sample"}, ValueError, "'sampled', 'exact', 'empirical'"),
        (loss, {"sharing": "expanded"}, ValueError, "'expand', 'reduce'"),
        (loss, {"lr": 1.0}, TypeError, "options are known"),
        (loss, {"frozen": ["w", "b"]}, ValueError, "no parameter to train"),
    ],
)
def test_bad_input_names_the_cause_and_the_line(function, settings, error, message):
    params, xs = problem()
    with pytest.raises(error, match=rf"test_optimizer\.py:\d+.*{message}"):
        kt.Optimizer(function, **settings).init(params, xs[0], key=KEY)


def test_state_of_another_model_is_refused():
    params, xs = problem()
    opt = kt.Optimizer(loss)
    state = opt.init(draw(w=(4, 2), b=(2,)), normal(8, 4), key=KEY)
    with pytest.raises(ValueError, match=r"another model.*params\['w'\].*init"):
        opt.step(params, state, xs[0])
    with pytest.raises(ValueError, match="not made by this optimizer"):
        opt.step(params, optax.adam(1.0).init(params), xs[0])
