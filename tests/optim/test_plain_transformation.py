"""`kt.orthogonal` works wherever `optax.adamw` does."""

import functools
import gc
import weakref

import equinox as eqx
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import kfac_tags as kt
from tests.optim.formula import DECAY, RATE, SETTINGS, loss, model, problem, textbook, trained
from tests.reference import assert_close, draw, normal

KEY = jax.random.key(0)
NAMES = ("b", "head", "scale", "v", "w")


def orthogonal(learning_rate=RATE, function=loss, **options):
    params, xs = jax.eval_shape(problem)
    fixed = {"learning_rate": learning_rate, "decoupled_decay": DECAY, **SETTINGS}
    return kt.orthogonal(function, params, xs.update(shape=(1, 3)), **fixed, **options)


@functools.cache
def expected():
    with jax.enable_x64():
        return trained(textbook(), *problem())[0]


def wrapped(make, wrapper, chosen):
    """The factory `make(learning_rate)`, inside one more wrapper."""
    # A mask that is a function also serves inside another mask.
    of = lambda yes, no: (
        lambda p: jax.tree.map_with_path(lambda path, _: yes if path[0].key in chosen else no, p)
    )
    wrap = {
        "chain": lambda tx: optax.chain(optax.clip(0.1), tx, optax.scale(0.5)),
        "masked": lambda tx: optax.masked(tx, of(True, False)),
        "multi_transform": lambda tx: optax.multi_transform(
            {"ours": tx, "sgd": optax.sgd(0.1)}, of("ours", "sgd")
        ),
        "both groups": lambda tx: optax.multi_transform({1: tx, 2: tx}, of(1, 2)),
        "MultiSteps": lambda tx: optax.MultiSteps(tx, 2, accumulator_dtype=float),
        "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 1),
        "jit": lambda tx: optax.GradientTransformation(jax.jit(tx.init), jax.jit(tx.update)),
    }
    if wrapper == "inject_hyperparams":
        return lambda learning_rate: optax.inject_hyperparams(make)(learning_rate=learning_rate)
    return lambda learning_rate: wrap[wrapper](make(learning_rate))


WRAPPERS = ["chain", "masked", "multi_transform", "both groups", "jit"]
WRAPPERS += ["MultiSteps", "apply_if_finite", "inject_hyperparams"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(hypothesis.settings().max_examples))
def test_random_nestings_of_wrappers_give_the_updates_of_the_formula(seed):
    """Each wrapper is the innermost one in turn."""
    rng = np.random.default_rng(seed)
    wrappers = [WRAPPERS[seed % len(WRAPPERS)], *rng.choice(WRAPPERS, rng.integers(1, 4))]
    nesting = [(name, set(rng.choice(NAMES, 4, replace=False))) for name in wrappers]
    with jax.enable_x64():
        params, _ = problem()
        grads = {name: normal(12, *a.shape, seed=a.size) for name, a in params.items()}

        def updates(factory):
            innermost = lambda learning_rate: factory(learning_rate)
            tx = functools.reduce(lambda make, pair: wrapped(make, *pair), nesting, innermost)(RATE)
            step = lambda state, g: tx.update(g, state, params)[::-1]
            state, found = jax.lax.scan(step, tx.init(params), grads)
            if factory is orthogonal:
                assert_close(optax.tree_map_params(tx, lambda a: a, state), state, 0)
            return found

        assert_close(updates(orthogonal), updates(textbook), 1e-6)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("function", [loss, model, lambda p, x: {"y": model(p, x), "n": len(x)}])
def test_the_loss_or_only_the_model_gives_the_formula(function):
    assert_close(trained(orthogonal(function=function), *problem())[0], expected(), 1e-7)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"total_steps": 400},
        {"total_steps": 4, "frozen": "b", "weight_decay": 0.3, "rate_multipliers": {"v": 0.5}},
    ],
)
def test_updates_are_the_optimizers(settings):
    params, xs = problem()
    opt = kt.Optimizer(loss, rule="orthogonal", **settings)
    moved, state = params, opt.init(params, xs[0], key=KEY)
    for x in xs:
        moved, state, _ = opt.step(moved, state, x)
    assert_close(trained(kt.orthogonal(model, params, xs[0], **settings), params, xs)[0], moved)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_a_gradient_that_is_not_finite_gives_nan_and_leaves_the_state():
    (params, xs), tx = problem(), orthogonal(frozen="scale")
    state = trained(tx, params, xs[:1])[1]
    updates, kept = tx.update(params | {"b": params["b"].at[0].set(jnp.inf)}, state, params)
    assert not updates.pop("scale").any()
    assert all(np.isnan(a).all() for a in updates.values())
    assert_close(kept, state, 0)
    spoiled = [*xs[:2], xs[0] * jnp.nan, *xs[2:]]
    assert_close(
        trained(optax.apply_if_finite(orthogonal(), 1), params, spoiled)[0], expected(), 1e-7
    )


