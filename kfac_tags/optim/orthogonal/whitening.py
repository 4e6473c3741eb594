"""The factors of the hidden blocks from their gradients, and the roots of any factors."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.devices import Devices
from kfac_tags._base.numerics import per_group, reciprocal
from kfac_tags.blocks import statistics
from kfac_tags.blocks.factors import Dense, Factor, Form
from kfac_tags.blocks.layout import Block, Layout, Leaves
from kfac_tags.blocks.statistics import EstimatorState, Sums
from kfac_tags.kernels.polar import inverse_norms
from kfac_tags.kernels.products import in_low_precision
from kfac_tags.kernels.roots import inverse_fourth_root, least_ridge
from kfac_tags.kernels.stacks import map_stacked
from kfac_tags.optim.schedules import Setting, value_at

Pairs = dict[str, tuple[Array, Array]]  # for the inputs and the outputs of each block


def identities(layout: Layout) -> Pairs:
    """Roots that whiten nothing."""

    def identity(shape: tuple[int, ...]) -> Array:
        return Factor.of(jnp.zeros(shape, layout.dtype)).identity()

    shapes = {block.name: block.factor_shapes for block in layout.blocks}
    return {name: (identity(left), identity(right)) for name, (left, right) in shapes.items()}


def gradient_sums(layout: Layout, gradient: Leaves, devices: Devices) -> EstimatorState:
    """The sums of one step: `G Gᵀ / ‖G‖²` and `Gᵀ G / ‖G‖²` for each block's gradient `G`."""
    alike = collections.defaultdict(list)
    for block in layout.blocks:
        alike[block.forms].append(block)
    matrices = {b.name: b.source.gather(gradient, layout.dtype) for b in layout.blocks}

    def every_gram(matrices: dict[str, Array]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for forms, blocks in alike.items():
            operands = [(matrices[block.name],) for block in blocks]
            pairs = map_stacked(functools.partial(_grams, forms), operands, devices)
            found |= {block.name: pair for block, pair in zip(blocks, pairs)}
        return found

    grams = in_low_precision(every_gram, matrices)

    def orientations(block: Block) -> tuple[Sums, ...]:
        scale = inverse_norms(matrices[block.name]) ** 2
        left, right = (per_group(a, scale) for a in grams[block.name])
        own = Sums(left, right, (scale > 0).astype(layout.dtype))
        # The gradient holds the transposed uses of a tied weight already.
        transposed = jax.tree.map(jnp.zeros_like, Sums(right, left, scale))
        return (own, transposed) if block.tied else (own,)

    blocks = {block.name: orientations(block) for block in layout.blocks}
    return EstimatorState(jnp.int32(statistics.FORMAT), jnp.ones((), layout.dtype), blocks, {})


def _grams(forms: Sequence[Form], stack: Array) -> tuple[Array, Array]:
    by_columns, by_rows = stack.transpose(2, 0, 1), stack.transpose(1, 0, 2)
    return forms[0].gram(by_columns), forms[1].gram(by_rows)


def roots(
    sums: EstimatorState, last: Pairs, damping: Setting | None, count: Array, devices: Devices
) -> Pairs:
    """`L` and `R` of each block at step `count`. One that is not finite stays as it was `last`."""
    arrays, tree = jax.tree.flatten(statistics.unscaled(sums))
    # A damping that is known now saves the iterations that a smaller one would need.
    known = damping if isinstance(damping, int | float) else 0.0
    root = functools.partial(_root, value_at(damping, count, sums.weight.dtype), known)
    # A bias makes an input factor one wider than the others, which can join its stack.
    widths = {a.shape[1] for a in arrays if Factor.of(a).form is Dense}

    def operands(array: Array) -> tuple[Array, Array]:
        n = array.shape[1]
        joins = Factor.of(array).form is Dense and n + 1 in widths
        padded = jnp.pad(array, [(0, 0), (0, 1), (0, 1)]) if joins else array
        return padded, jnp.full(len(array), n, array.dtype)

    def if_finite(found: tuple[Array, Array], old: Array) -> Array:
        new, is_finite = found
        fitted = lax.slice(new, [0] * old.ndim, old.shape)
        return jnp.where(is_finite.reshape(-1, *[1] * (old.ndim - 1)), fitted, old)

    found = map_stacked(root, list(map(operands, arrays)), devices)
    return jax.tree.unflatten(tree, map(if_finite, found, jax.tree.leaves(last)))


def _root(damping: Array, least_damping: float, array: Array, widths: Array) -> tuple[Array, Array]:
    """`(A / mean eigenvalue + damping · I)^(-1/4)` of a stored factor, and whether it is finite.

    `widths` are those of the groups, which zeros may have padded.
    """
    factor, n = Factor.of(array), array.shape[1]
    factor = Factor.of(factor.scaled(widths * reciprocal(factor.trace())))
    floor = least_ridge(n if factor.pieces() else 1, array.dtype)
    ridge, least = jnp.maximum(damping, floor), max(least_damping, floor)
    pieces = [inverse_fourth_root(piece, ridge, least, n) for piece in factor.pieces()]
    root = factor.joined(pieces) if pieces else (factor.array + ridge) ** -0.25
    return root, jnp.isfinite(root.reshape(len(root), -1).sum(1))
