"""Inverses of many damped factors at once."""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kfac_tags._base.devices import Devices
from kfac_tags.blocks import factors

_PANEL = 128  # columns that are eliminated at once
_STACK = 2**21  # the elements of a stack, above which sharing a call gains nothing
_TRIES = 12
_product = functools.partial(jnp.matmul, precision=factors.PRECISION)


def _root_by_library(matrix: Array) -> Array:
    """An upper triangular `U` such that `U Uᵀ` is the inverse of `matrix`, or NaN."""
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    eye = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    return lax.linalg.triangular_solve(lower, eye, left_side=True, lower=True).mT


@jax.jit
def _root_by_columns(matrix: Array) -> Array:
    """The same without LAPACK, whose threads go on spinning and take the cores from XLA's."""
    index = jnp.arange(matrix.shape[-1], dtype=jnp.uint32)

    def pivot_row(left: Array, k: Array | int) -> Array:
        row = lax.dynamic_index_in_dim(left, k, 1, keepdims=False)
        return jnp.where(index == k, -1, row) / jnp.sqrt(lax.dynamic_index_in_dim(row, k, 1))

    def eliminate(carry: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Array]:
        left, row = carry
        left = jnp.where(index == k, 0, left) - row[:, :, None] * row[:, None]
        return (left, pivot_row(left, k + 1)), jnp.where(index <= k, -row, 0)

    return lax.scan(eliminate, (matrix, pivot_row(matrix, 0)), index)[1].transpose(1, 2, 0)


def _panels(n: int) -> tuple[int, int]:
    """The number and the width of the panels that cover `n` columns."""
    count = -(-n // _PANEL)
    return count, -(-n // (8 * count)) * 8


def _by_panels(matrix: Array) -> Array:
    """The inverse of `matrix`, or NaN, by the sweep operator on panels of columns.

    This is a blocked Cholesky decomposition that sums the inverse as it goes. Nearly all its work
    is in one matrix product, and its program has the same length for every width.
    """
    n, (count, width) = matrix.shape[-1], _panels(matrix.shape[-1])

    def root(pivot: Array) -> Array:
        return lax.platform_dependent(pivot, cpu=_root_by_columns, default=_root_by_library)

    def sweep(left: Array, start: Array) -> tuple[Array, None]:
        panel = lax.dynamic_slice_in_dim(left, start, width, 2)
        pivot = lax.dynamic_slice_in_dim(panel, start, width, 1)
        offset = jnp.arange(n, dtype=start.dtype)[:, None] - start
        inside, unit = offset < width, offset == jnp.arange(width, dtype=start.dtype)
        update = _product(jnp.where(inside, unit.astype(left.dtype), panel), root(-pivot))
        return jnp.where(inside | inside.T, 0, left) + _product(update, update.mT), None

    return lax.scan(sweep, -matrix, width * jnp.arange(count, dtype=jnp.uint32))[0]


@jax.jit
def _invert(stack: Array, ridge: Array) -> Array:
    """The inverses of `stack + ridge * I`, whose mean eigenvalues are about 1.

    Where rounding makes the Cholesky decomposition fail, the ridge grows until it succeeds.
    """
    n = stack.shape[-1]
    least = n * float(jnp.finfo(stack.dtype).eps)

    def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
        tries, ridge, _, _ = state
        inverse = _by_panels(stack + ridge[:, None, None] * jnp.eye(n, dtype=stack.dtype))
        # A failure anywhere spreads to the first element.
        failed = ~jnp.isfinite(inverse[:, 0, 0])
        ridge = jnp.where(failed, jnp.maximum(10 * ridge, least), ridge)
        return tries + 1, ridge, failed, inverse

    start: tuple[Array, ...] = (
        jnp.zeros_like(ridge, jnp.int32, ()),
        ridge,
        jnp.ones_like(ridge, bool),
        jnp.zeros_like(stack),
    )
    return lax.while_loop(lambda s: s[2].any() & (s[0] < _TRIES), attempt, start)[3]


def _stacks(shapes: Sequence[tuple[int, ...]], devices: int) -> Iterator[tuple[int, list[int]]]:
    """Which factors are padded to which width and inverted together.

    Each shape adds to the compiled program, so near widths become one.
    """
    members, width = collections.defaultdict(list), 0
    for i in sorted(range(len(shapes)), key=lambda i: -shapes[i][-1]):
        n = shapes[i][-1]
        if not width or width - n > max(n // 8, 16):
            width = math.prod(_panels(n))
        members[width].append(i)
    for width, every in members.items():
        most = devices * max(_STACK // width**2, 1)
        by_size = sum(shapes[i][0] for i in every) / most
        by_operands = len(every) / (devices * factors.OPERANDS)
        count = min(math.ceil(max(by_size, by_operands)), len(every))
        yield from ((width, part.tolist()) for part in np.array_split(every, count))


def invert(
    every: Sequence[Array], scales: Array, ridges: Array, gains: Array, devices: Devices
) -> list[Array]:
    """`gain * (scale * factor + ridge * I)⁻¹`, where the sum's mean eigenvalue is 1.

    The three vectors have one number for each group of each factor.
    """
    edges = list(itertools.accumulate(map(len, every), initial=0))
    places = list(itertools.starmap(slice, itertools.pairwise(edges)))
    dense = [i for i, factor in enumerate(every) if factor.ndim == 3]
    result = {
        i: gains[at, None] * factors.reciprocal(scales[at, None] * factor + ridges[at, None])
        for i, (factor, at) in enumerate(zip(every, places))
        if factor.ndim == 2
    }
    for width, members in _stacks([every[i].shape for i in dense], devices.count):
        chosen = [dense[i] for i in members]
        at = np.r_[tuple(places[i] for i in chosen)]
        sizes = np.concatenate([np.full(len(every[i]), every[i].shape[-1]) for i in chosen])
        padding = [[(0, 0), *[(0, width - every[i].shape[-1])] * 2] for i in chosen]
        stack = jnp.concatenate([jnp.pad(every[i], pad) for i, pad in zip(chosen, padding)])
        rest = jnp.eye(width, dtype=stack.dtype) * (jnp.arange(width) >= sizes[:, None, None])
        idle = -len(at) % devices.count
        stack = jnp.pad(factors.scaled(stack, scales[at]) + rest, [(0, idle), (0, 0), (0, 0)])
        inverse = devices.divide(_invert, stack, jnp.pad(ridges[at], (0, idle), constant_values=1))
        inverse, start = factors.scaled(inverse[: len(at)], gains[at]), 0
        for i in chosen:
            # With its offset hidden from the compiler, one kernel serves all slices of a shape.
            offset, zero = lax.optimization_barrier(np.int32(start)), np.int32(0)
            result[i] = lax.dynamic_slice(
                inverse, (offset, zero, zero), every[i].shape, allow_negative_indices=False
            )
            start += len(every[i])
    return [result[i] for i in range(len(every))]
