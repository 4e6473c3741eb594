import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import kfac_tags as kt
from kfac_tags import tracer
from tests.reference import assert_close, draw, normal

pytestmark = pytest.mark.usefixtures("x64")
SHAPES = {"w": (3, 3), "b": (3,), "v": (3, 2)}
OFFSET = np.array([0.1, -0.2, 0.3])


def layer(x, w, b, keep=True):
    y = x @ w + b
    tagged = kt.register_dense(y, x, w, b)
    return jnp.tanh(tagged if keep else y)


def hidden(p, x, wrap=lambda f: f, keep=True):
    return wrap(lambda x, w, b: layer(x, w, b, keep))(x, p["w"], p["b"])


def in_cond(f):
    return lambda *args: lax.cond(args[0].sum() < 1e9, f, lambda x, *_: x, *args)


def in_custom_jvp(f):
    wrapped = jax.custom_jvp(f)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return wrapped


WRAPS = {
    "plain": lambda f: f,
    "jit": lambda f: jax.jit(jax.jit(f)),
    "checkpoint": lambda f: jax.checkpoint(jax.jit(jax.checkpoint(f))),
    "vmap": lambda f: jax.vmap(f, (0, None, None)),
    "cond": in_cond,
    "custom_jvp": in_custom_jvp,
    "scan": lambda f: lambda x, w, b: lax.map(lambda row: jax.checkpoint(f)(row, w, b), x),
}


def outputs(p, batch):
    """The inputs of the two losses of `model`, without tags."""
    noise = jax.random.normal(batch["key"], (3,))
    h = jnp.tanh((batch["x"] * 2.0 + OFFSET + noise) @ p["w"] + p["b"])
    return (h @ p["v"],), (h,)


def model(p, batch, wrap=lambda f: f, keep=True):
    """Literals, a constant, a key, integers, two losses and a layer after the last of them."""
    noise = jax.random.normal(batch["key"], (3,))
    h = hidden(p, batch["x"] * 2.0 + OFFSET + noise, wrap, keep)
    kt.register_softmax_cross_entropy_loss(h @ p["v"], batch["y"], weight=3.0)
    jax.jit(lambda h: kt.register_normal_predictive_distribution(h, batch["x"], 4.0) and None)(h)
    return kt.register_dense(h @ p["v"], h, p["v"]).sum()


def total(p, batch):
    (logits,), (h,) = outputs(p, batch)
    first = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    return 3 * first.sum() - jax.scipy.stats.norm.logpdf(batch["x"], h, 2.0).sum()


def problem():
    batch = {"x": normal(4, 3), "y": jnp.array([0, 1, 1, 0]), "key": jax.random.key(0)}
    return draw(**SHAPES), batch, draw(7, **SHAPES), ((normal(4, 2),), (normal(4, 3, seed=3),))


def hessian_times(f, params, tangent):
    hessian = jax.jit(jax.hessian(f))(params)
    return {
        a: sum(jnp.tensordot(hessian[a][b], t, t.ndim) for b, t in tangent.items()) for a in params
    }


@pytest.mark.parametrize("name", WRAPS)
@pytest.mark.parametrize("index", [0, 1])
def test_products_equal_plain_jax(name, index):
    params, batch, tangent, cotangents = problem()
    args = (batch, params) if index else (params, batch)
    f = lambda *args: model(args[index], args[1 - index], WRAPS[name])
    plain = lambda p: outputs(p, batch)

    @jax.jit
    def products(args):
        losses, vjp = tracer.trace_losses_matrix_vector_vjp(f, index)(*args)
        pushed = tracer.trace_losses_matrix_vector_jvp(f, index)(args, tangent)[1]
        hvp = tracer.trace_losses_matrix_vector_hvp(f, params_index=index)(args, tangent)
        return losses, vjp(cotangents), pushed, hvp

    losses, pulled, pushed, hvp = products(args)
    assert_close(sum(loss.evaluate(None).sum() for loss in losses), total(params, batch))
    assert_close(pulled, jax.vjp(plain, params)[1](cotangents))
    assert_close(pushed, jax.jvp(plain, (params,), (tangent,))[1])
    assert_close(hvp, hessian_times(lambda p: total(p, batch), params, tangent))


