"""The running sums that the curvature is estimated from."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags.blocks import factors
from kfac_tags.blocks.layout import Block, Layout

FORMAT = 1


class Sums(NamedTuple):
    """Sums over the rows of a block. `outputs` is multiplied by the weight of its batch."""

    inputs: Array
    outputs: Array
    rows: Array  # [group]


class EstimatorState(NamedTuple):
    """Decayed sums over batches, keyed by parameter path.

    Each sum is divided by a total that decays with it, so the averages have no bias.
    """

    format: Array
    weight: Array  # the loss values of non-zero weight
    blocks: dict[str, tuple[Sums, ...]]  # a second entry holds the transposed uses of a weight
    diagonals: dict[str, Array]


class Curvature(NamedTuple):
    """The estimate: an input and an output factor for each block, and the diagonals."""

    blocks: dict[str, tuple[Array, Array]]
    diagonals: dict[str, Array]


def empty_state(layout: Layout) -> EstimatorState:
    def zeros(shape: tuple[int, ...]) -> Array:
        return jnp.zeros(shape, layout.dtype)

    def sums(block: Block) -> tuple[Sums, ...]:
        shapes = block.factor_shapes
        terms = (shapes, shapes[::-1]) if block.tied else (shapes,)
        return tuple(Sums(zeros(a), zeros(b), zeros(a[:1])) for a, b in terms)

    blocks = {block.name: sums(block) for block in layout.blocks}
    diagonals = {layout.names[i]: zeros(layout.shapes[i]) for i in layout.diagonals}
    return EstimatorState(jnp.asarray(FORMAT, jnp.int32), zeros(()), blocks, diagonals)


def is_finite(state: EstimatorState) -> Array:
    # No element of a factor is larger than its diagonal, so the trace speaks for all.
    parts = [factors.diagonal_of(a) for t in state.blocks.values() for s in t for a in s[:2]]
    return jnp.isfinite(factors.total([*parts, *state.diagonals.values(), state.weight]))


def accumulate(
    old: EstimatorState, new: EstimatorState, decay: Any, keep: Any = True
) -> EstimatorState:
    """`decay * old + new` if `keep`, and else `old`."""
    sums = jax.tree.map(lambda a, b: jnp.where(keep, decay * a + b, a), old[1:], new[1:])
    return EstimatorState(old.format, *sums)


def estimate(state: EstimatorState) -> Curvature:
    per_value = factors.reciprocal(state.weight)

    def pair(sums: Sums) -> tuple[Array, Array]:
        return factors.scaled(sums.inputs, factors.reciprocal(sums.rows)), sums.outputs * per_value

    def block(terms: tuple[Sums, ...]) -> tuple[Array, Array]:
        return pair(terms[0]) if len(terms) == 1 else _merge(pair(terms[0]), pair(terms[1])[::-1])

    return Curvature(
        {name: block(terms) for name, terms in state.blocks.items()},
        # A centred diagonal is a difference, which noise can take below zero.
        {name: jnp.maximum(sums * per_value, 0) for name, sums in state.diagonals.items()},
    )


def _merge(*products: tuple[Array, Array]) -> tuple[Array, Array]:
    """One Kronecker product with the partial traces of a sum of them.

    Adding the factors instead would mix inputs with cotangents, which scale differently.
    """
    left = sum(factors.scaled(a, factors.trace(b)) for a, b in products)
    right = sum(factors.scaled(b, factors.trace(a)) for a, b in products)
    assert isinstance(left, Array) and isinstance(right, Array)
    return factors.scaled(left, factors.reciprocal(factors.trace(left))), right


def total_trace(curvature: Curvature) -> Array:
    traces = [factors.trace(a) * factors.trace(b) for a, b in curvature.blocks.values()]
    return factors.total([*traces, *curvature.diagonals.values()])


def multiply(layout: Layout, curvature: Curvature, leaves: Any) -> dict[int, Array]:
    """The product of `curvature`, or of its inverse factors, with the trained `leaves`."""

    def to_block(block: Block, array: Array) -> Array:
        left, right = curvature.blocks[block.name]
        return factors.multiply(left, array, right)

    return layout.apply(leaves, to_block, lambda i, a: a * curvature.diagonals[layout.names[i]])
