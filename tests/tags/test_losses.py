import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import kfac_tags as kt
from tests.reference import assert_close, draw, normal

pytestmark = pytest.mark.usefixtures("x64")
LABELS = np.array([0, 2, 1, 2])
MASK = np.array([[1, 1, 0], [1, 0, 1], [1, 1, 1], [0, 0, 0]], bool)
SOFT = np.random.default_rng(0).dirichlet(np.ones(3), 4)

PAIRS = {
    "integers": (
        lambda z: kt.softmax_cross_entropy(z, LABELS),
        lambda z: optax.softmax_cross_entropy_with_integer_labels(z, LABELS),
    ),
    "probabilities": (
        lambda z: kt.softmax_cross_entropy(z, SOFT),
        lambda z: optax.softmax_cross_entropy(z, SOFT),
    ),
    "axis": (
        lambda z: kt.softmax_cross_entropy(z.T, LABELS, axis=0),
        lambda z: optax.softmax_cross_entropy_with_integer_labels(z, LABELS),
    ),
    "where": (
        lambda z: kt.softmax_cross_entropy(z, SOFT, where=MASK)[:3],
        lambda z: optax.softmax_cross_entropy(z[:3], SOFT[:3], where=MASK[:3]),
    ),
    "sigmoid": (
        lambda z: kt.sigmoid_cross_entropy(z, SOFT),
        lambda z: optax.sigmoid_binary_cross_entropy(z, SOFT),
    ),
    "squared": (lambda z: kt.squared_error(z, SOFT), lambda z: optax.squared_error(z, SOFT)),
    "normal": (
        lambda z: kt.normal_nll(z, SOFT, jnp.exp(z)),
        lambda z: -jax.scipy.stats.norm.logpdf(SOFT, z, jnp.exp(z / 2)),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_values_and_two_derivatives_equal_the_plain_loss(name):
    z = normal(4, 3).at[0, 0].set(0.0)
    ours, theirs = (
        jax.jit(lambda z, f=f: (f(z), jax.jacrev(f)(z), jax.hessian(f)(z)))(z) for f in PAIRS[name]
    )
    assert_close(ours, theirs)


@pytest.mark.slow
@given(
    seed=st.integers(0, 99),
    axis=st.sampled_from([-1, 0, 1, (1, 2), (2, 0)]),
    labels=st.sampled_from(["int32", "uint8", "int8", "out of range", "float32", "bfloat16"]),
    dtype=st.sampled_from(["float32", "bfloat16"]),
    masked=st.booleans(),
)
def test_softmax_cross_entropy_equals_optaxs(seed, axis, labels, dtype, masked):
    rng = np.random.default_rng(seed)
    logits = jnp.asarray(rng.normal(size=(3, 3, 100)), dtype)
    rows = tuple(np.delete(logits.shape, axis))
    classes, theirs = logits.size // np.prod(rows), optax.softmax_cross_entropy_with_integer_labels
    if "float" in labels:
        targets = jax.nn.softmax(rng.normal(size=logits.shape), axis).astype(labels)
        theirs = optax.softmax_cross_entropy
    elif labels == "out of range":
        targets = jnp.asarray(rng.choice([0, -1, classes, -classes - 1], rows), "int32")
    else:
        targets = jnp.asarray(rng.integers(min(classes, 100), size=rows), labels)
    where = jnp.asarray(rng.random(rows) < 0.6) if masked else None
    found = kt.softmax_cross_entropy(logits, targets, axis, where)
    expected = theirs(logits, targets.astype("int32") if "int" in labels else targets, axis)
    expected = jnp.where(where, expected, 0) if masked else expected
    assert found.dtype == expected.dtype
    tolerance = 0.05 if "bfloat16" in (dtype, labels) else 1e-5
    np.testing.assert_allclose(np.float32(found), np.float32(expected), tolerance, tolerance)


def test_a_mask_with_one_axis_fewer_leaves_out_rows_as_in_optax():
    logits, labels, where = normal(4, 4), jnp.arange(4), jnp.array([True, True, False, True])
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, labels, where=where)
    assert_close(kt.softmax_cross_entropy(logits, labels, where=where), expected)


def test_normal_with_a_fixed_variance():
    assert_close(kt.normal_nll(SOFT, 0.5, 4), -stats.norm.logpdf(0.5, SOFT, 2))


def test_infinite_logits_and_empty_rows_stay_finite():
    params, x = draw(w=(2, 3)), normal(4, 2)

    def loss(p, x):
        masked = kt.softmax_cross_entropy(jnp.where(MASK, x @ p["w"], -jnp.inf), SOFT * MASK)
        return (masked + kt.softmax_cross_entropy(x @ p["w"], LABELS, where=MASK)).mean()

    results = jax.value_and_grad(loss)(params, x), kt.kfac(loss, params, [x]).to_dense()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))
    assert kt.sigmoid_cross_entropy(jnp.array([-jnp.inf, jnp.inf]), jnp.array([0, 1])).sum() == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kt.squared_error(jnp.ones((4, 1)), jnp.ones(4)), "not broadcast"),
        (lambda: kt.sigmoid_cross_entropy(jnp.ones(4), jnp.ones((4, 1))), "not broadcast"),
        (lambda: kt.normal_nll(jnp.ones((4, 4)), jnp.ones(4), 1.0), "not broadcast"),
        (lambda: kt.normal_nll(jnp.ones((4, 1)), 0.0, jnp.ones(4)), "variance of shape"),
        (lambda: kt.normal_nll(jnp.ones(4), 0.0, -1.0), "positive"),
        (
            lambda: kt.softmax_cross_entropy(SOFT, LABELS[:, None]),
            r"integer labels of shape \(4,\)",
        ),
        (lambda: kt.softmax_cross_entropy(SOFT, LABELS * 1.0), "float64 labels"),
        (lambda: kt.softmax_cross_entropy(SOFT, LABELS, axis=2), "no axis 2"),
        (lambda: kt.register_squared_error_loss(SOFT, SOFT[0]), "not broadcast"),
        (lambda: kt.register_squared_error_loss(SOFT, weight=-1), "at least 0"),
        (lambda: kt.register_dense(SOFT, SOFT, SOFT), "do not fit"),
        (lambda: kt.register_scale_and_shift(SOFT, SOFT), "a scale, a shift or both"),
        (lambda: kt.register_conv2d(SOFT, SOFT, SOFT), "keyword arguments"),
    ],
)
def test_bad_input_names_the_cause_and_the_line(call, message):
    with pytest.raises(ValueError, match=rf"(?s)test_losses\.py:\d+.*{message}"):
        call()


def tagged(w, x):
    y = kt.register_dense(x @ kt.register_generic(w), x, w)
    y = kt.register_scale_and_shift(y * w[0], y, w[0])
    return jnp.sin(kt.register_squared_error_loss(y, jnp.zeros_like(y))[0]).sum()


def plain(w, x):
    return jnp.sin(x @ w * w[0]).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        jax.jit,
        jax.grad,
        jax.hessian,
        lambda f: jax.jacfwd(jax.hessian(jax.checkpoint(f), 1)),
        lambda f: jax.vmap(jax.grad(f), (None, 1)),
        lambda f: lambda w, x: jax.vmap(f, (2, None))(jnp.stack([w, -w], 2), x),
        lambda f: jax.grad(lambda w, x: jax.lax.map(lambda row: f(w, row), x).sum()),
    ],
)
def test_tags_are_identities(transform):
    w, x = normal(2, 2), normal(2, 2, seed=2)
    assert_close(transform(tagged)(w, x), transform(plain)(w, x))


def test_tags_transpose():
    w, x = normal(2, 3), normal(2)
    pull = jax.linear_transpose(lambda x: kt.register_dense(x @ w, x, w), x)
    assert_close(pull(jnp.ones(3))[0], w.sum(1))