@pytest.mark.parametrize("name", WRAPS)
@pytest.mark.parametrize("keep", [True, False])
def test_estimator_vjp_finds_each_layer(name, keep):
    params, batch, _, cotangents = problem()
    f = lambda p, batch: model(p, batch, WRAPS[name], keep)
    layers, losses = tracer.extract_tags(jax.make_jaxpr(f)(params, batch).jaxpr)
    assert [isinstance(eqn.primitive, kt.LayerTag) for eqn in layers] == [True, True]
    assert [isinstance(eqn.primitive, kt.LossTag) for eqn in losses] == [True, True]

    first, last = tracer.trace_estimator_vjp(f)((params, batch))[1](cotangents)
    x = batch["x"] * 2.0 + OFFSET + jax.random.normal(batch["key"], (3,))
    y = x @ params["w"] + params["b"]
    (dy,) = jax.vjp(lambda y: ((jnp.tanh(y) @ params["v"],), (jnp.tanh(y),)), y)[1](cotangents)
    if name == "scan":  # one entry for each iteration
        first["params"] = tuple(a[0] for a in first["params"])
        first["params_tangent"] = tuple(a.sum(0) for a in first["params_tangent"])
    expected = {
        "inputs": (x,),
        "outputs": (y,),
        "params": (params["w"], params["b"]),
        "inputs_tangent": (dy @ params["w"].T,),
        "outputs_tangent": (dy,),
        "params_tangent": (x.T @ dy, dy.sum(0)),
    }
    assert_close(first, expected)
    assert not last["outputs_tangent"][0].any()


def test_layers_that_share_an_input_or_a_weight_report_their_own_tangents():
    def f(p, x):
        flipped = p["w"].T.T
        a = kt.register_dense(x @ flipped, x, p["w"])
        b = kt.register_dense(x @ p["u"], x, p["u"])
        c = kt.register_dense(a @ flipped, a, p["w"])
        return kt.register_squared_error_loss(2 * b + c + x)

    p, x, t = draw(w=(3, 3), u=(3, 3)), normal(4, 3), normal(4, 3, seed=5)
    layers = tracer.trace_estimator_vjp(f)((p, x))[1](((t,),))
    own = [(x, p["w"], t @ p["w"].T), (x, p["u"], 2 * t), (x @ p["w"], p["w"], t)]
    for found, (x, w, dy) in zip(layers, own, strict=True):
        assert_close((*found["inputs_tangent"], *found["params_tangent"]), (dy @ w.T, x.T @ dy))


def hvp_of(f, w, x):
    return tracer.trace_losses_matrix_vector_hvp(f)((w, x), jnp.ones_like(w))


@pytest.mark.parametrize("as_array", [float, jnp.asarray])
def test_loss_keeps_its_variance(as_array):
    w, x = normal(3, 2), normal(4, 3)
    wide, narrow = (
        hvp_of(
            lambda w, x, v=v: kt.register_normal_predictive_distribution(x @ w, 0.0, as_array(v)),
            w,
            x,
        )
        for v in (4.0, 0.5)
    )
    assert_close(narrow, 2 * x.T @ x @ jnp.ones_like(w))
    assert_close(8 * wide, narrow)


@pytest.mark.parametrize("tag", [kt.register_squared_error_loss, kt.squared_error])
def test_hvp_holds_targets_constant(tag):
    w, x = normal(3, 2), normal(4, 3)
    hvp = hvp_of(lambda w, x: tag(x @ w, jnp.sin(x @ w)), w, x)
    assert_close(hvp, 2 * x.T @ x @ jnp.ones_like(w))


def test_hvp_is_forward_over_reverse():
    """The backward rule holds a while loop, which only forward mode can differentiate."""
    cube = jax.custom_vjp(lambda x: x**3)
    square = lambda x: lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, s[1] ** 2), (0, x))[
        1
    ]
    cube.defvjp(lambda x: (x**3, x), lambda x, g: (3 * square(x) * g,))
    w = normal(3)
    assert_close(hvp_of(lambda w, _: kt.squared_error(cube(w), 0.0), w, None), 30 * w**4)


