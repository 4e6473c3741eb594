"""Divisions that stay finite."""

from typing import Any

import jax.numpy as jnp
from jax import Array


def reciprocal(a: Array) -> Array:
    """`1 / a` of non-negative numbers, and 0 where that would not be finite."""
    tiny = a < jnp.finfo(a.dtype).tiny
    return jnp.where(tiny, 0, 1 / jnp.where(tiny, 1, a))


def ratio(a: Array | float, b: Array, otherwise: Any = 0) -> Array:
    """`a / b` where `b` is positive, and `otherwise` elsewhere."""
    return jnp.where(b > 0, a / jnp.where(b > 0, b, 1), otherwise)


def quotient(a: Array, b: Array) -> Array:
    """`a / b` for a `b` of either sign, and 0 where `b` is."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def per_group(array: Array, numbers: Array) -> Array:
    """`array` [group, ...] times one of `numbers` for each group."""
    return array * numbers.reshape(-1, *[1] * (array.ndim - 1))