@pytest.mark.usefixtures("x64")
def test_injected_hyperparameters_change_without_a_new_trace():
    (params, xs), traces = problem(), []
    counted = lambda p, x: traces.append(1) or loss(p, x)
    make = optax.inject_hyperparams(kt.orthogonal, ("function",))
    tx = make(counted, params, xs[0], total_steps=9, learning_rate=0.1, frozen="b")
    grads, state = jax.grad(loss)(params, xs[0]), tx.init(params)
    plain = kt.orthogonal(loss, params, xs[0], total_steps=9, learning_rate=0.1, frozen="b")
    first = tx.update(grads, state, params)[0]
    assert_close(first, plain.update(grads, plain.init(params), params)[0], 1e-6)
    state.hyperparams["learning_rate"] *= 0.5
    assert_close(tx.update(grads, state, params)[0], jax.tree.map(lambda a: a / 2, first), 1e-6)
    assert len(traces) == 1


@pytest.mark.slow
def test_neither_the_function_nor_the_arguments_are_kept():
    params, xs = problem()
    function, x = lambda p, x: loss(p, x), xs[0]
    alive = [weakref.ref(a) for a in (function, x)]
    tx = kt.orthogonal(function, params, x)
    del x
    gc.collect()
    assert alive[1]() is None
    tx.update(params, tx.init(params), params)
    del tx, function
    gc.collect()
    assert alive[0]() is None


def test_tree_map_params_finds_the_moments():
    (params, _), tx = problem(), orthogonal()
    state, names = tx.init(params), {name: name for name in NAMES}
    marked = optax.tree_map_params(
        tx, lambda _, name: name, state, names, transform_non_params=lambda _: "other"
    )
    assert marked.first_moments == names
    assert marked.roots == jax.tree.map(lambda _: "other", state.roots)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_each_member_of_a_vmapped_ensemble_takes_its_own_steps():
    (params, xs), tx = problem(), orthogonal()
    members = jax.tree.map(lambda a: jnp.stack([a, 2 * a]), params)
    batches = jnp.stack([xs, xs * jnp.nan])
    found = jax.vmap(lambda p, xs: trained(tx, p, xs)[0])(members, batches)
    assert_close(jax.tree.map(lambda a: a[0], found), expected(), 1e-7)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.eight_devices
@pytest.mark.parametrize("axis_name", [None, "data"])
@pytest.mark.parametrize("style", ["pmap", "shard_map"])
def test_devices_that_split_the_batch_change_nothing(style, axis_name):
    (params, xs), tx = problem(), orthogonal(axis_name=axis_name)

    def train(params, xs):
        def step(carry, x):
            pooled = lambda p: jax.lax.pmean(loss(p, x), "data")
            grads = jax.grad(pooled)(carry[0])
            grads = jax.lax.pmean(grads, "data") if style == "pmap" else grads
            updates, state = tx.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (params, tx.init(params)), xs)[0][0]

    if style == "pmap":
        found = jax.pmap(train, "data", in_axes=(None, 1))(params, xs.reshape(5, 8, 2, 3))
        found = jax.tree.map(lambda a: np.asarray(a)[3], found)
    else:
        mesh = jax.make_mesh((8,), ("data",), (AxisType.Auto,))
        specs = P(), P(None, "data")
        found = jax.jit(jax.shard_map(train, mesh=mesh, in_specs=specs, out_specs=P()))(params, xs)
    assert_close(found, expected(), 1e-7)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.eight_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_partitioned_parameters_keep_their_shardings(kind):
    (params, xs), mesh = problem(), jax.make_mesh((4, 2), ("model", "data"), (kind, kind))
    specs = dict.fromkeys(NAMES, P()) | {"v": P(None, "model")}
    shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
    placed = jax.device_put(params, shardings)
    tx = kt.orthogonal(
        lambda p, x: loss(p, x),
        params,
        xs[0],
        learning_rate=RATE,
        decoupled_decay=DECAY,
        **SETTINGS,
    )
    state = tx.init(placed)
    for x in xs:
        grads = jax.device_put(jax.grad(loss)(jax.device_get(placed), x), shardings)
        updates, state = jax.jit(tx.update)(grads, state, placed)
        placed = optax.apply_updates(placed, updates)
    for tree in (updates, state.first_moments):
        assert tree["v"].sharding.is_equivalent_to(shardings["v"], 2)
    assert_close(placed, expected(), 1e-7)


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x):
        start = linen.with_partitioning(linen.initializers.lecun_normal(), (None, "model"))
        x = linen.BatchNorm(use_running_average=True)(linen.Dense(5, kernel_init=start)(x))
        return linen.Dense(2)(jnp.tanh(x))


