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
from kfac_tags.blocks.factors import Factor, Form
from kfac_tags.blocks.layout import Block, Layout, Leaves
from kfac_tags.blocks.statistics import EstimatorState, Sums
from kfac_tags.kernels.polar import inverse_norms
from kfac_tags.kernels.products import narrowed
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

    grams = lax.platform_dependent(
        matrices, cpu=every_gram, default=lambda a: every_gram(narrowed(a))
    )

    def terms(block: Block) -> tuple[Sums, ...]:
        scale = inverse_norms(matrices[block.name]) ** 2
        left, right = (per_group(a, scale) for a in grams[block.name])
        own = Sums(left, right, (scale > 0).astype(layout.dtype))
        # The gradient holds the transposed uses of a tied weight already.
        transposed = jax.tree.map(jnp.zeros_like, Sums(right, left, scale))
        return (own, transposed) if block.tied else (own,)

    blocks = {block.name: terms(block) for block in layout.blocks}
    return EstimatorState(jnp.int32(statistics.FORMAT), jnp.ones((), layout.dtype), blocks, {})


def _grams(forms: Sequence[Form], stack: Array) -> tuple[Array, Array]:
    by_columns, by_rows = stack.transpose(2, 0, 1), stack.transpose(1, 0, 2)
    return forms[0].gram(by_columns, few=True), forms[1].gram(by_rows, few=True)


def roots(
    sums: EstimatorState, last: Pairs, damping: Setting, count: Array, devices: Devices
) -> Pairs:
    """`L` and `R` of each block at step `count`. One that is not finite stays as it was `last`."""
    arrays, tree = jax.tree.flatten(statistics.unscaled(sums))
    factors, dtype = list(map(Factor.of, arrays)), sums.weight.dtype
    widest = max((a.shape[1] for a in arrays if a.ndim == 3), default=1)
    # A damping that is known now saves the iterations that a smaller one would need.
    known = damping if isinstance(damping, int | float) else 0.0
    ridge = value_at(damping, count, dtype)

    def of_stack(stack: Array, scale: Array, ridge: Array) -> Array:
        width = stack.shape[1]
        # The block of a wider factor may hold all of its trace.
        most = widest if width in cut else width
        least = max(known, least_ridge(width, dtype)) / most
        return inverse_fourth_root(per_group(stack, scale), ridge, least)

    cut = {p.shape[1] for f in factors for p in f.pieces() if p.shape[1] < f.array.shape[1]}
    scales = [reciprocal(factor.diagonal().mean(-1)) for factor in factors]
    ridges = [jnp.maximum(ridge, least_ridge(a.shape[1], dtype)) for a in arrays]
    operands = [
        (piece, jnp.repeat(scale, len(piece) // len(scale)), jnp.full(len(piece), own))
        for factor, scale, own in zip(factors, scales, ridges)
        for piece in factor.pieces()
    ]
    found = iter(map_stacked(of_stack, operands, devices))

    def renewed(factor: Factor, scale: Array, old: Array) -> Array:
        if pieces := factor.pieces():
            new = factor.joined([next(found) for _ in pieces])
        else:
            new = (factor.scaled(scale) + jnp.maximum(ridge, least_ridge(1, dtype))) ** -0.25
        return jnp.where(jnp.isfinite(new.sum(tuple(range(1, new.ndim)), keepdims=True)), new, old)

    return jax.tree.unflatten(tree, map(renewed, factors, scales, jax.tree.leaves(last)))
