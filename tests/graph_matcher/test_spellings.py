"""Spelling does not matter: each way to write a layer has the curvature of the plain way."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.flatten_util import ravel_pytree

import kfac_tags as kt
from tests.reference import assert_close, draw, exact, indices, keep_blocks, normal, true_curvature
from tests.tracer.test_products import in_cond, in_custom_jvp

pytestmark = pytest.mark.usefixtures("x64")


def replicated(w):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), "d")
    return lax.with_sharding_constraint(w, jax.NamedSharding(mesh, jax.P()))


def discarded(x, w, b):
    y = x @ w + b
    kt.register_dense(y, x, w, b)
    return y


def halves(x, w, b):
    return x @ jnp.concatenate(jnp.split(w, [1], 1), 1) + b


DENSE = {
    "plain": lambda x, w, b: x @ w + b,
    "einsum": lambda x, w, b: b + jnp.einsum("io,...i->...o", w, x),
    "left": lambda x, w, b: (w.T @ x.reshape(-1, len(w)).T + b[:, None]).T.reshape(
        *x.shape[:-1], -1
    ),
    "transposed": lambda x, w, b: (
        jnp.einsum("...i,oi->...o", x, w.T) + jnp.broadcast_to(b, (1, b.size))[0]
    ),
    "flipped": lambda x, w, b: (x[..., ::-1] @ w[::-1, ::-1] + b[::-1])[..., ::-1],
    "scaled": lambda x, w, b: (x @ (w / jnp.sqrt(4.0))) * 2 - (-b),
    "offset": lambda x, w, b: (
        x @ (w + np.ones(w.shape)) + b - x.sum(-1, keepdims=True) * np.ones(b.size)
    ),
    "heads": lambda x, w, b: jnp.einsum("...i,ihk->...hk", x, w[..., None])[..., 0] + b,
    "tiled": lambda x, w, b: x @ w + jnp.tile(b, (*x.shape[:-1], 1)),
    "rejoined": halves,
    "sharded": lambda x, w, b: x @ replicated(w) + b,
    "tagged": lambda x, w, b: kt.register_dense(x @ w + b, x, w, b),
    "discarded": discarded,
}


def in_batched_cond(f):
    return jax.vmap(in_cond(f), (0, None, None))


WRAPS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: jax.vmap(f, (0, None, None)),
    "vmap last": lambda f: (
        lambda x, w, b: jnp.moveaxis(
            jax.vmap(f, (-1, None, None), -1)(jnp.moveaxis(x, 0, -1), w, b), -1, 0
        )
    ),
    "scan": lambda f: lambda x, w, b: lax.map(lambda row: f(row, w, b), x),
    "cond": lambda f: lambda *a: lax.cond(a[0].sum() < 1e9, f, lambda *a: 2 * f(*a), *a),
    "custom_jvp": in_custom_jvp,
}


@pytest.mark.parametrize(
    ("spelling", "wrap"),
    [(name, "plain") for name in DENSE]
    + [(name, wrap) for name in ("einsum", "discarded") for wrap in list(WRAPS)[1:]],
)
def test_linear_layer_is_exact(spelling, wrap):
    params, x = draw(w=(3, 4), b=(4,)), normal(5, 2, 3)
    model = lambda p, x: WRAPS[wrap](DENSE[spelling])(x, p["w"], p["b"])
    plain = lambda p, x: x @ p["w"] + p["b"]
    assert_close(exact(model, params, x), true_curvature(plain, params, x))


@pytest.mark.slow
@settings(max_examples=25)
@given(data=st.data(), widths=st.lists(st.integers(2, 4), min_size=2, max_size=4))
def test_random_networks_in_random_spellings(data, widths):
    """Against K-FAC's factors, built here from dense Jacobians."""
    pairs = list(enumerate(itertools.pairwise(widths)))
    params = [draw(i, w=shape, b=shape[1:]) for i, shape in pairs]
    x = normal(3, 2, widths[0])
    spelled = []
    for _ in pairs:
        layer = DENSE[data.draw(st.sampled_from(list(DENSE)))]
        for wrap in data.draw(st.lists(st.sampled_from(list(WRAPS)), max_size=2, unique=True)):
            layer = WRAPS[wrap](layer)
        spelled.append(layer)

    def model(params, h, layers=spelled):
        for layer, p in zip(layers, params):
            h = jnp.tanh(layer(h, p["w"], p["b"]))
        return h

    plain, at = [DENSE["plain"]] * len(pairs), indices(params)
    expected = np.zeros((ravel_pytree(params)[0].size,) * 2)
    for i, p in enumerate(params):
        h = model(params[:i], x, plain)
        rest = lambda y, i=i: model(params[i + 1 :], jnp.tanh(y), plain)
        jacobian = np.asarray(jax.jit(jax.jacfwd(rest))(h @ p["w"] + p["b"])).reshape(
            -1, p["b"].size
        )
        rows = np.append(h.reshape(6, -1), np.ones((6, 1)), 1)
        block = np.append(at[i]["w"], at[i]["b"])
        output_factor = jacobian.T @ jacobian * 2 / (6 * widths[-1])
        expected[np.ix_(block, block)] = np.kron(rows.T @ rows / 6, output_factor)
    assert_close(exact(model, params, x), expected)


