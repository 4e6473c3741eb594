"""The two factors of each hidden matrix, as running sums over its gradients, and their roots.

The factor of the short side is a matrix, and that of the long side is mostly only a diagonal.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags._base.devices import Devices
from kfac_tags._base.numerics import per_group, reciprocal
from kfac_tags.blocks.factors import Dense, Diagonal, Factor, Form
from kfac_tags.blocks.layout import Layout, Leaves
from kfac_tags.kernels.padding import corner, few_shapes, padded_to
from kfac_tags.kernels.products import einsum, in_low_precision
from kfac_tags.kernels.roots import inverse_cube_root, least_ridge
from kfac_tags.kernels.stacks import map_stacked
from kfac_tags.optim.schedules import Due, Setting, is_due, value_at

FORMAT = 4  # of the orthogonal rule's state; `migration.py` reads the earlier ones
ROOT_PERIOD = 32  # Fresher roots gain less than they cost.
Pairs = dict[str, tuple[Array, Array]]  # for the inputs and the outputs of each block


class FactorSums(NamedTuple):
    """Every release looks for the format of a state here, beside its sums."""

    format: Array
    blocks: Pairs


def init(layout: Layout) -> tuple[FactorSums, Pairs]:
    """Empty sums, and roots that whiten nothing."""

    def zeros(shapes: Sequence[tuple[int, ...]]) -> tuple[Array, Array]:
        return jnp.zeros(shapes[0], layout.dtype), jnp.zeros(shapes[1], layout.dtype)

    sums = {block.name: zeros(block.factor_shapes) for block in layout.blocks}
    roots = jax.tree.map(lambda a: Factor.of(a).identity(), sums)
    return FactorSums(jnp.int32(FORMAT), sums), roots


def of_gradient(layout: Layout, gradient: Leaves, devices: Devices) -> Pairs:
    """`G Gᵀ / ‖G‖²` and `Gᵀ G / ‖G‖²` for each block's gradient `G`."""
    matrices = {b: b.source.gather(gradient, layout.dtype) for b in layout.blocks}
    if devices.count == 1:  # Stacks would only be copied.
        return {b.name: _grams(b.forms, a) for b, a in matrices.items()}
    found: Pairs = {}
    for forms in dict.fromkeys(b.forms for b in matrices):
        alike = {b.name: (a,) for b, a in matrices.items() if b.forms == forms}
        pairs = map_stacked(functools.partial(_grams, forms), list(alike.values()), devices)
        found |= zip(alike, pairs)
    return found


@functools.partial(jax.jit, static_argnums=0)
def _grams(forms: Sequence[Form], stack: Array) -> tuple[Array, Array]:
    def gram(form: Form, stack: Array, side: int) -> Array:
        if form is Dense:  # A CPU would copy the transposed stack that `form.gram` takes.
            spec = "gik,gjk->gij" if side == 1 else "gki,gkj->gij"
            return einsum(spec, stack, stack, preferred_element_type=dtype)
        if form is Diagonal:
            return (stack.astype(dtype) ** 2).sum(3 - side)
        return form.gram(stack.transpose(3 - side, 0, side))

    def both(stack: Array) -> tuple[Array, Array]:
        return gram(forms[0], stack, 1), gram(forms[1], stack, 2)

    dtype, scale = stack.dtype, reciprocal((stack**2).sum((1, 2)))
    left, right = in_low_precision(both, stack)
    return per_group(left, scale), per_group(right, scale)


def without_bias(layout: Layout, factors: Pairs) -> Pairs:
    """The blocks' part of K-FAC's `factors`, in which a bias is one more input."""
    return {
        block.name: (corner(block.factor_shapes[0], factors[block.name][0]), factors[block.name][1])
        for block in layout.blocks
        if block.name in factors
    }


def roots_due(count: Array, period: int | None) -> Due:
    """Whether step `count` renews the roots. By default, that is more often at the start."""
    if period is not None:
        return is_due(count, period, 1)
    is_power_of_two = (count & (count - 1) == 0) & (count % 4 == 0)
    return is_power_of_two | (count % ROOT_PERIOD == 0)


def roots(
    sums: Pairs, last: Pairs, damping: Setting | None, count: Array, devices: Devices
) -> Pairs:
    """`L` and `R` of each block at step `count`. One that is not finite stays as it was `last`."""
    arrays, tree = jax.tree.flatten(sums)
    if not arrays:
        return last
    ridge = value_at(damping, count, arrays[0].dtype)
    # A damping that is known now saves the iterations that a smaller one would need.
    root = functools.partial(_root, ridge, damping if isinstance(damping, int | float) else 0.0)
    shapes = {i: a.shape for i, a in enumerate(arrays) if a.ndim == 3}
    dense = {i: shape for i, shape in shapes.items() if Factor.of(arrays[i]).form is Dense}
    # Spread over its period, a root takes about one product for each step.
    shapes |= zip(dense, few_shapes(list(dense.values()), lambda n, _: n**3))
    operands = [
        (padded_to(shape, arrays[i]), jnp.full(shape[0], arrays[i].shape[1], ridge.dtype))
        for i, shape in shapes.items()
    ]
    found = dict(zip(shapes, map_stacked(root, operands, devices)))
    new = (
        _if_finite(*found[i], old) if i in found else _diagonal_root(ridge, arrays[i], old)
        for i, old in enumerate(jax.tree.leaves(last))
    )
    return jax.tree.unflatten(tree, new)


def _root(damping: Array, least_damping: float, array: Array, widths: Array) -> tuple[Array, Array]:
    """`(A / mean eigenvalue + damping · I)^(-1/3)` of a stored factor, and the sum of its elements.

    `widths` are those of the groups, which zeros may have padded.
    """
    factor, n = Factor.of(array), array.shape[1]
    factor = Factor.of(factor.scaled(widths * reciprocal(factor.trace())))
    floor = least_ridge(n, array.dtype)
    ridge, least = jnp.maximum(damping, floor), max(least_damping, floor)
    root = factor.joined([inverse_cube_root(piece, ridge, least, n) for piece in factor.pieces()])
    return root, root.sum((1, 2))


@jax.jit
def _if_finite(root: Array, total: Array, old: Array) -> Array:
    return jnp.where(jnp.isfinite(total)[:, None, None], corner(old.shape, root), old)


@jax.jit
def _diagonal_root(damping: Array, sums: Array, old: Array) -> Array:
    ridge = jnp.maximum(damping, least_ridge(1, sums.dtype))
    root = (per_group(sums, sums.shape[1] * reciprocal(sums.sum(1))) + ridge) ** (-1 / 3)
    return jnp.where(jnp.isfinite(root), root, old)
