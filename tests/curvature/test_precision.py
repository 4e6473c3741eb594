"""Posteriors in single precision whose data is far more precise than their prior."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import kfac_tags as kt


def model(p, x):
    return jnp.tanh(jnp.tanh(x @ p["w"] + p["b"]) @ p["u"]) @ p["v"]


def fitted(rows, seed=0, **settings):
    rng = np.random.default_rng(seed)
    shapes = {"w": (2, 10), "b": 10, "u": (10, 10), "v": 10}
    params = {name: np.float32(rng.normal(size=shape) / 2) for name, shape in shapes.items()}
    x = np.float32(rng.normal(size=(rows, 2)))
    loss = lambda p, batch: ((model(p, batch[0]) - batch[1]) ** 2).mean()
    return kt.laplace(loss, params, [(x, model(params, x))], **settings), x


def exact_variances(params, x, at, noise):
    with jax.enable_x64():
        flat, unravel = ravel_pytree(jax.tree.map(np.float64, params))
        jacobian = jax.jacfwd(lambda a, inputs: model(unravel(a), inputs))
        known, asked = (np.asarray(jacobian(flat, a)) for a in (x, at))
    _, singular, vectors = np.linalg.svd(known, full_matrices=False)
    return ((asked @ vectors.T) ** 2 / (1 + (singular / noise) ** 2)).sum(1)


@pytest.mark.parametrize("seed", [0, 1])
def test_dense_variances_hold_where_the_rounding_exceeds_the_prior(seed):
    posterior, x = fitted(2000, seed, noise=2e-3)
    at = np.concatenate([x[:10], 2 * x[10:20]])
    expected = exact_variances(posterior.mean, x, at, 2e-3)
    np.testing.assert_allclose(posterior.predict(model, at).variance, expected, rtol=0.05)


@pytest.mark.parametrize(
    ("rows", "settings"),
    [(2000, {"noise": 1e-5}), (30, {"noise": 1e-4, "method": "low_rank", "rank": 30})],
)
def test_variances_that_the_rounding_would_decide_are_refused(rows, settings):
    posterior, x = fitted(rows, **settings)
    with pytest.raises(ValueError, match=r"test_precision\.py.*float64"):
        posterior.predict(model, x[:4])
    with pytest.raises(ValueError, match="float64"):
        posterior.sample(jax.random.key(0))
    assert np.isnan(jax.jit(lambda a: a.predict(model, x[:4]).variance)(posterior)).all()
    assert np.isfinite(posterior.replace(noise=0.1).predict(model, x[:4]).variance).all()
