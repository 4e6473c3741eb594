"""Maps a function over a leading axis, so many elements at a time that memory stays bounded.

The function may run the user's model, whose kernels need have no rule for `vmap`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from kfac_tags._base import manual_axes


def map_model(function: Callable[[Any], Any], stacks: Any, at_once: int | None = None) -> Any:
    """`function` along the leading axis of `stacks`, on at most `at_once` elements together."""
    count = len(jax.tree.leaves(stacks)[0])
    if at_once is None or at_once >= count:
        return _together(function, stacks)
    found = lax.map(lambda chunk: _together(function, chunk), _chunks(stacks, at_once))
    return jax.tree.map(lambda a: lax.collapse(a, 0, 2)[:count], found)


def add_up(function: Callable[[Any], Any], stacks: Any, at_once: int = 1) -> Any:
    """The sum of the results of `map_model`, of which only those of one chunk are ever held.

    Unless `at_once` is 1, `function` must give zeros for the zeros that fill the last chunk.
    """

    def of_chunk(chunk: Any) -> Any:
        return jax.tree.map(lambda a: a.sum(0, a.dtype), _together(function, chunk))

    return add_chunks(of_chunk, stacks, at_once)


def add_chunks(of_chunk: Callable[[Any], Any], stacks: Any, at_once: int) -> Any:
    """The sum of a function of chunks of at most `at_once` elements. Zeros fill the last."""
    if at_once >= len(jax.tree.leaves(stacks)[0]):
        return of_chunk(stacks)
    chunks, compiled = _chunks(stacks, at_once), jax.jit(of_chunk)  # It is then traced only once.
    shapes = jax.eval_shape(compiled, jax.tree.map(lambda a: a[0], chunks))
    zeros = jax.tree.map(lambda a: manual_axes.zeros(a.shape, a), shapes)

    def add(sums: Any, chunk: Any) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, sums, compiled(chunk)), None

    return lax.scan(add, zeros, chunks)[0]


def _chunks(stacks: Any, most: int) -> Any:
    """[chunk, element, ...]: the fewest equal chunks, so that one program serves them all."""
    count = len(jax.tree.leaves(stacks)[0])
    chunks = -(-count // most)
    size = -(-count // chunks)
    filled = jax.tree.map(lambda a: padded(a, chunks * size), stacks)
    return jax.tree.map(lambda a: a.reshape(chunks, size, *a.shape[1:]), filled)


def padded(stack: Any, length: int) -> Any:
    """`stack`, filled with zeros up to that `length`."""
    widths = [(0, length - len(stack))] + [(0, 0)] * (stack.ndim - 1)
    return jnp.pad(stack, widths) if len(stack) < length else stack


def _together(function: Callable[[Any], Any], stacks: Any) -> Any:
    if len(jax.tree.leaves(stacks)[0]) == 1:
        return jax.tree.map(lambda a: a[None], function(jax.tree.map(lambda a: a[0], stacks)))
    try:
        return jax.vmap(function)(stacks)
    except Exception:  # A fault that is not about `vmap` is raised by the next attempt.
        return lax.map(function, stacks)
