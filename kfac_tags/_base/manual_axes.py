"""The types of values inside `shard_map`, which say over which of its axes a value may differ."""

from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def varying(aval: Any) -> frozenset[Hashable]:
    """The axes of a `shard_map` over which values of this type may differ."""
    manual = getattr(aval, "manual_axis_type", None)
    return frozenset() if manual is None else manual.varying


def vary(a: Any, axes: Iterable[Hashable]) -> Any:
    """`a`, typed as differing over `axes`. A derivative with respect to it is not summed."""
    missing = tuple(axis for axis in axes if axis not in varying(jax.typeof(a)))
    return lax.pcast(a, missing, to="varying") if missing else a


def typed_like(a: Array, like: Array) -> Array:
    """`a` with the dtype of `like`, which differs over the same axes."""
    return vary(a.astype(like.dtype), varying(jax.typeof(like)))


def zeros(shape: tuple[int, ...], like: Any) -> Array:
    """Zeros with the dtype of the abstract value `like`, which differ over the same axes."""
    return vary(jnp.zeros(shape, like.dtype), varying(like))
