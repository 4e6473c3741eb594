"""Convolutions and embeddings, against the same layers written as dense products."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive

import kfac_tags as kt
from kfac_tags.tracer.definitions import DEFINITIONS
from tests.reference import assert_close, draw, exact, indices, keep_blocks, normal, true_curvature

pytestmark = pytest.mark.usefixtures("x64")
LAST = ("NHWC", "HWIO", "NHWC")

CONVS = {
    "1d": ((2, 2, 7), (3, 2, 3), {"window_strides": (2,), "padding": "SAME"}),
    "2d": (
        (2, 5, 4, 2),
        (2, 3, 2, 3),
        {"window_strides": (2, 1), "padding": "SAME", "dimension_numbers": LAST},
    ),
    "3d": ((2, 1, 3, 3, 3), (2, 1, 2, 2, 2), {"window_strides": (1, 1, 1), "padding": "VALID"}),
    "layout": (
        (4, 2, 2, 4),
        (2, 3, 2, 2),
        {
            "window_strides": (1, 2),
            "padding": ((2, 0), (-1, 1)),
            "dimension_numbers": ("WCNH", "IOWH", "HNWC"),
        },
    ),
    "dilated": (
        (2, 2, 8),
        (3, 2, 3),
        {"window_strides": (2,), "padding": "SAME", "rhs_dilation": (2,)},
    ),
    "transposed": (
        (2, 2, 3),
        (3, 2, 3),
        {"window_strides": (1,), "padding": ((2, 1),), "lhs_dilation": (2,)},
    ),
    "grouped": (
        (2, 4, 5),
        (6, 2, 2),
        {"window_strides": (1,), "padding": "SAME", "feature_group_count": 2},
    ),
    "depthwise": (
        (2, 3, 5),
        (3, 1, 3),
        {"window_strides": (1,), "padding": "SAME", "feature_group_count": 3},
    ),
    "batch groups": (
        (4, 2, 5),
        (4, 2, 2),
        {"window_strides": (1,), "padding": "VALID", "batch_group_count": 2},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONVS)
def test_convolution_equals_a_dense_product_with_its_patches(name):
    x_shape, w_shape, arguments = CONVS[name]
    conv = functools.partial(lax.conv_general_dilated, **arguments)
    numbers = lax.conv_dimension_numbers(x_shape, w_shape, arguments.get("dimension_numbers"))
    out, feature = numbers.rhs_spec[0], numbers.out_spec[1]
    groups = arguments.get("feature_group_count", 1) * arguments.get("batch_group_count", 1)
    params, x = draw(w=w_shape, b=(w_shape[out],)), normal(*x_shape)
    head = lambda y: jnp.tanh(y).cumsum(-1)

    def convolved(p, x, tag=False):
        y = conv(x, p["w"]) + lax.broadcast_in_dim(p["b"], conv(x, p["w"]).shape, (feature,))
        y = kt.register_conv2d(y, x, p["w"], p["b"], **arguments) if tag else y
        return head(jnp.moveaxis(y, feature, -1))

    # A patch is the derivative of an output with respect to its own filter.
    matrix = lambda w: jnp.moveaxis(w, out, 0).reshape(w_shape[out], -1)
    to_filters = jax.linear_transpose(matrix, params["w"])
    jacobian = jax.jacfwd(lambda m: jnp.moveaxis(conv(x, *to_filters(m)), feature, -1))
    patches = jnp.einsum("...ooi->...oi", jacobian(matrix(params["w"])))
    patches = patches[..., :: w_shape[out] // groups, :]

    def dense(p, patches):
        y = jnp.einsum(
            "...gi,goi->...go", patches, matrix(p["w"]).reshape(groups, -1, patches.shape[-1])
        )
        return head(y.reshape(*y.shape[:-2], -1) + p["b"])

    assert_close(dense(params, patches), convolved(params, x))
    expected = exact(dense, params, patches)
    assert_close(exact(convolved, params, x), expected)
    if name in ("2d", "grouped"):
        assert_close(exact(functools.partial(convolved, tag=True), params, x), expected)


IDS = np.array([[0, 3, 3], [1, -1, 0]])
LOOKUPS = {
    "index": lambda table, ids: table[ids],
    "take": lambda table, ids: jnp.take(table.T, ids, axis=1).transpose(1, 2, 0),
    "one_hot": lambda table, ids: jax.nn.one_hot(ids % 5, 5) @ table,
    "vmap": lambda table, ids: jax.vmap(jax.vmap(lambda i: table[i]))(ids),
    "scan": lambda table, ids: lax.map(lambda row: lax.map(lambda i: table[i], row), ids),
    "scaled": lambda table, ids: (table * 2)[ids] / 2,
    "two axes": lambda table, ids: jnp.vstack([table, jnp.ones((1, 2))]).reshape(2, 3, 2)[
        ids % 5 // 3, ids % 5 % 3
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOKUPS)
def test_embedding_equals_a_dense_product_with_one_hot_rows(name):
    params, head = draw(table=(5, 2)), lambda h: jnp.tanh(h.cumsum(1).cumsum(2))
    model = lambda p, ids: head(LOOKUPS[name](p["table"], ids))
    expected = exact(lambda p, x: head(x @ p["table"]), params, np.eye(5)[IDS])
    assert_close(exact(model, params, IDS), expected)
    state = kt.Estimator(lambda p, ids: kt.squared_error(model(p, ids), 0.0).sum()).init(
        params, IDS
    )
    assert state.blocks["params['table']"][0].inputs.ndim == 2


def test_window_at_a_computed_position():
    params = draw(table=(5, 2))
    model = lambda p, start: lax.dynamic_slice_in_dim(p["table"], start, 3).sum(1)
    assert_close(exact(model, params, 1), true_curvature(model, params, 1))


@pytest.mark.parametrize("embedding", [True, False])
def test_tied_weight_keeps_the_partial_traces_of_its_two_uses(embedding):
    params = draw(table=(5, 2))
    x = IDS if embedding else normal(4, 5)
    first = (lambda w, x: w[x]) if embedding else (lambda w, x: x @ w)
    untied = lambda p, x: jnp.tanh(jnp.tanh(first(p["a"], x)) @ p["b"].T)
    both = exact(untied, {"a": params["table"], "b": params["table"]}, x)
    summed = (both[:10, :10] + both[10:, 10:]).reshape(5, 2, 5, 2)
    vocabulary, width = np.einsum("idjd->ij", summed), np.einsum("vivj->ij", summed)
    vocabulary = np.diag(np.diag(vocabulary)) if embedding else vocabulary
    tied = exact(lambda p, x: untied({"a": p["table"], "b": p["table"]}, x), params, x)
    assert_close(tied, np.kron(vocabulary, width) / np.trace(width))


@dataclasses.dataclass(frozen=True)
class Bilinear(kt.LayerKind):
    def inputs(self, x):
        return jnp.einsum("...i,...j->...ij", x, x).reshape(*x.shape[:-1], 1, -1)

    def outputs(self, y):
        return y[..., None, :]

    def weight(self, w):
        return w.reshape(1, len(w), -1).swapaxes(1, 2)


def test_own_layer_kind_around_an_opaque_kernel():
    plain = lambda x, w, b: jnp.einsum("ni,oij,nj->no", x, w, x) + b
    kernel = jax.custom_vjp(plain)
    kernel.defvjp(lambda *args: jax.vjp(plain, *args), lambda pull, g: pull(g))

    def model(p, x):
        return kt.register_layer(Bilinear(), kernel(x, p["w"], p["b"]), x, p["w"], p["b"])

    params, x = draw(w=(2, 3, 3), b=(2,)), normal(6, 3)
    assert_close(exact(model, params, x), true_curvature(model, params, x))


def test_explicit_tag_wins_over_the_matcher():
    params, x = draw(w=(3, 2), b=(2,), v=(2, 2)), normal(1, 3)

    def model(p, x):
        h = jnp.tanh(kt.register_dense(x @ p["w"], x, p["w"]) + p["b"])
        return h @ kt.register_generic(p["v"])

    expected = keep_blocks(true_curvature(model, params, x), (indices(params)["w"],))
    assert_close(exact(model, params, x), expected)


def test_factor_above_the_size_limit_is_its_diagonal():
    params, x = draw(w=(5, 2)), normal(4, 5)
    model = lambda p, x: (x @ p["w"]).sum(1)
    expected = true_curvature(model, params, x) * np.kron(np.eye(5), np.ones((2, 2)))
    assert_close(exact(model, params, x, max_factor_size=4), expected)


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("flag", [False, True])
def test_a_weight_keeps_its_block_through_a_choice_of_stop_gradient(flag, is_traced):
    def loss(w, batch):
        gated = lax.cond(batch[1] if is_traced else flag, lambda w: w, lax.stop_gradient, w)
        return ((batch[0] @ gated.T) ** 2).mean()

    w, x = normal(1, 3), normal(8, 3)
    found = kt.kfac(loss, w, [(x, np.bool_(flag))], strict=True).to_dense()
    np.testing.assert_allclose(found, flag * x.T @ x / 4, atol=1e-6)


def test_an_index_beyond_int32_is_clamped_as_the_model_clamps_it():
    loss = lambda w, i: kt.squared_error(lax.dynamic_slice_in_dim(w, i, 1), 0.0).sum()
    found = kt.kfac(loss, normal(3, 1), [np.uint32(2**32 - 1)], mode="exact").diagonal()
    np.testing.assert_allclose(found.ravel(), [0, 0, 2], atol=1e-6)


def test_a_registered_primitive_has_the_blocks_of_its_definition(monkeypatch):
    fused = Primitive("fused_layer")
    fused.def_abstract_eval(lambda x, w, b, *, gain: x.update(shape=(x.shape[0], w.shape[1])))
    monkeypatch.setitem(DEFINITIONS, fused.name, None)
    plain = lambda x, w, b, *, gain: jnp.tanh(gain * (x @ w + b))
    model = lambda layer: lambda p, x: layer(x, p["w"], p["b"], gain=0.5)
    params, x = draw(w=(3, 2), b=(2,)), normal(1, 3)

    kt.register_primitive(fused, plain)
    found = exact(model(fused.bind), params, x, strict=True)
    assert_close(found, true_curvature(model(plain), params, x), 1e-5)
    kt.register_primitive(fused, lambda x, w, b, *, gain: x)
    with pytest.raises(TypeError, match=r"fused_layer.*\[1, 2\].*definition gives.*\[1, 3\]"):
        exact(model(fused.bind), params, x)
