"""Sums over all layers, in programs that stay small however many layers there are."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from kfac_tags.kernels.barriers import stored
from kfac_tags.kernels.products import widened

OPERANDS = 32  # in one concatenation; the time to compile it grows with their square
_SMALL = 4096  # elements of a leaf such as a bias


def joined(vectors: Sequence[Array]) -> Array:
    """The concatenation of any number of small `vectors`."""
    parts = [
        stored(jnp.concatenate(vectors[i : i + OPERANDS])) for i in range(0, len(vectors), OPERANDS)
    ]
    return parts[0] if len(parts) == 1 else joined(parts)


def total(arrays: Iterable[Any]) -> Array:
    """The sum of all elements of small `arrays`.

    XLA would copy a chain of additions into every kernel that uses it, and compile for longer.
    """
    return joined([jnp.ravel(a) for a in arrays] or [jnp.zeros(1)]).sum()


def dot(a: Mapping[int, Array], b: Mapping[int, Array]) -> Array:
    """The inner product over the leaves of `a`, in at least float32."""
    small = [i for i in sorted(a) if a[i].size <= _SMALL]
    pairs = [(a[i], b[i]) for i in a if a[i].size > _SMALL]
    if small:
        # All products with one vector share this concatenation, and need no kernel for each leaf.
        pairs.append((joined([a[i].ravel() for i in small]), joined([b[i].ravel() for i in small])))
    return total((widened(left) * right).sum() for left, right in pairs)
