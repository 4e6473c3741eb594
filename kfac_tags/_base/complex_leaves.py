"""Complex parameters as pairs of real arrays, which is all that the rest of the library sees.

A real loss has no complex derivative, so its curvature is that of the two parts. A vector's complex
leaf holds its two parts in the same way. For a gradient, that is the conjugate of `jax.grad`'s.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class RealAndImag(NamedTuple):
    """Takes the place of a complex leaf."""

    real: Any
    imag: Any


def is_parts(node: Any) -> bool:
    """Whether a node of a pytree stands for a complex leaf."""
    return isinstance(node, RealAndImag)


def _is_complex(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.complexfloating)


def _parts(leaf: Any) -> RealAndImag:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return RealAndImag(*[leaf.update(dtype=jnp.finfo(leaf.dtype).dtype)] * 2)
    return RealAndImag(None, None) if leaf is None else RealAndImag(jnp.real(leaf), jnp.imag(leaf))


def split(tree: Any) -> Any:
    """`tree` with the `RealAndImag` of each complex leaf. A real tree is returned itself."""
    if not any(map(_is_complex, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda a: _parts(a) if _is_complex(a) else a, tree)


def split_like(vector: Any, like: Any) -> Any:
    """`vector` with `RealAndImag` wherever `like` has them, also if its own leaf is real there."""
    tree: Any
    nodes, tree = jax.tree.flatten(like, is_parts)
    if not any(map(is_parts, nodes)):
        return vector
    pairs = zip(nodes, tree.flatten_up_to(vector))
    return tree.unflatten(_parts(a) if is_parts(node) else a for node, a in pairs)


def _whole(parts: RealAndImag) -> Any:
    if isinstance(parts.real, jax.ShapeDtypeStruct):
        return parts.real.update(dtype=jnp.promote_types(parts.real.dtype, jnp.complex64))
    return None if parts.real is None else lax.complex(*parts)


def join(tree: Any) -> Any:
    """The inverse of `split`."""
    if not any(map(is_parts, jax.tree.leaves(tree, is_parts))):
        return tree
    return jax.tree.map(lambda a: _whole(a) if is_parts(a) else a, tree, is_leaf=is_parts)
