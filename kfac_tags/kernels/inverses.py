"""Inverses of many damped factors at once.

An accelerator runs the library's batched Cholesky decomposition on all factors of one width. A CPU
pads near widths to one, and runs a blocked sweep that is nearly all matrix products.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kfac_tags._base.devices import Devices
from kfac_tags._base.numerics import per_group
from kfac_tags.kernels.products import matmul
from kfac_tags.kernels.reductions import OPERANDS, total
from kfac_tags.kernels.stacks import map_stacked, member

_PANEL = 128  # columns that a CPU eliminates at once
_STACK = 2**21  # the elements of a stack on a CPU, above which sharing a call gains nothing
_TRIES = 12


class Ridges(NamedTuple):
    """Stands for `gain * (scale * factor + ridge * I)⁻¹`, where the sum's mean eigenvalue is 1.

    Each field has one number for each group of each factor in a list.
    """

    scale: Array
    ridge: Array
    gain: Array

    def take(self, places: slice | np.ndarray) -> "Ridges":
        return Ridges(*(a[places] for a in self))


def places_of(factors: Sequence[Array]) -> list[slice]:
    """Where the numbers of each of `factors` lie in the arrays of `Ridges`."""
    edges = itertools.accumulate(map(len, factors), initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def invert(factors: Sequence[Array], damping: Ridges, devices: Devices) -> list[Array]:
    """The damped inverse of each of `factors` [group, n, n]. `devices` share the work."""
    return lax.platform_dependent(
        factors,
        damping,
        cpu=functools.partial(_on_cpu, devices=devices),
        default=functools.partial(_on_accelerator, devices=devices),
    )


def _with_ridge(stack: Array, ridge: Array) -> Array:
    return stack + ridge[:, None, None] * jnp.eye(stack.shape[-1], dtype=stack.dtype)


@functools.partial(jax.jit, static_argnums=0)
def _with_retries(method: Callable[[Array], Array], stack: Array, ridge: Array) -> Array:
    """The inverses of `stack + ridge * I`, whose mean eigenvalues are about 1.

    Where rounding makes the Cholesky decomposition fail, the ridge grows until it succeeds.
    """
    n = stack.shape[-1]
    least = n * float(jnp.finfo(stack.dtype).eps)

    def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
        tries, ridge, _, _ = state
        inverse = method(_with_ridge(stack, ridge))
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


def _by_library(matrix: Array) -> Array:
    """The inverse of `matrix`, or NaN if it is not positive definite."""
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    eye = jnp.zeros_like(matrix) + jnp.eye(matrix.shape[-1], dtype=matrix.dtype)
    root = lax.linalg.triangular_solve(lower, eye, left_side=True, lower=True)
    return matmul(root.mT, root)


def _on_accelerator(factors: Sequence[Array], damping: Ridges, devices: Devices) -> list[Array]:
    blocks = [(factor, *damping.take(at)) for factor, at in zip(factors, places_of(factors))]

    def every(method: Callable[[Array, Array], Array]) -> list[Array]:
        def of_stack(stack: Array, scale: Array, ridge: Array, gain: Array) -> Array:
            ridge = jnp.where(gain > 0, ridge, 1)  # for the zeros that fill a stack
            return per_group(method(per_group(stack, scale), ridge), gain)

        return map_stacked(of_stack, blocks, devices)

    # The host waits for each test of a loop. So all widths share one test, which mostly passes.
    found = every(lambda stack, ridge: _by_library(_with_ridge(stack, ridge)))
    is_finite = jnp.isfinite(total(a[:, 0, 0] for a in found))
    retried = functools.partial(_with_retries, _by_library)
    return lax.cond(is_finite, lambda: found, lambda: every(retried))


@jax.jit
def _inverse_root(matrix: Array) -> Array:
    """An upper triangular `U` such that `U Uᵀ` is the inverse of `matrix`, or NaN.

    It calls no LAPACK, whose threads go on spinning and take the cores from XLA's.
    """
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

    def sweep(left: Array, start: Array) -> tuple[Array, None]:
        panel = lax.dynamic_slice_in_dim(left, start, width, 2)
        pivot = lax.dynamic_slice_in_dim(panel, start, width, 1)
        offset = jnp.arange(n, dtype=start.dtype)[:, None] - start
        inside, unit = offset < width, offset == jnp.arange(width, dtype=start.dtype)
        update = matmul(jnp.where(inside, unit.astype(left.dtype), panel), _inverse_root(-pivot))
        return jnp.where(inside | inside.T, 0, left) + matmul(update, update.mT), None

    return lax.scan(sweep, -matrix, width * jnp.arange(count, dtype=jnp.uint32))[0]


def _padded_stacks(factors: Sequence[Array], devices: int) -> Iterator[tuple[int, list[int]]]:
    """Which factors are padded to which width and inverted together.

    Each shape adds to the compiled program, so near widths become one.
    """
    members, width = collections.defaultdict(list), 0
    for i in sorted(range(len(factors)), key=lambda i: -factors[i].shape[-1]):
        n = factors[i].shape[-1]
        if not width or width - n > max(n // 8, 16):
            width = math.prod(_panels(n))
        members[width].append(i)
    for width, every in members.items():
        most = devices * max(_STACK // width**2, 1)
        by_size = sum(len(factors[i]) for i in every) / most
        by_operands = len(every) / (devices * OPERANDS)
        count = min(math.ceil(max(by_size, by_operands)), len(every))
        yield from ((width, part.tolist()) for part in np.array_split(every, count))


def _on_cpu(factors: Sequence[Array], damping: Ridges, devices: Devices) -> list[Array]:
    places, results = places_of(factors), {}
    for width, members in _padded_stacks(factors, devices.count):
        chosen = [factors[i] for i in members]
        scale, ridge, gain = damping.take(np.r_[tuple(places[i] for i in members)])
        sizes = np.concatenate([np.full(len(a), a.shape[-1]) for a in chosen])
        stack = jnp.concatenate(
            [jnp.pad(a, [(0, 0), *[(0, width - a.shape[-1])] * 2]) for a in chosen]
        )
        rest = jnp.eye(width, dtype=stack.dtype) * (jnp.arange(width) >= sizes[:, None, None])
        idle = -len(sizes) % devices.count
        inverse = devices.divide(
            functools.partial(_with_retries, _by_panels),
            jnp.pad(per_group(stack, scale) + rest, [(0, idle), (0, 0), (0, 0)]),
            jnp.pad(ridge, (0, idle), constant_values=1),
        )
        inverse = per_group(inverse[: len(sizes)], gain)
        for i, at in zip(members, places_of(chosen)):
            results[i] = member(inverse, at.start, factors[i].shape)
    return [results[i] for i in range(len(factors))]