def test_cond_with_a_batched_predicate():
    params, x = draw(w=(3, 3), b=(3,)), normal(5, 3)

    def one(p, row):
        return lax.cond(row[0] > 0, lambda p: row @ p["w"] + p["b"], lambda p: row, p)

    model = lambda p, x: jax.vmap(one, (None, 0))(p, x)
    assert_close(exact(model, params, x), true_curvature(model, params, x))


def layer(h, w, b):
    return jnp.tanh(h @ w + b)


def stacked_scan(p, x, f=layer):
    return lax.scan(lambda h, wb: (f(h, *wb), None), x, (p["w"], p["b"]))[0]


def stacked_loop(p, x):
    for w, b in zip(p["w"], p["b"]):
        x = layer(x, w, b)
    return x


STACKED = {
    "scan": stacked_scan,
    "tagged": lambda p, x: stacked_scan(p, x, lambda *a: jnp.tanh(discarded(*a))),
    "checkpoint": lambda p, x: stacked_scan(p, x, jax.checkpoint(layer)),
    "loop": stacked_loop,
    "fori_loop": lambda p, x: lax.fori_loop(0, 4, lambda i, h: layer(h, p["w"][i], p["b"][i]), x),
    "reversed": lambda p, x: lax.scan(
        lambda h, i: (layer(h, p["w"][3 - i], p["b"][3 - i]), None), x, jnp.arange(4), reverse=True
    )[0],
    "nested": lambda p, x: lax.scan(
        lambda h, part: (stacked_scan(part, h), None),
        x,
        jax.tree.map(lambda a: a.reshape(2, 2, *a.shape[1:]), p),
    )[0],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STACKED)
def test_stacked_weights_get_a_block_per_layer(name):
    params, x = draw(w=(4, 3, 3), b=(4, 3)), normal(1, 3)
    at = indices(params)
    expected = keep_blocks(true_curvature(stacked_loop, params, x), *zip(at["w"], at["b"]))
    assert_close(exact(STACKED[name], params, x), expected)


def test_recurrent_cell_in_a_scan_equals_the_unrolled_one():
    params, x = draw(w=(3, 4), u=(4, 4), b=(4,), h=(4,)), normal(5, 2, 3)
    cell = lambda p, h, x: jnp.tanh(x @ p["w"] + p["b"] + h @ p["u"])
    start = lambda p: jnp.broadcast_to(p["h"], (2, 4))

    def unrolled(p, xs):
        h = jnp.tanh(start(p))
        for x in xs:
            h = cell(p, h, x)
        return h

    scanned = lambda p, xs: lax.scan(lambda h, x: (cell(p, h, x), None), jnp.tanh(start(p)), xs)[0]
    assert_close(exact(scanned, params, x), exact(unrolled, params, x))


def flat_mlp(p, x):
    w, b, s, v = jnp.split(p["flat"], [6, 8, 10])
    return (jnp.tanh(x @ w.reshape(3, 2) + b) * s) @ v.reshape(2, 2)


