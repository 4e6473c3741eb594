"""Lets steps add up in 16-bit weights, although each may be too small to change them."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from kfac_tags.blocks.layout import Leaves

RESIDUAL_DTYPE = jnp.bfloat16  # It has the range for what float16 rounds away, too.


def is_narrow(dtype: Any) -> bool:
    """Whether weights of this type need a residual."""
    return jnp.finfo(dtype).bits < 32


def compensated(params: Leaves, steps: Leaves, residuals: Leaves) -> tuple[Leaves, Leaves]:
    """Steps that end on numbers of the parameters' types, and what they leave for the next ones.

    This is Kahan's summation. Leaves without a residual keep their steps.
    """

    def split(param: Array, step: Array, residual: Array) -> tuple[Array, Array]:
        if not is_narrow(param.dtype):
            return step, residual
        wanted, start = step + residual.astype(step.dtype), param.astype(step.dtype)
        # XLA may drop a conversion to the narrow type and back, but not this rounding.
        bits = jnp.finfo(step.dtype).nexp, jnp.finfo(param.dtype).nmant
        taken = lax.reduce_precision(start + wanted, *bits) - start
        return taken, (wanted - taken).astype(residual.dtype)

    pairs = {i: split(params[i], steps[i], residual) for i, residual in residuals.items()}
    return steps | {i: a for i, (a, _) in pairs.items()}, {i: a for i, (_, a) in pairs.items()}
