"""Decompositions of symmetric matrices, and solves with a Gram matrix of uneven rows."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.numerics import ratio, reciprocal
from kfac_tags.kernels.products import matmul

Solve = Callable[[Array], Array]
Solver = Callable[[Array], Solve]  # takes the matrix
_RISE = 16.0  # of the least damping of a row, from the machine epsilon
_OUTLYING = 256.0  # a squared length, over the typical one


def _typical(diagonal: Array) -> Array:
    """The median of the positive elements."""
    return jnp.sort(diagonal)[-1 - (diagonal > 0).sum() // 2]


def damped_solver(gram: Array, damping: Array, is_noisy: bool) -> Solve:
    """Applies `(gram + damping · I)⁻¹`, for a `gram` that is positive semi-definite to rounding.

    Cholesky is several times as fast as eigenvalues, and is not upset by one very long row, such as
    that of a walker near a node. Where its pivots show that rounding has outgrown the damping, the
    eigenvalues are clipped, and the directions that are lost in the rounding are left out.

    Args:
        is_noisy: whether outlying rows are shortened before that, so that they do not drown the
            others. It lowers their weight in what is left out, which a fit could not accept.
    """
    eps, diagonal = jnp.finfo(gram.dtype).eps, jnp.diag(gram)
    damped = gram + damping * jnp.eye(len(gram), dtype=gram.dtype)
    root = jnp.linalg.cholesky(damped)
    is_sound = (jnp.diag(root) ** 2 > jnp.maximum(damping / 2, 16 * eps * diagonal)).all()

    def spectrum() -> tuple[Array, Array]:
        scales = jnp.ones_like(diagonal)
        if is_noisy:
            scales = jnp.sqrt(jnp.minimum(ratio(_OUTLYING * _typical(diagonal), diagonal, 1), 1))
        values, vectors = jnp.linalg.eigh(scales[:, None] * damped * scales)
        values = jnp.maximum(values, damping * scales.min() ** 2)
        return jnp.where(values > 4 * eps * values[-1], 1 / values, 0), scales[:, None] * vectors

    inverses, matrix = lax.cond(is_sound, lambda: (jnp.zeros_like(diagonal), root), spectrum)

    def solve(vector: Array) -> Array:
        return lax.cond(
            is_sound,
            lambda: jax.scipy.linalg.cho_solve((matrix, True), vector),
            lambda: matmul(matrix, inverses * matmul(vector, matrix)),
        )

    return solve


def definite_solver(gram: Array, damping: Array) -> Solve:
    """Like `damped_solver`, but each row's damping rises until it exceeds that row's rounding.

    No direction is then left out, so a run that lowers its own damping does not stall.
    """

    def factorised(state: tuple[Array, Array]) -> tuple[Array, Array]:
        ridge = jnp.maximum(damping, state[0] * jnp.diag(gram))
        return _RISE * state[0], jnp.linalg.cholesky(gram + jnp.diag(ridge))

    def has_failed(state: tuple[Array, Array]) -> Array:
        return ~jnp.isfinite(state[1][-1, -1]) & (state[0] < 1)

    first = jnp.full_like(gram, _RISE * jnp.finfo(gram.dtype).eps, shape=())
    root = lax.while_loop(has_failed, factorised, (first, jnp.full_like(gram, jnp.nan)))[1]
    return functools.partial(jax.scipy.linalg.cho_solve, (root, True))


def with_free_means(solver: Solver, gram: Array, roots: Sequence[Array]) -> Solve:
    """The solve for `gram` with each of `roots` projected out of its rows and columns.

    The projection itself would spread one long row over all the others. So the solution is
    constrained to be orthogonal to each root, by a Lagrange multiplier, which gives the same.
    """
    units = [root * reciprocal(jnp.linalg.norm(root)) for root in roots]
    for unit in units:
        # The constraint hides this term, which keeps the matrix definite without any damping.
        gram += _typical(jnp.diag(gram)) * jnp.outer(unit, unit)
    return functools.reduce(_constrained, units, solver(gram))


def _constrained(solve: Solve, unit: Array) -> Solve:
    along = solve(unit)

    def constrained(vector: Array) -> Array:
        free = solve(vector)
        return free - ratio(matmul(unit, free), matmul(unit, along)) * along

    return constrained


def _at_once(stack: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(stack, symmetrize_input=False)
    return values, vectors


def eigh(stack: Array) -> tuple[Array, Array]:
    """The rising eigenvalues [group, n], and the eigenvectors as columns.

    Several CPU devices take one matrix at a time. For a stack, jaxlib waits on the thread pool
    that the devices run in, and hangs if they all do so together.
    """
    if len(stack) == 1 or jax.local_device_count() == 1:
        return _at_once(stack)
    return lax.platform_dependent(stack, cpu=lambda a: lax.map(_at_once, a), default=_at_once)