ROWS, COLUMNS = np.array([[1.0], [2], [-3]]), np.array([0.5, 4])
ONE_EXAMPLE = {
    "split": (
        {"w": (3, 4)},
        lambda p, x: jnp.tanh(x @ p["w"][:, :2]) * (x @ p["w"][:, 2:]),
        lambda i: [(i["w"][:, :2],), (i["w"][:, 2:],)],
    ),
    "partly used": ({"w": (5, 2)}, lambda p, x: jnp.tanh(x @ p["w"][1:4]), lambda i: [(i["w"],)]),
    "concatenated": (
        {"w": (3, 2), "v": (3, 1), "b": (2,), "c": (1,)},
        lambda p, x: jnp.tanh(
            x @ jnp.hstack([p["w"], 2 * p["v"]]) + jnp.hstack([p["b"], 2 * p["c"]])
        ).sum(),
        lambda i: [i.values()],
    ),
    "beside a constant": (
        {"w": (2, 2)},
        lambda p, x: jnp.tanh(x @ jnp.vstack([p["w"], jnp.ones((1, 2))])).sum(),
        lambda i: [(i["w"],)],
    ),
    "scaled by vectors": (
        {"w": (3, 2)},
        lambda p, x: jnp.tanh(x @ (ROWS * p["w"] / COLUMNS)).sum(),
        lambda i: [(i["w"],)],
    ),
    "summed": (
        {"w": (3, 2), "v": (3, 2)},
        lambda p, x: jnp.tanh(x @ (p["w"] - p["v"] / 2)).sum(),
        lambda i: [(i["w"],), (i["v"],)],
    ),
    "flat vector": ({"flat": (14,)}, flat_mlp, lambda i: [(i["flat"][:8],), (i["flat"][10:],)]),
    "experts": (
        {"w": (2, 3, 2), "b": (2, 2)},
        lambda p, x: jnp.tanh(jnp.einsum("ni,eio->neo", x, p["w"]) + p["b"]).prod(1),
        lambda i: [i.values()],
    ),
    "batched experts": (
        {"w": (2, 3, 2), "b": (2, 2)},
        lambda p, x: jax.vmap(layer)(jnp.stack([x, x**2]), p["w"], p["b"]).prod(0),
        lambda i: zip(i["w"], i["b"]),
    ),
    "vector weight": (
        {"w": (3,), "b": ()},
        lambda p, x: jnp.tanh(x @ p["w"] + p["b"]),
        lambda i: [i.values()],
    ),
    "skip around the bias": (
        {"w": (3, 2), "b": (2,)},
        lambda p, x: (lambda y: jnp.tanh(y + p["b"]) * y)(x @ p["w"]),
        lambda i: [(i["w"],)],
    ),
    "adapter": (
        {"a": (3, 2), "b": (2, 4)},
        lambda p, x: jnp.tanh(x @ (np.ones((4, 3)) + 0.5 * (p["a"] @ p["b"]).T).T).sum(),
        lambda i: [(i["a"],), (i["b"],)],
    ),
}


@pytest.mark.parametrize("name", ONE_EXAMPLE)
def test_blocks_are_exact_for_one_example(name):
    shapes, model, blocks = ONE_EXAMPLE[name]
    params, x = draw(**shapes), normal(1, 3)
    expected = keep_blocks(true_curvature(model, params, x), *blocks(indices(params)))
    assert_close(exact(model, params, x), expected)


def test_merged_adapter_equals_the_factored_one():
    params, x = draw(base=(3, 4), a=(3, 2), b=(2, 4)), normal(5, 3)
    merged = lambda p, x: jnp.tanh(x @ (p["base"] + p["a"] @ p["b"] / 2))
    factored = lambda p, x: jnp.tanh(x @ p["base"] + x @ p["a"] @ p["b"] / 2)
    assert_close(exact(merged, params, x, frozen="base"), exact(factored, params, x, frozen="base"))


def test_cast_weight():
    params, x = draw(w=(3, 4), b=(4,)), normal(5, 3)
    cast = lambda p, x: x.astype("float32") @ p["w"].astype("float32") + p["b"].astype("float32")
    assert_close(exact(cast, params, x), true_curvature(cast, params, x), 1e-5)


def statistics(x, axes):
    return x - x.mean(axes, keepdims=True), lax.rsqrt(x.var(axes, keepdims=True) + 0.1)


def folded(p, x, axes):
    centred, inverse = statistics(x, axes)
    return centred * (inverse * p["s"]) + p["t"]


@pytest.mark.parametrize("axes", [(0, 1), (1,), (2,)])
def test_scale_folded_into_a_norm_sees_each_row(axes):
    params, x = draw(s=(3,), t=(3,)), normal(4, 2, 3)
    model = lambda p, x: jnp.tanh(folded(p, x, axes)).sum(0)
    rows = jnp.multiply(*statistics(x, axes))
    slopes = (1 - jnp.tanh(rows * params["s"] + params["t"]) ** 2) ** 2 / 3
    expected = np.diag(np.append((slopes * rows**2).sum((0, 1)), slopes.sum((0, 1))))
    assert_close(exact(model, params, x), expected)


def with_token(p, x):
    return jnp.concatenate([jnp.repeat(p["token"], len(x), 0), x], 1) + p["position"][:3]


@pytest.mark.parametrize(
    "model",
    [
        with_token,
        lambda p, x: x * (1 + p["token"]) - p["position"][1:3],
        lambda p, x: jnp.einsum("btd,d->btd", x, p["token"][0, 0]),
        lambda p, x: kt.register_scale_and_shift(x * p["token"] + 1, x, p["token"], 1.0),
    ],
)
def test_positions_tokens_and_scales_have_their_exact_diagonal(model):
    params, x = draw(token=(1, 1, 3), position=(5, 3)), normal(4, 2, 3)
    squashed = lambda p, x: jnp.tanh(model(p, x))
    assert_close(exact(squashed, params, x), keep_blocks(true_curvature(squashed, params, x)))
