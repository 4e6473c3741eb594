"""Sums of outer products over the rows of a layer."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# Accelerators multiply float32 in fewer bits by default, and the factors then lose definiteness.
PRECISION = lax.Precision.HIGHEST

matmul = functools.partial(jnp.matmul, precision=PRECISION)
einsum = functools.partial(jnp.einsum, precision=PRECISION)


def product_rounding(dtype: Any) -> float:
    """The machine epsilon of a matrix product at JAX's default precision, on this platform."""
    bits = {"gpu": 10, "tpu": 7}.get(jax.default_backend(), 23)
    return 2.0**-bits if dtype == jnp.float32 else float(jnp.finfo(dtype).eps)


def widened(array: Array) -> Array:
    """`array` in at least float32."""
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def narrowed(tree: Any) -> Any:
    """`tree`, with bfloat16 in place of float32."""
    return jax.tree.map(lambda a: a.astype(jnp.bfloat16) if a.dtype == jnp.float32 else a, tree)


def split_matmul(left: Array, right: Array) -> Array:
    """A float32 product to 16 bits, from three products of bfloat16 halves.

    Tensor cores run those five times as fast as one in float32, and TF32 keeps only 11 bits. XLA's
    own algorithm of this kind does not compile for GPUs before Ampere.
    """

    def halves(array: Array) -> tuple[Array, Array]:
        # XLA may drop a conversion to bfloat16 and back, but not this rounding.
        high = lax.reduce_precision(array, exponent_bits=8, mantissa_bits=7)
        return high.astype(jnp.bfloat16), (array - high).astype(jnp.bfloat16)

    (a, b), (c, d) = halves(left), halves(right)
    product = functools.partial(matmul, preferred_element_type=jnp.float32)
    return product(a, d) + product(b, c) + product(a, c)


def outer_sum(left: Array, right: Array) -> Array:
    """[row, group, i] and [row, group, j] -> [group, i, j], summed in at least float32."""
    product = functools.partial(einsum, preferred_element_type=jnp.result_type(left, right, "f"))
    if left.shape[1] == 1:
        return product("ri,rj->ij", left[:, 0], right[:, 0])[None]
    return product("rgi,rgj->gij", left, right)


def gram(rows: Array) -> Array:
    """`outer_sum(rows, rows)`. An accelerator multiplies bfloat16 rows as they are, exactly."""
    if rows.dtype != jnp.bfloat16:
        return outer_sum(rows, rows)
    return lax.platform_dependent(
        rows, cpu=lambda a: gram(widened(a)), default=lambda a: outer_sum(a, a)
    )


def in_low_precision(function: Callable[[Any], Any], arrays: Any) -> Any:
    """`function(arrays)`, which an accelerator computes in bfloat16 and then widens again."""

    def on_accelerator(arrays: Any) -> Any:
        return jax.tree.map(widened, function(narrowed(arrays)))

    return lax.platform_dependent(arrays, cpu=function, default=on_accelerator)
