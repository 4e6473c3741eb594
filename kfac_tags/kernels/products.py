"""Sums of outer products over the rows of a layer."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# Accelerators multiply float32 in fewer bits by default, and the factors then lose definiteness.
PRECISION = lax.Precision.HIGHEST
_STRIP = 336  # columns in each strip of a symmetric product; narrower ones lose what they save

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


def gram(rows: Array, few: bool = False) -> Array:
    """`outer_sum(rows, rows)`.

    An accelerator multiplies bfloat16 rows as they are, which is exact. A CPU skips most of the
    lower half of a wide product, unless the rows are `few`.
    """
    strips = 1 if few else min(round(rows.shape[-1] / _STRIP), 8)
    if strips < 2 and rows.dtype != jnp.bfloat16:
        return outer_sum(rows, rows)
    return lax.platform_dependent(
        rows,
        cpu=lambda a: _by_strips(widened(a), max(strips, 1)),
        default=lambda a: outer_sum(a, a),
    )


def _by_strips(rows: Array, count: int) -> Array:
    n = rows.shape[-1]
    edges = [16 * round(i * n / count / 16) for i in range(count)] + [n]
    return mirrored(
        [outer_sum(rows[..., a:b], rows[..., a:]) for a, b in itertools.pairwise(edges)]
    )


def mirrored(upper: Sequence[Array]) -> Array:
    """The symmetric matrix whose strips, from the diagonal to the right, are `upper`."""
    edges = list(itertools.accumulate((strip.shape[-2] for strip in upper), initial=0))
    full = []
    for i, (a, b) in enumerate(itertools.pairwise(edges)):
        left = [strip[..., a - at : b - at].mT for strip, at in zip(upper[:i], edges)]
        full.append(jnp.concatenate([*left, upper[i]], axis=-1))
    return jnp.concatenate(full, axis=-2)
