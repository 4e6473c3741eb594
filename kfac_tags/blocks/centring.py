"""Takes the mean score out of a Kronecker block, and keeps it a Kronecker product."""

import jax.numpy as jnp
from jax import Array

from kfac_tags.blocks import factors
from kfac_tags.blocks.statistics import Sums


def centred(sums: Sums, inputs: Array, outputs: Array) -> Sums:
    """The product with the partial traces of `A ⊗ B - (ā āᵀ) ⊗ (ḡ ḡᵀ)`.

    That is the covariance of the scores if either the inputs or the cotangents are the same in
    every row, and it is always positive semi-definite.

    Args:
        inputs, outputs: [group, n]; their outer products are the means' share of `sums`.
    """
    a, b = sums.inputs, sums.outputs
    mean_a, mean_b = (
        factors.gram(inputs[None], a.ndim == 2),
        factors.gram(outputs[None], b.ndim == 2),
    )
    share_a, share_b = (
        factors.trace(mean) * factors.reciprocal(factors.trace(whole))
        for mean, whole in ((mean_a, a), (mean_b, b))
    )
    left = 1 - share_a * share_b
    # What is left of a constant score is only rounding, which may be negative.
    real = left > 100 * jnp.finfo(a.dtype).eps
    a = factors.scaled(a - factors.scaled(mean_a, share_b), real)
    b = factors.scaled(b - factors.scaled(mean_b, share_a), real * factors.reciprocal(left))
    return Sums(a, b, sums.rows)
