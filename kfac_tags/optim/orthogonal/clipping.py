"""Measures each gradient against the usual norm of those before it.

The moments then do not depend on the scale of the loss, and an outlier cannot fill them. An early
gradient also weighs no more in the slow momentum than a late one, which is far smaller.
"""

import jax.numpy as jnp
from jax import Array

from kfac_tags.blocks.layout import Leaves
from kfac_tags.kernels.reductions import dot

LONGEST = 2.0  # a gradient's norm after clipping, in usual norms
_LEAST_WEIGHT = 0.05  # of a new norm in the usual one, which is a running geometric mean
_MOST_RISE = 10.0  # a larger norm counts in the usual one as this many usual norms
_LARGEST_ELEMENT = 1e14  # whose square, summed over a model, still fits float32


def normalised(gradient: Leaves, usual_norm: Array, count: Array) -> tuple[Leaves, Array]:
    """`gradient` over `usual_norm` and clipped, and the next usual norm.

    That is not finite if `gradient` is not. A `usual_norm` of zero is not known yet.
    """
    is_known = usual_norm > 0
    divisor = jnp.where(is_known, usual_norm, 1)
    # The added zero keeps an infinite element from passing as a large one.
    bounded = {
        i: jnp.clip(a / divisor, -_LARGEST_ELEMENT, _LARGEST_ELEMENT) + 0 * a
        for i, a in gradient.items()
    }
    norm = jnp.sqrt(dot(bounded, bounded)).astype(usual_norm.dtype)
    weight = jnp.maximum(1 / (count + 1).astype(norm.dtype), _LEAST_WEIGHT)
    change = jnp.where(norm == 0, 1, jnp.minimum(norm, _MOST_RISE)) ** weight
    excess = jnp.where(is_known | (norm == 0), jnp.maximum(norm / LONGEST, 1), norm)
    clipped = {i: a / excess for i, a in bounded.items()}
    return clipped, jnp.where(is_known & jnp.isfinite(norm), usual_norm * change, norm)
