"""The algebra of one factor: [group, n, n], or [group, n] if it is diagonal."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Accelerators multiply float32 in fewer bits by default, and the factors then lose definiteness.
PRECISION = lax.Precision.HIGHEST
_STRIP = 336  # columns in each strip of a symmetric product; narrower ones lose what they save
_WHOLE = 300  # the widest matrix that is decomposed in one piece


def _outer_sum(left: Array, right: Array) -> Array:
    if left.shape[1] == 1:
        return jnp.einsum("ri,rj->ij", left[:, 0], right[:, 0], precision=PRECISION)[None]
    return jnp.einsum("rgi,rgj->gij", left, right, precision=PRECISION)


def gram(rows: Array, diagonal: bool = False) -> Array:
    """The sum of the outer products of `rows`: [row, group, n] -> a factor."""
    if diagonal:
        return (rows * rows).sum(0)
    n = rows.shape[-1]
    strips = min(round(n / _STRIP), 8)
    if strips < 2:
        return _outer_sum(rows, rows)
    edges = [16 * round(i * n / strips / 16) for i in range(strips)] + [n]
    spans = list(itertools.pairwise(edges))
    upper = [_outer_sum(rows[..., a:b], rows[..., a:]) for a, b in spans]
    full = []
    for i, (a, b) in enumerate(spans):
        left = [strip[..., a - at : b - at].mT for strip, at in zip(upper[:i], edges)]
        full.append(jnp.concatenate([*left, upper[i]], axis=-1))
    return jnp.concatenate(full, axis=-2)


def diagonal_of(factor: Array) -> Array:
    return (
        factor
        if factor.ndim == 2
        else factor[:, np.arange(factor.shape[1]), np.arange(factor.shape[1])]
    )


def trace(factor: Array) -> Array:
    return diagonal_of(factor).sum(-1)


def scaled(factor: Array, by: Array) -> Array:
    """`factor` times one number for each group."""
    return factor * by.reshape(-1, *[1] * (factor.ndim - 1))


def reciprocal(a: Array) -> Array:
    """`1 / a` of non-negative numbers, and 0 where that would not be finite."""
    tiny = a < jnp.finfo(a.dtype).tiny
    return jnp.where(tiny, 0, 1 / jnp.where(tiny, 1, a))


def multiply(left: Array, array: Array, right: Array) -> Array:
    """`left @ array @ right`, for an array [group, in, out]."""
    if left.ndim == 2:
        array = left[:, :, None] * array
    else:
        array = jnp.matmul(left, array, precision=PRECISION)
    if right.ndim == 2:
        return array * right[:, None]
    return jnp.matmul(array, right, precision=PRECISION)


def eigen(factor: Array) -> tuple[Array, Array]:
    """The eigenvalues [group, n], and the eigenvectors in the shape of `factor`."""
    if factor.ndim == 2:
        return factor, jnp.ones_like(factor)
    values, vectors = jnp.linalg.eigh(factor)
    return jnp.maximum(values, 0), vectors


def transposed(factor: Array) -> Array:
    return factor if factor.ndim == 2 else factor.mT


def _inverse_root(matrix: Array) -> Array:
    """The inverse of the Cholesky factor, or NaN.

    It is built by halves: matrix products run faster than the library's triangular solve.
    """
    groups, n, _ = matrix.shape
    if n <= _WHOLE:
        root = lax.linalg.cholesky(matrix, symmetrize_input=False)
        eye = jnp.broadcast_to(jnp.eye(n, dtype=matrix.dtype), matrix.shape)
        return jax.scipy.linalg.solve_triangular(root, eye, lower=True)
    h, product = n // 2, functools.partial(jnp.matmul, precision=PRECISION)
    first = _inverse_root(matrix[:, :h, :h])
    below = product(matrix[:, h:, :h], first.mT)
    second = _inverse_root(matrix[:, h:, h:] - product(below, below.mT))
    corner = -product(second, product(below, first))
    return jnp.block([[first, jnp.zeros((groups, h, n - h), matrix.dtype)], [corner, second]])


def inverse(factor: Array, ridge: Array) -> Array:
    """The inverse of `factor + ridge * I`, for one ridge per group.

    Where rounding makes the Cholesky decomposition fail, the ridge grows until it succeeds.
    """
    if factor.ndim == 2:
        return reciprocal(factor + ridge[:, None])
    eye = jnp.eye(factor.shape[-1], dtype=factor.dtype)
    total = trace(factor)
    least = jnp.finfo(factor.dtype).eps * total
    empty = total + ridge < jnp.finfo(factor.dtype).tiny

    def failed(root: Array) -> Array:
        return ~(diagonal_of(root) > 0).all(-1)

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tries, ridge, root = state
        ridge = jnp.where((tries > 0) & failed(root), jnp.maximum(10 * ridge, least), ridge)
        damped = factor + ridge[:, None, None] * eye
        return tries + 1, ridge, _inverse_root(damped)

    start = (jnp.zeros((), jnp.int32), jnp.where(empty, 1, ridge), jnp.zeros_like(factor))
    root = lax.while_loop(lambda s: failed(s[2]).any() & (s[0] < 12), attempt, start)[2]
    return scaled(gram(root.swapaxes(0, 1)), ~empty)
