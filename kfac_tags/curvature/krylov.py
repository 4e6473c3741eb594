"""Solving and eigenvalues for a symmetric matrix that is known only by its products.

The loops run on the host, because a product may read a whole data set. Under `jit` they are traced.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_tags._base.errors import ConvergenceWarning, check_count, check_number, warn
from kfac_tags._base.numerics import per_group, reciprocal
from kfac_tags.kernels.products import matmul

Product = Callable[[Array], Array]
State = TypeVar("State")
_ODD = 1.37  # a factor that changes how each element rounds
_COARSEST = 0.05  # the largest default tolerance


def default_tolerance(dtype: np.dtype) -> float:
    """3e-5 in float32, and 4e-11 in float64."""
    return float(jnp.finfo(dtype).eps) ** (2 / 3)


def _reachable(product: Product, x: Array, image: Array, unit: Any) -> Array:
    """A tolerance that the rounding of `product` allows, as a part of `unit`.

    A GPU multiplies float32 with three digits by default, and a model may use fewer. How far the
    product is from linear shows that, whatever the cause.
    """
    rounding = jnp.linalg.norm(product(_ODD * x) / _ODD - image) / unit
    return jnp.clip(8 * jnp.nan_to_num(rounding), default_tolerance(x.dtype), _COARSEST)


def _report(method: str, remedy: str, error: Array, tolerance: Array, steps: Array) -> None:
    """Warns if `error` is above `tolerance`. Under `jit`, that happens when the program runs."""

    def on_host(error: Any, tolerance: Any, steps: Any) -> None:
        if not error <= tolerance:
            warn(
                ConvergenceWarning(
                    f"{method} did not converge: the relative residual is {float(error):.1e} after "
                    f"{int(steps)} steps, and the tolerance is {float(tolerance):.1e}. {remedy}"
                )
            )

    is_traced = isinstance(error, jax.core.Tracer)
    (functools.partial(jax.debug.callback, on_host) if is_traced else on_host)(
        error, tolerance, steps
    )


def repeat(
    advance: Callable[[State], State], goes_on: Callable[[State], Array], start: State
) -> State:
    """Takes one step, and more while `goes_on`. The first shows whether the loop is traced."""
    state = advance(start)
    if any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(state)):
        return jax.lax.while_loop(goes_on, advance, state)
    while goes_on(state):
        state = advance(state)
    return state


def check_limits(tolerance: float | None, max_steps: int) -> None:
    """Raises unless these arguments of a solve are valid."""
    if tolerance is not None:
        check_number("tolerance", tolerance, lambda t: t > 0, "a positive number")
    check_count("max_steps", max_steps)


def approximate_solution(
    product: Product, b: Array, precondition: Product, tolerance: float, max_steps: int
) -> tuple[Array, Array]:
    """Conjugate gradients for `product(x) = b`, without a check. Also returns the steps."""
    goal = tolerance * jnp.linalg.norm(b)

    def goes_on(state: tuple[Array, ...]) -> Array:
        return (jnp.linalg.norm(state[2]) > goal) & (state[0] < max_steps)

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        steps, x, residual, direction, last = state
        z = precondition(residual)
        length = matmul(residual, z)
        direction = z + length / last * direction
        image = product(direction)
        rate = jnp.where(length == 0, 0, length / matmul(direction, image))
        return steps + 1, x + rate * direction, residual - rate * image, direction, length

    zeros = jnp.zeros_like(b)
    start: tuple[Array, ...] = (jnp.zeros((), int), zeros, b, zeros, jnp.ones((), b.dtype))
    steps, x, *_ = repeat(advance, goes_on, start)
    return x, steps


def conjugate_gradients(
    product: Product,
    b: Array,
    precondition: Product,
    tolerance: float | None,
    max_steps: int,
    remedy: str,
) -> Array:
    """The solution of `product(x) = b`. Warns unless `|residual| <= tolerance * |b|`."""
    size = jnp.maximum(jnp.linalg.norm(b), jnp.finfo(b.dtype).tiny)
    goal = default_tolerance(b.dtype) if tolerance is None else tolerance
    x, steps = approximate_solution(product, b, precondition, goal / 2, max_steps)
    # The residual that was carried along drifts from the true one, so that is measured. It cannot
    # fall below the rounding of the product itself.
    image = product(x)
    error, allowed = jnp.linalg.norm(image - b) / size, jnp.asarray(goal)
    if tolerance is None and (isinstance(error, jax.core.Tracer) or error > goal):
        allowed = _reachable(product, x, image, size)
    _report("The conjugate gradient method", remedy, error, allowed, steps)
    return x


def basis_size(k: int) -> int:
    """The vectors that `top_eigenpairs` holds for `k` pairs. It holds as many of their images."""
    return max(3 * k, min(6 * k, 96), 20)


class _Lanczos(NamedTuple):
    """The state of block Lanczos. Vectors are rows."""

    steps: Array
    error: Array  # the longest residual, over the matrix's norm
    filled: Array  # the rows of `basis` that are in use; the others are zero
    basis: Array
    images: Array
    values: Array  # the best so far
    vectors: Array
    residuals: Array


@jax.jit
def _next_block(state: _Lanczos, key: Array) -> Array:
    """Orthonormal rows that extend the basis by the residuals."""
    residuals, eps = state.residuals, jnp.finfo(state.basis.dtype).eps
    # Noise gives a new direction to a residual that has vanished, or that repeats another.
    noise = jax.random.normal(jax.random.fold_in(key, state.steps), residuals.shape, eps.dtype)
    block = per_group(residuals, reciprocal(jnp.linalg.norm(residuals, axis=1)))
    block += 64 * eps * noise / residuals.shape[1] ** 0.5
    for _ in range(2):  # once is not enough to keep them orthogonal
        block = jnp.linalg.qr((block - matmul(matmul(block, state.basis.T), state.basis)).T)[0].T
    return block


@jax.jit
def _extended(state: _Lanczos, block: Array, products: Array) -> _Lanczos:
    """Takes in a block. A full basis restarts from the best third of its Ritz vectors."""
    k, size = len(block), len(state.basis)
    basis, images = (
        jax.lax.dynamic_update_slice_in_dim(old, new, state.filled, 0)
        for old, new in ((state.basis, block), (state.images, products))
    )
    filled, projected = state.filled + k, matmul(basis, images.T)
    norm = jnp.linalg.norm(projected)
    # The rows that are not in use get the lowest eigenvalues.
    idle = jnp.where(jnp.arange(size) < filled, 0, jnp.where(norm > 0, 2 * norm, 1))
    values, mix = jnp.linalg.eigh(projected - jnp.diag(idle))
    values, mix = values[::-1], mix.T[::-1]
    largest = jnp.where(jnp.arange(size) < filled, jnp.abs(values), 0).max()
    vectors = matmul(mix[:k], basis)
    residuals = matmul(mix[:k], images) - per_group(vectors, values[:k])
    error = jnp.linalg.norm(residuals, axis=1).max() * reciprocal(largest)

    def restarted() -> tuple[Array, Array, Array]:
        kept = size // 3
        best = (jnp.pad(matmul(mix[:kept], a), [(0, size - kept), (0, 0)]) for a in (basis, images))
        return jnp.full_like(filled, kept), next(best), next(best)

    filled, basis, images = jax.lax.cond(
        filled + k > size, restarted, lambda: (filled, basis, images)
    )
    return _Lanczos(state.steps + 1, error, filled, basis, images, values[:k], vectors, residuals)


def top_eigenpairs(
    products: Product,
    shape: tuple[int, int],
    dtype: Any,
    key: Array,
    tolerance: float | None = None,
    max_steps: int = 100,
) -> tuple[Array, Array]:
    """The largest eigenvalues, and their vectors as rows, by restarted block Lanczos.

    A block finds repeated eigenvalues, which a single vector would miss. `products` maps the rows
    of any array [vector, n], and `shape` is that of the eigenvectors that are wanted.
    """
    (k, n), size = shape, basis_size(shape[0])
    if n <= size:
        values, vectors = jnp.linalg.eigh(products(jnp.eye(n, dtype=dtype)))
        return values[: -k - 1 : -1], vectors.T[: -k - 1 : -1]
    own, key = jax.random.split(key)
    start = jax.random.normal(own, shape, dtype)
    image, goal = products(start), jnp.asarray(tolerance or 0)
    if tolerance is None:
        goal = _reachable(products, start, image, jnp.linalg.norm(image))

    def advance(state: _Lanczos) -> _Lanczos:
        block = _next_block(state, key)
        return _extended(state, block, products(block))

    zero, empty = jnp.zeros((), int), jnp.zeros((size, n), start.dtype)
    first = _Lanczos(zero, empty[0, 0], zero, empty, empty, start[:, 0], start, image)
    # The first block misses the eigenvectors whose images are lost beside the largest one's.
    last = repeat(
        advance, lambda s: ((s.error > goal) | (s.steps < 2)) & (s.steps < max_steps), first
    )
    remedy = "Raise `max_steps` or `tolerance`."
    _report("The Lanczos method", remedy, last.error, goal, last.steps)
    return last.values, last.vectors


@jax.jit
def refined(values: Array, vectors: Array, images: Array) -> tuple[Array, Array]:
    """All eigenpairs of some `JᵀJ` in falling order, improved by their vectors' `images`.

    A decomposition loses the eigenvalues below the rounding of the largest. The image of a weak
    vector has far less rounding, since `J` shrinks it first. So the weak vectors are turned away
    from the strong ones, and their Schur complement is decomposed by itself.
    """
    cut = jnp.finfo(values.dtype).eps ** 0.5 * values[0]
    is_strong, projected = values > cut, matmul(vectors, images.T)
    coupling = jnp.where(is_strong[:, None] & ~is_strong, projected, 0)
    turn = per_group(coupling, reciprocal(jnp.where(is_strong, values, 0)))
    weak = jnp.where(is_strong[:, None] | is_strong, 0, projected) - matmul(coupling.T, turn)
    # The strong pairs stay out of the way, above all weak ones.
    found, mix = jnp.linalg.eigh(weak + jnp.diag(4 * cut * is_strong))
    mix = jnp.where(is_strong[:, None], jnp.diag(is_strong), mix.T[::-1] * ~is_strong)
    vectors = matmul(mix, vectors + matmul(turn - turn.T, vectors))
    return jnp.where(is_strong, values, found[::-1]), vectors


def quadrature(products: Product, probes: Array, steps: int) -> tuple[Array, Array]:
    """The nodes and weights [probe, step] of Gauss's rule for the spectrum that each probe sees.

    That is Lanczos quadrature (Golub and Meurant, 1994). The basis is not kept orthogonal, so a
    node may come twice, and the two then share its weight.
    """

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        return _lanczos_step(*state, products(state[2]))

    units = per_group(probes, reciprocal(jnp.linalg.norm(probes, axis=1)))
    zeros = jnp.zeros((len(probes), steps), probes.dtype)
    start: tuple[Array, ...] = (jnp.zeros((), int), jnp.zeros_like(units), units, zeros, zeros)
    *_, diagonal, beside = repeat(advance, lambda state: state[0] < steps, start)
    return _gauss_rule(diagonal, beside)


@jax.jit
def _lanczos_step(
    step: Array, before: Array, now: Array, diagonal: Array, beside: Array, images: Array
) -> tuple[Array, ...]:
    rest = images - per_group(before, beside[:, step - 1])
    own = (rest * now).sum(1)
    rest -= per_group(now, own)
    length, scale = (jnp.linalg.norm(a, axis=1) for a in (rest, images))
    # A probe whose Krylov space is exhausted goes on with zeros, whose nodes get no weight.
    length = jnp.where(length > 16 * jnp.finfo(length.dtype).eps * scale, length, 0)
    after = per_group(rest, reciprocal(length))
    return step + 1, now, after, diagonal.at[:, step].set(own), beside.at[:, step].set(length)


@jax.jit
@jax.vmap
def _gauss_rule(diagonal: Array, beside: Array) -> tuple[Array, Array]:
    is_reached = jnp.append(True, beside[:-1] > 0)
    upper = jnp.diag(beside[:-1], 1)
    matrix = jnp.diag(jnp.where(is_reached, diagonal, diagonal[0])) + upper + upper.T
    nodes, vectors = jnp.linalg.eigh(matrix)
    return nodes, vectors[0] ** 2
