"""Solving and eigenvalues for a symmetric matrix that is known only by its products.

The loops run on the host, because a product may read a whole data set.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_tags._base import meshes
from kfac_tags._base.errors import ConvergenceWarning, check_count, check_number, warn

Product = Callable[[Array], Array]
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


def _report(method: str, error: float, tolerance: float, steps: int, remedy: str) -> None:
    if not error <= tolerance:
        warn(
            ConvergenceWarning(
                f"{method} did not converge: the relative residual is {float(error):.1e} after "
                f"{steps} steps, and the tolerance is {tolerance:.1e}. {remedy}"
            )
        )


def check_limits(tolerance: float | None, max_steps: int) -> None:
    """Raises unless these arguments of a solve are valid."""
    if tolerance is not None:
        check_number("tolerance", tolerance, lambda t: t > 0, "a positive number")
    check_count("max_steps", max_steps)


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

    def goes_on(state: tuple[Array, ...]) -> Array:
        return (jnp.linalg.norm(state[2]) > goal * size / 2) & (state[0] < max_steps)

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        steps, x, residual, direction, last = state
        z = precondition(residual)
        length = jnp.vdot(residual, z, precision="highest")
        direction = z + length / last * direction
        image = product(direction)
        rate = length / jnp.vdot(direction, image, precision="highest")
        return steps + 1, x + rate * direction, residual - rate * image, direction, length

    def report(error: Any, allowed: Any, steps: Any) -> None:
        _report("The conjugate gradient method", error, float(allowed), int(steps), remedy)

    zeros = jnp.zeros_like(b)
    state = advance((jnp.zeros((), int), zeros, b, zeros, jnp.ones((), b.dtype)))
    state = (state[0], *(jnp.where(b.any(), a, 0) for a in state[1:]))
    is_traced = isinstance(state[1], jax.core.Tracer)
    if is_traced:
        state = jax.lax.while_loop(goes_on, advance, state)
    while not is_traced and goes_on(state):
        state = advance(state)
    # The residual that was carried along drifts from the true one, so that is measured. It cannot
    # fall below the rounding of the product itself.
    image = product(state[1])
    error, allowed = jnp.linalg.norm(image - b) / size, jnp.asarray(goal)
    if tolerance is None and (is_traced or error > goal):
        allowed = _reachable(product, state[1], image, size)
    (functools.partial(jax.debug.callback, report) if is_traced else report)(
        error, allowed, state[0]
    )
    return state[1]


def top_eigenpairs(
    products: Product, start: np.ndarray, tolerance: float | None, max_steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """The largest eigenvalues, and their vectors as rows, by restarted block Lanczos.

    A block finds repeated eigenvalues, which a single vector would miss. `products` maps the rows
    of an array shaped like `start`.
    """
    k, new = len(start), start.astype(np.float64)
    basis, images = np.zeros((2, 0, start.shape[1]))
    error = np.inf
    if tolerance is None:
        image = products(jnp.asarray(start))
        tolerance = float(_reachable(products, jnp.asarray(start), image, jnp.linalg.norm(image)))
    for _ in range(max_steps):
        for _ in range(2):  # once is not enough to keep them orthogonal
            _, sizes, new = np.linalg.svd(new - new @ basis.T @ basis, full_matrices=False)
            new = new[sizes > 1e-8 * sizes.max()][: start.shape[1] - len(basis)]
        padded = np.pad(new, [(0, k - len(new)), (0, 0)]).astype(start.dtype)
        basis = np.vstack([basis, new])
        images = np.vstack([images, meshes.on_host(products(jnp.asarray(padded)))[: len(new)]])
        values, mix = np.linalg.eigh((basis @ images.T + images @ basis.T) / 2)
        values, mix = values[::-1], mix.T[::-1]
        vectors = mix[:k] @ basis
        new = mix[:k] @ images - values[:k, None] * vectors
        error = np.linalg.norm(new, axis=1).max() / max(np.abs(values).max(), 1e-300)
        if not error > tolerance or len(basis) == start.shape[1]:
            break
        if len(basis) >= max(6 * k, 20):
            basis, images = mix[: max(2 * k, 6)] @ basis, mix[: max(2 * k, 6)] @ images
    _report("The Lanczos method", error, tolerance, max_steps, "Raise `max_steps` or `tolerance`.")
    return values[:k].astype(start.dtype), vectors.astype(start.dtype)
