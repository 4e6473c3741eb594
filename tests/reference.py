"""Dense references, built from plain JAX and NumPy alone."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import kfac_tags as kt


def draw(seed=0, **shapes):
    """A dict of random arrays."""
    rng = np.random.default_rng(seed)
    return {name: jnp.asarray(0.6 * rng.normal(size=shape)) for name, shape in shapes.items()}


def normal(*shape, seed=1):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape))


def assert_close(actual, expected, tolerance=1e-9):
    """Equal pytrees: each leaf relative to its own largest expected element."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected)):
        name, allowed = jax.tree_util.keystr(path), tolerance * float(np.abs(b).max(initial=0))
        assert np.shape(a) == np.shape(b), name
        is_counted = np.asarray(a).dtype.kind in "biu" and np.asarray(b).dtype.kind in "biu"
        np.testing.assert_allclose(a, b, 0, 0 if is_counted else allowed, False, name)


def gauss_newton(model, outer, params):
    """`JᵀHJ` for the loss `outer(model(params))`, in `ravel_pytree` order."""
    flat, unravel = ravel_pytree(params)

    @jax.jit
    def compute(flat):
        out, shaped = ravel_pytree(model(unravel(flat)))
        jacobian = jax.jacrev(lambda p: ravel_pytree(model(unravel(p)))[0])(flat)
        return jacobian.T @ jax.hessian(lambda o: outer(shaped(o)))(out) @ jacobian

    return np.asarray(compute(flat))


def indices(params):
    """Each element's place in `ravel_pytree` order, shaped like `params`."""
    flat, unravel = ravel_pytree(params)
    return jax.tree.map(
        lambda a: np.asarray(a, int), unravel(jnp.arange(flat.size, dtype=flat.dtype))
    )


def keep_blocks(matrix, *blocks):
    """`matrix` with only its diagonal and the given sets of indices."""
    result = np.diag(np.diag(matrix))
    for block in blocks:
        at = np.concatenate([np.ravel(part) for part in block])
        result[np.ix_(at, at)] = matrix[np.ix_(at, at)]
    return result


def regression(model):
    """The mean squared error of `model(params, x)` against zero."""

    def loss(params, x):
        out = model(params, x)
        return kt.squared_error(out, jnp.zeros_like(out)).mean()

    return loss


def exact(model, params, x, **options):
    """The dense K-FAC matrix of `regression(model)`."""
    return np.asarray(kt.kfac(regression(model), params, [x], mode="exact", **options).to_dense())


def true_curvature(model, params, x):
    """The Gauss-Newton matrix of `regression(model)`."""
    return gauss_newton(lambda p: model(p, x), lambda out: jnp.mean(out**2), params)