@pytest.mark.slow
def test_train_state_takes_boxed_parameters_from_beside_the_batch_statistics():
    x, net = np.float32(normal(16, 3)), Linen()
    variables = net.init(KEY, x)
    tx = kt.orthogonal(net.apply, variables, x, total_steps=50)
    state = TrainState.create(apply_fn=net.apply, params=variables["params"], tx=tx)
    specs = linen.get_partition_spec(state.opt_state)
    assert specs.first_moments["Dense_0"]["kernel"] == P(None, "model")

    own = lambda p: ((net.apply(variables | {"params": p}, x) - x[:, :2]) ** 2).mean()
    grads, opt = jax.grad(own)(state.params), kt.Optimizer(own, total_steps=50)
    moved = opt.step(state.params, opt.init(state.params, key=KEY))[0]
    assert_close(jax.jit(lambda s: s.apply_gradients(grads=grads))(state).params, moved, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [(), "layers/0/bias"])
def test_nnx_optimizer_trains_the_variables_that_it_chooses(frozen):
    rngs, x = nnx.Rngs(0), np.float32(normal(16, 3))
    layers = nnx.Linear(3, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.01, rngs=rngs)
    net = nnx.Sequential(*layers, jnp.tanh, nnx.Linear(8, 2, rngs=rngs))
    tx = kt.orthogonal(lambda net, x: net(x), net, x, total_steps=100, frozen=frozen)
    optimizer = nnx.Optimizer(net, tx, wrt=nnx.Param)

    @nnx.jit
    def step(net, optimizer):
        value, grads = nnx.value_and_grad(lambda net: ((net(x) - x[:, :2]) ** 2).mean())(net)
        optimizer.update(net, grads)
        return value

    values = [step(net, optimizer) for _ in range(100)]
    assert min(values) < values[0] / 50
    assert len(optimizer.opt_state.roots) == 1
    assert layers[0].bias[...].any() != bool(frozen)


@pytest.mark.slow
def test_equinox_model_with_leaves_that_are_no_arrays():
    net, x = eqx.nn.MLP(3, 2, 8, 1, key=KEY), np.float32(normal(16, 3))
    own = lambda net, x: ((jax.vmap(net)(x) - x[:, :2]) ** 2).mean()
    tx, arrays = kt.orthogonal(own, net, x, total_steps=9), eqx.filter(net, eqx.is_array)
    updates, _ = tx.update(eqx.filter_grad(own)(net, x), tx.init(arrays), net)
    opt = kt.Optimizer(own, total_steps=9)
    moved = eqx.filter(opt.step(net, opt.init(net, x, key=KEY), x)[0], eqx.is_array)
    assert_close(eqx.apply_updates(arrays, updates), moved, 1e-5)


def test_a_matrix_that_the_model_does_not_use_is_reported():
    params, xs = problem()
    params |= draw(critic=(3, 3), log_std=(2,))
    with pytest.warns(kt.FallbackWarning, match=r"does not use params\['critic'\], which"):
        kt.orthogonal(model, params, xs[0]).init(params)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: orthogonal().init(p | {"w": p["v"]}), r"has the shape \(5, 4\), and was traced"),
        (lambda p: orthogonal().init(p | {"new": p["v"]}), "is not among those that were traced"),
        (lambda p: orthogonal().update(p, orthogonal().init(p)), "needs the parameters"),
        (lambda p: orthogonal().update(p, orthogonal(frozen="v").init(p), p), "adopt"),
        (lambda p: orthogonal().update(p, orthogonal(frozen="scale").init(p), p), "adopt"),
        (lambda p: orthogonal(frozen=NAMES).init(p), "no parameter to train"),
        (lambda p: orthogonal(b1=0.9), "takes no keyword 'b1'"),
        (lambda p: orthogonal(no_decay="bias"), "names no parameter"),
        (lambda p: orthogonal(total_steps=0), "whole number"),
        (lambda p: kt.orthogonal(1e-3, p), "not a function"),
        (lambda p: orthogonal(function=lambda p, x: model(p, x).argmax()), "floating-point"),
        (lambda p: kt.orthogonal(lambda q: q[0]["w"] + q[1]["w"], [p, p]).init(p), "fit both"),
    ],
)
def test_bad_input_names_the_cause_and_the_line(call, message):
    with pytest.raises((TypeError, ValueError), match=message) as error:
        call(problem()[0])
    assert "test_plain_transformation.py" in str(error.value)
