"""Directional derivatives by central differences, for a function whose rounding is not known.

A kernel with float32 operands may compute in TF32 or bfloat16. So no step length is right for all.
Several are tried, each pair is extrapolated to zero (Richardson), and the estimate is taken that
agrees best with its neighbour.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.numerics import ratio
from kfac_tags.kernels.products import widened

Arrays = list[Array]
_MOST_LENGTHS = 8  # each of which is twice the next, and at most half of an operand's size


def directional_derivative(
    function: Callable[[Arrays], Arrays], at: Arrays, direction: Arrays
) -> Arrays:
    """The derivative of `function` at `at` along `direction`."""
    eps = max(float(jnp.finfo(a.dtype).eps) for a in at)
    shortest = max(round(-math.log2(eps) / 3), 4)
    lengths = [2.0**-k for k in range(max(shortest - _MOST_LENGTHS, 0) + 1, shortest + 1)]
    speed = jnp.stack([ratio(_size([d]), _size([a]), _size([d])) for a, d in zip(at, direction)])
    unit = ratio(jnp.ones_like(speed[0]), speed.max(), 1)

    def moved(t: Array) -> Arrays:
        ends = [(a + t * unit * d).astype(a.dtype) for a, d in zip(at, direction)]
        return function(ends)

    def difference(t: Array) -> Arrays:
        # Masked logits are infinite at both ends, and do not move.
        ends = lax.map(moved, jnp.stack([t, -t]))
        return [jnp.where(a == b, 0, widened(a) - b) / (2 * t * unit) for a, b in ends]

    def refine(carry: Any, t: Array) -> tuple[Any, None]:
        coarse, last, best, least = carry
        fine = difference(t)
        new = [(4 * a - b) / 3 for a, b in zip(fine, coarse)]
        gap = ratio(_size([a - b for a, b in zip(new, last)], False), _size(new, False), jnp.inf)
        is_better = gap < least
        best = [jnp.where(is_better, (a + b) / 2, c) for a, b, c in zip(new, last, best)]
        return (fine, new, best, jnp.where(is_better, gap, least).astype(least.dtype)), None

    steps = jnp.asarray(lengths, unit.dtype)
    first = difference(steps[0])
    start = first, first, first, jnp.full_like(_size(first), jnp.inf)
    best = lax.scan(refine, start, steps[1:])[0][2]
    return [a.astype(like.dtype) for a, like in zip(best, function(at))]


def _size(arrays: Arrays, skips_masks: bool = True) -> Array:
    """The root mean square of `arrays`, whose elements that are not finite may count as zero."""
    flat = jnp.concatenate([widened(a).ravel() for a in arrays])
    return jnp.sqrt(jnp.mean(jnp.where(jnp.isfinite(flat) | (not skips_masks), flat, 0) ** 2))
