"""The exact quadratic approximation of the loss on one batch, along a few directions."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.numerics import reciprocal
from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.passes.whitening import whitened
from kfac_tags.kernels.products import matmul
from kfac_tags.kernels.reductions import dot


def inner_products(vectors: Sequence[Leaves]) -> Array:
    """The symmetric matrix of the inner products of `vectors`."""
    n = len(vectors)
    upper = {(i, j): dot(vectors[i], vectors[j]) for i in range(n) for j in range(i, n)}
    return jnp.array([[upper[min(i, j), max(i, j)] for j in range(n)] for i in range(n)])


def gauss_newton(forward: Forward, directions: Sequence[Leaves]) -> Array:
    """`DᵀGD`, for the Gauss-Newton matrix `G` of the tagged losses."""
    images = []
    for direction in directions:
        pairs = zip(forward.losses, forward.push(direction, reports=False))
        images.append(dict(enumerate(a for pair in pairs for a in whitened(*pair))))
    return inner_products(images)


def untagged(forward: Forward, directions: Sequence[Leaves]) -> Array:
    """The positive part of `DᵀHD`, for the Hessian `H` of what is added to the tagged losses."""
    analysis, params, n = forward.analysis, forward.params, len(directions)
    if not analysis.has_untagged_term:
        return jnp.zeros((n, n), analysis.layout.dtype)

    rest = functools.partial(forward.scalar, analysis.graph, hold=analysis.cuts)

    # Differences of gradients ask no more of the model than training does. They are exact for L2.
    lengths = jnp.stack([_small_step(forward, direction) for direction in directions])

    def slopes(shift: Array) -> Array:
        moved = {
            i: (a + sum(t * d[i] for t, d in zip(shift, directions))).astype(a.dtype)
            for i, a in params.items()
        }
        gradient = jax.grad(rest)(moved)
        return jnp.stack([dot(gradient, direction) for direction in directions])

    found = lax.map(slopes, jnp.eye(n + 1, n, dtype=lengths.dtype) * lengths)
    return _positive_part((found[:n] - found[n]) / lengths[:, None])


def _positive_part(matrix: Array) -> Array:
    """The positive part of a 2 × 2 `matrix`, in a closed form that needs no eigenvalue solver."""
    size = jnp.abs(matrix).max()
    unit = (matrix + matrix.T) / 2 * reciprocal(size)
    square, area = matmul(unit, unit), jnp.abs(unit[0, 0] * unit[1, 1] - unit[0, 1] ** 2)
    norm = jnp.sqrt(jnp.trace(square) + 2 * area)
    absolute = (square + area * jnp.eye(2, dtype=unit.dtype)) * reciprocal(norm)
    return (unit + absolute) * size / 2


def _small_step(forward: Forward, direction: Leaves) -> Array:
    """A multiple of `direction` that is short, yet not lost in the model's rounding."""
    length, size = (jnp.sqrt(dot(a, a)) for a in (direction, forward.params))
    part = forward.analysis.rounding ** (1 / 3) / 8
    return part * jnp.maximum(size, 1) / jnp.where(length > 0, length, 1)


def suboptimality(forward: Forward, loss: Array) -> Array:
    """How far the tagged losses could still fall. Without targets, the loss's size stands in."""
    if not forward.has_targets:
        return jnp.abs(loss)
    terms = (
        jnp.where(f.weight == 0, 0, f.weight * f.family.suboptimality(f.inputs, f.targets)).sum()
        for f in forward.losses
    )
    return jnp.asarray(sum(terms))