def test_loss_in_a_scan_and_in_an_untaken_branch():
    def f(w, x):
        lax.map(lambda row: kt.register_squared_error_loss(row @ w, 0.0) and None, x)
        lax.cond(x[0, 0] > 1e9, lambda: kt.normal_nll(x @ w, 0.0, w[0] ** 2).sum(), lambda: 0.0)

    w, x = normal(3, 2), normal(4, 3)
    assert_close(hvp_of(f, w, x), 2 * x.T @ x @ jnp.ones_like(w))


def test_compute_losses_inputs():
    params, batch, other, _ = problem()
    closed = jax.make_jaxpr(lambda b, p: model(p, b))(batch, params)
    f = tracer.construct_compute_losses_inputs(closed.jaxpr, closed.consts, 2, (batch, params), 1)
    (logits,), (h,) = outputs(other, batch)
    assert_close(f(other), ((logits, batch["y"]), (h, batch["x"])))


def test_estimator_vjp_traces_and_runs_once_in_a_jitted_loop():
    traces, runs = [], []

    def f(w, x):
        traces.append(1)
        y = kt.register_dense(x @ w, x, w)
        jax.debug.callback(lambda _: runs.append(1), y)
        return kt.register_squared_error_loss(y, jnp.ones_like(y))

    estimator_vjp, w, x = tracer.trace_estimator_vjp(f), normal(3, 2), normal(4, 3)

    def step(w, _):
        (loss,), vjp = estimator_vjp((w, x))
        vjp(((loss.targets,),))
        return w - 0.1 * vjp(((loss.inputs[0] - loss.targets,),))[0]["params_tangent"][0], None

    result = jax.jit(lambda w: lax.scan(step, step(w, None)[0], length=2)[0])(w)
    for _ in range(3):
        w = w - 0.1 * x.T @ (x @ w - 1)
    assert_close(result, w)
    jax.effects_barrier()
    assert (len(traces), len(runs)) == (1, 3)


def test_auto_register_tags_gives_the_tracer_its_layers():
    def f(x, p):
        h = jax.jit(lambda x: (x @ p["w"] + p["b"]) * p["s"] + p["t"])(x)
        return kt.squared_error(kt.register_dense(h @ p["v"], h, p["v"]), 0.0).sum()

    p, x, t = draw(s=(3,), t=(3,), **SHAPES), normal(4, 3), normal(4, 2)
    tagged = kt.auto_register_tags(f, (x, p), params_index=1)
    assert_close(jax.value_and_grad(tagged, 1)(x, p), jax.value_and_grad(f, 1)(x, p))
    layers = tracer.trace_estimator_vjp(tagged, 1)((x, p))[1](((t,),))
    (grads,) = jax.vjp(lambda p: ((x @ p["w"] + p["b"]) * p["s"] + p["t"]) @ p["v"], p)[1](t)
    for found, names in zip(layers, ["wb", "st", "v"], strict=True):
        assert_close(found["params"], tuple(p[name] for name in names))
        assert_close(found["params_tangent"], tuple(grads[name] for name in names))
    both = (kt.kfac(lambda p, x, g=g: g(x, p), p, [x], mode="exact") for g in (f, tagged))
    assert_close(*(op.to_dense() for op in both))


def test_errors():
    w = normal(3)
    with pytest.raises(kt.NoLossError, match="no tagged loss"):
        tracer.trace_losses_matrix_vector_vjp(jnp.sum)(w)
    with pytest.raises(ValueError, match="a tuple for each loss"):
        tracer.trace_losses_matrix_vector_vjp(kt.register_squared_error_loss)(w)[1]((w,))
    with pytest.raises(ValueError, match="out of range"):
        tracer.trace_losses_matrix_vector_vjp(kt.register_squared_error_loss, 1)(w)
    looped = lambda w: lax.while_loop(lambda a: a[0] < 0, lambda a: kt.squared_error(a, 0.0), w)
    with pytest.raises(ValueError, match="inside `while`"):
        tracer.trace_losses_matrix_vector_vjp(looped)(w)
