import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import kfac_tags as kt
from tests.reference import assert_close, draw, regression

pytestmark = pytest.mark.usefixtures("x64")
SHAPES = {"table": (4, 3), "w": (5, 2), "b": (2,), "scale": (2,), "ice": (2, 2), "short": (1, 2)}


def model(p, ids):
    """Every kind of block: a diagonal factor, part of a leaf, a hole, a diagonal, and none."""
    h = jnp.tanh(p["table"][ids] @ p["w"][:3] + p["b"]) * p["scale"] @ p["ice"]
    return h @ jnp.vstack([p["short"], jnp.ones((1, 2))])


def operator():
    return kt.kfac(regression(model), draw(**SHAPES), [np.arange(6) % 3], frozen="ice")


def flat(tree):
    return ravel_pytree(tree)[0]


def test_methods_agree_with_the_dense_matrix():
    op, vector = operator(), draw(3, **SHAPES)
    dense = np.asarray(op.to_dense())
    damped = dense + 0.1 * np.eye(len(dense))
    assert_close(flat(op.solve(vector, damping=0.1)), np.linalg.solve(damped, flat(vector)))
    assert_close(flat(jax.jit(lambda op: op @ vector)(op)), dense @ flat(vector))
    assert_close(flat(op.diagonal()), np.diag(dense))
    assert_close(op.trace(), np.trace(dense))
    assert_close(op.logdet(damping=0.1), np.linalg.slogdet(damped)[1])
    keys = jax.random.split(jax.random.key(0), 40_000)
    samples = jax.jit(jax.vmap(lambda key: flat(op.sample(key, damping=0.1))))(keys)
    assert_close(np.cov(samples.T), np.linalg.inv(damped), 0.04)


def test_errors():
    op = operator()
    with pytest.raises(ValueError, match="shaped like the parameters"):
        op @ draw(w=(2,))
    with pytest.raises(ValueError, match="at least 0"):
        op.solve(draw(**SHAPES), damping=-1)
    with pytest.raises(ValueError, match="32 parameters"):
        op.to_dense(max_bytes=100)
    with pytest.raises(ValueError, match="no batches"):
        kt.kfac(regression(model), draw(**SHAPES), iter([]))
    with pytest.raises(TypeError, match=r"\[batch\]"):
        kt.kfac(regression(model), draw(**SHAPES), np.arange(3))
