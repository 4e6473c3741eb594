"""The algebra of one factor: [group, n, n], or [group, n] if it is diagonal."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

# Accelerators multiply float32 in fewer bits by default, and the factors then lose definiteness.
PRECISION = lax.Precision.HIGHEST
_STRIP = 336  # columns in each strip of a symmetric product; narrower ones lose what they save
OPERANDS = 32  # in one concatenation; the time to compile it grows with their square


def outer_sum(left: Array, right: Array) -> Array:
    """[row, group, i] and [row, group, j] -> [group, i, j]."""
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
        return outer_sum(rows, rows)
    edges = [16 * round(i * n / strips / 16) for i in range(strips)] + [n]
    return mirrored(
        [outer_sum(rows[..., a:b], rows[..., a:]) for a, b in itertools.pairwise(edges)]
    )


def mirrored(upper: Sequence[Array]) -> Array:
    """The symmetric matrix whose strips, from the diagonal to the right, are `upper`."""
    edges = list(itertools.accumulate((strip.shape[-2] for strip in upper), initial=0))
    full = []
    for i, (a, b) in enumerate(itertools.pairwise(edges)):
        left = [strip[..., a - at : b - at].mT for strip, at in zip(upper[:i], edges)]
        full.append(jnp.concatenate([*left, upper[i]], axis=-1))
    return jnp.concatenate(full, axis=-2)


def joined(vectors: Sequence[Array]) -> Array:
    """The concatenation of any number of small `vectors`, which the compiler has to store."""
    parts = [
        lax.optimization_barrier(jnp.concatenate(vectors[i : i + OPERANDS]))
        for i in range(0, len(vectors), OPERANDS)
    ]
    return parts[0] if len(parts) == 1 else joined(parts)


def total(arrays: Iterable[Any]) -> Array:
    """The sum of all elements of small `arrays`.

    XLA would copy a chain of additions into every kernel that uses it, and compile for longer.
    """
    return joined([jnp.ravel(a) for a in arrays] or [jnp.zeros(1)]).sum()


def diagonal_of(factor: Array) -> Array:
    if factor.ndim == 2:
        return factor
    # Not by an array of indices: JAX's lowering reads the whole program once for each constant.
    groups, n, _ = factor.shape
    return lax.slice_in_dim(factor.reshape(groups, n * n), 0, n * n, n + 1, axis=1)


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
