"""The optimizer and `explain` take the user's function with the arguments that it has."""

import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import kfac_tags as kt
from tests.reference import assert_close, draw, normal

pytestmark = pytest.mark.usefixtures("x64")
KEY = jax.random.key(0)
NEWTON = {"learning_rate": 1.0, "momentum": 0.0, "damping": 0.0, "mode": "exact"}


def problem():
    return draw(w=(3, 2)), normal(8, 3), normal(8, 2, seed=2)


def test_further_arguments_reach_the_loss():
    def loss(p, x, y, key, *, scale, columns, name="", train=False):
        noise = jax.random.normal(key, (8, columns)) if train and name == "noisy" else 0
        return ((x @ p["w"] - scale * y - noise) ** 2).mean()

    params, x, y = problem()
    opt, keywords = kt.Optimizer(loss, **NEWTON), {"columns": 2, "name": "noisy", "train": True}
    state = opt.init(params, x, y, key=KEY, scale=1.0, **keywords)
    for scale in (2.0, 3.0):
        found = opt.step(params, state, x, y, KEY, scale=scale, **keywords)[0]
        assert_close(found["w"], np.linalg.lstsq(x, scale * y + jax.random.normal(KEY, (8, 2)))[0])
    assert opt._compiled._cache_size() == 1

    report = kt.explain(loss, params, x, y, key=KEY, scale=1.0, columns=2, strict=True)
    assert [entry.factors for entry in report.entries] == ["3x3 * 2x2"]
    fault = kt.find_non_finite(loss, params, x * np.nan, y, KEY, scale=1.0, columns=2)
    assert fault.what == "input"
    with pytest.raises(TypeError, match=r"'colums'.*options are known"):
        kt.explain(loss, params, x, y, KEY, scale=1.0, colums=2)


def test_further_arguments_are_cut_into_micro_batches():
    params, x, y = problem()
    loss = lambda p, x, *, y: ((x @ p["w"] - y) ** 2).mean()
    opt = kt.Optimizer(loss, micro_batch_size=3, **NEWTON)
    found = opt.step(params, opt.init(params, x, y=y, key=KEY), x, y=y)[0]
    assert_close(found["w"], np.linalg.lstsq(x, y)[0])


def test_batch_may_still_be_a_keyword_and_may_be_missing():
    params, x, y = problem()
    loss = lambda p, b: ((b @ p["w"] - y) ** 2).mean()
    for function, keywords in ((loss, {"batch": x}), (lambda p: loss(p, x), {})):
        opt = kt.Optimizer(function, **NEWTON)
        state = opt.init(params=params, key=KEY, **keywords)
        found = opt.step(params=params, state=state, **keywords)[0]
        assert_close(found["w"], np.linalg.lstsq(x, y)[0])
        assert not kt.explain(function, params=params, **keywords).fallbacks


class Scaled(eqx.Module):
    weight: jax.Array
    gain: float
    width: int


def test_equinox_module_keeps_all_that_is_no_array():
    params, x, y = problem()
    loss = lambda m, x, y: ((m.gain * x[:, : m.width] @ m.weight - y) ** 2).mean()
    model, opt = Scaled(params["w"], 2.0, 3), kt.Optimizer(loss, **NEWTON)
    model = opt.step(model, opt.init(model, x, y, key=KEY), x, y)[0]
    assert_close(model.weight, np.linalg.lstsq(2 * x, y)[0])
    assert (type(model.gain), model.gain, type(model.width)) == (float, 2.0, int)


def test_equinox_module_of_arrays_and_numbers_has_the_state_of_its_arrays():
    (params, x, y), loss = problem(), lambda m, x: ((m.gain * x @ m.weight - y) ** 2).mean()
    models = Scaled(params["w"], 2.0, 3), Scaled(params["w"], jnp.array(2.0), jnp.array(3))
    assert_close(*(kt.Optimizer(loss).init(model, x, key=KEY) for model in models))


@pytest.mark.slow
def test_equinox_module_with_functions_in_both_optimizers():
    _, x, y = problem()
    layers = [eqx.nn.MLP(3, 2, 4, 1, key=KEY), eqx.nn.Dropout(0.1, inference=True)]
    model, loss = eqx.nn.Sequential(layers), lambda m, b: optax.l2_loss(jax.vmap(m)(b), y).mean()
    settings = {"damping": 0.1, "mode": "exact", "strict": True}
    opt = kt.Optimizer(loss, learning_rate=1.0, momentum=0.0, **settings)
    stepped = opt.step(model, opt.init(model, x, key=KEY), x)[0]
    tx = optax.chain(kt.scale_by_kfac(loss, x, key=KEY, **settings), optax.scale(-1))
    updates, _ = tx.update(eqx.filter_grad(loss)(model, x), tx.init(model), model, batch=x)
    assert eqx.tree_equal(stepped, eqx.apply_updates(model, updates), atol=1e-9)
    assert loss(stepped, x) < loss(model, x)
    assert len(kt.explain(loss, model, x).entries) == 4


class Named(nnx.Module):
    def __init__(self):
        self.weight, self.name = nnx.Param(problem()[0]["w"]), nnx.Variable("linear")
        self.calls = nnx.Variable(jnp.zeros((), int))


def test_nnx_state_with_a_string():
    (_, x, y), (graph, params) = problem(), nnx.split(Named())
    opt = kt.Optimizer(lambda p: ((x @ nnx.merge(graph, p).weight[...] - y) ** 2).mean(), **NEWTON)
    model = nnx.merge(graph, opt.step(params, opt.init(params, key=KEY))[0])
    assert_close(model.weight[...], np.linalg.lstsq(x, y)[0])
    assert model.name.get_value() == "linear"


def test_change_of_an_nnx_variable_that_is_not_returned_is_reported():
    def loss(model, x):
        model.calls[...] += 1
        return ((x @ model.weight[...]) ** 2).mean(), model.calls

    x = problem()[1]
    kt.Optimizer(loss, has_aux=True).init(Named(), x, key=KEY)
    with pytest.raises(ValueError, match=r"calls.*has_aux"):
        kt.Optimizer(lambda *args: loss(*args)[0]).init(Named(), x, key=KEY)


def test_data_that_is_no_array_is_not_compiled_in():
    params, x, _ = problem()
    opt = kt.Optimizer(lambda p, b: ((b["x"] @ p["w"]) ** 2).mean())
    with pytest.raises(TypeError, match=r"test_arguments\.py:\d+ is a UserDict, not an array"):
        opt.init(params, collections.UserDict(x=x), key=KEY)
