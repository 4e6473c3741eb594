"""The matrix sign `msign(U S Vᵀ) ≈ U Vᵀ`, by the five Newton-Schulz steps of Muon.

The steps bring all but the smallest singular values to about 1, to within a third. That asks for
little precision, so an accelerator works in bfloat16. A CPU gains nothing from that.
"""

import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.numerics import per_group
from kfac_tags.kernels.products import matmul, widened

STEPS, COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)  # Jordan et al., 2024


def inverse_norms(stack: Array) -> Array:
    """One over the Frobenius norm of each matrix, and 0 where its squares are near underflow."""
    squares = (widened(stack).reshape(len(stack), -1) ** 2).sum(1)
    return jnp.where(squares < jnp.finfo(squares.dtype).tiny ** 0.75, 0, lax.rsqrt(squares))


def _multiplier(gram: Array) -> Array:
    """One step multiplies a matrix whose Gram matrix is `gram` by this."""
    a, b, c = COEFFICIENTS
    # In bfloat16 the coefficients would keep only three digits.
    first, second = widened(gram), widened(matmul(gram, gram))
    return (a * jnp.eye(gram.shape[-1], dtype=first.dtype) + b * first + c * second).astype(
        gram.dtype
    )


def msign(matrix: Array) -> Array:
    """The sign of each matrix of a stack [group, m, n]."""
    if matrix.shape[1] > matrix.shape[2]:
        return msign(matrix.mT).mT
    matrix = per_group(matrix, inverse_norms(matrix)).astype(matrix.dtype)
    for _ in range(STEPS):
        matrix = matmul(_multiplier(matmul(matrix, matrix.mT)), matrix)
    return matrix
