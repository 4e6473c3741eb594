"""Inverses of many damped factors at once."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kfac_tags.blocks import factors

_WHOLE = 300  # the widest matrix that is decomposed in one piece
_STACK = 2**21  # the elements of a stack, above which sharing a call gains nothing
_TRIES = 12
_product = functools.partial(jnp.matmul, precision=factors.PRECISION)


def _by_halves(matrix: Array) -> tuple[Array, Array]:
    """An upper triangular `U`, and `U Uᵀ`, which is the inverse of `matrix`; or NaN.

    Matrix products run faster than the library's Cholesky and triangular solve. Going through
    the root keeps the result definite, which the plain Schur complement would not.
    """
    n = matrix.shape[-1]
    if n <= _WHOLE:
        lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
        eye = jnp.broadcast_to(jnp.eye(n, dtype=matrix.dtype), matrix.shape)
        root = lax.linalg.triangular_solve(lower, eye, left_side=True, lower=True).mT
        return root, _product(root, root.mT)
    h = n // 2
    first, top = _by_halves(matrix[:, :h, :h])
    below = _product(matrix[:, h:, :h], first)
    second, bottom = _by_halves(matrix[:, h:, h:] - _product(below, below.mT))
    corner = -_product(_product(first, below.mT), second)
    side = _product(corner, second.mT)
    return (
        jnp.block([[first, corner], [jnp.zeros_like(below), second]]),
        jnp.block([[top + _product(corner, corner.mT), side], [side.mT, bottom]]),
    )


@jax.jit
def _invert(stack: Array, ridge: Array) -> Array:
    """The inverses of `stack + ridge * I`, whose mean eigenvalues are about 1.

    Where rounding makes the Cholesky decomposition fail, the ridge grows until it succeeds.
    """
    n = stack.shape[-1]
    least = n * float(jnp.finfo(stack.dtype).eps)

    def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
        tries, ridge, _, _ = state
        inverse = _by_halves(stack + ridge[:, None, None] * jnp.eye(n, dtype=stack.dtype))[1]
        # A failure anywhere spreads to the first element.
        failed = ~jnp.isfinite(inverse[:, 0, 0])
        ridge = jnp.where(failed, jnp.maximum(10 * ridge, least), ridge)
        return tries + 1, ridge, failed, inverse

    start = (jnp.zeros((), jnp.int32), ridge, jnp.ones_like(ridge, bool), jnp.zeros_like(stack))
    return lax.while_loop(lambda s: s[2].any() & (s[0] < _TRIES), attempt, start)[3]


def _stacks(shapes: Sequence[tuple[int, ...]]) -> Iterator[tuple[int, list[int]]]:
    """Which factors are padded to which width and inverted together.

    Each shape adds to the compiled program, so near widths become one, which halves evenly.
    """
    members, width = collections.defaultdict(list), 0
    for i in sorted(range(len(shapes)), key=lambda i: -shapes[i][-1]):
        n = shapes[i][-1]
        if not width or width - n > max(n // 16, 8):
            unit = 2 ** ((n - 1) // _WHOLE).bit_length()
            width = n + -n % unit
        members[width].append(i)
    for width, every in members.items():
        count = min(-(-sum(shapes[i][0] for i in every) * width**2 // _STACK), len(every))
        yield from ((width, part.tolist()) for part in np.array_split(every, count))


def invert(every: Sequence[Array], scales: Array, ridges: Array, gains: Array) -> list[Array]:
    """`gain * (scale * factor + ridge * I)⁻¹`, where the sum's mean eigenvalue is 1.

    The three vectors have one number for each group of each factor.
    """
    edges = list(itertools.accumulate(map(len, every), initial=0))
    places = [np.arange(a, b) for a, b in itertools.pairwise(edges)]
    dense = [i for i, factor in enumerate(every) if factor.ndim == 3]
    result = {
        i: gains[at, None] * factors.reciprocal(scales[at, None] * factor + ridges[at, None])
        for i, (factor, at) in enumerate(zip(every, places))
        if factor.ndim == 2
    }
    for width, members in _stacks([every[i].shape for i in dense]):
        chosen = [dense[i] for i in members]
        at = np.concatenate([places[i] for i in chosen])
        sizes = np.concatenate([np.full(len(every[i]), every[i].shape[-1]) for i in chosen])
        padding = [[(0, 0), *[(0, width - every[i].shape[-1])] * 2] for i in chosen]
        stack = jnp.concatenate([jnp.pad(every[i], pad) for i, pad in zip(chosen, padding)])
        rest = jnp.eye(width, dtype=stack.dtype) * (jnp.arange(width) >= sizes[:, None, None])
        inverse = _invert(factors.scaled(stack, scales[at]) + rest, ridges[at])
        inverse, start = factors.scaled(inverse, gains[at]), 0
        for i in chosen:
            # With its offset hidden from the compiler, one kernel serves all slices of a shape.
            offset = lax.optimization_barrier(jnp.array([start, 0, 0], jnp.int32))
            result[i] = lax.dynamic_slice(inverse, list(offset), every[i].shape, allow_negative_indices=False)
            start += len(every[i])
    return [result[i] for i in range(len(every))]
