"""The products of each example's gradient with the directions of many queries."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags.blocks.layout import Layout
from kfac_tags.curvature.scoring.directions import Direction, LowRank, as_leaves
from kfac_tags.curvature.scoring.examples import ExampleLosses
from kfac_tags.estimation.passes import by_example
from kfac_tags.estimation.per_example.example_rows import ExampleRows
from kfac_tags.estimation.per_example.rows import is_lookup
from kfac_tags.kernels.products import einsum

ELEMENTS = 2**26  # of one block's gradients that are held at once


def products(
    examples: ExampleLosses, layout: Layout, directions: Direction, per_token: bool
) -> Array:
    """[example, query], and then the positions if `per_token`. `directions` are stacked.

    One backward pass serves all queries where it gives each example's gradient. Otherwise each
    query takes a pass in forward mode.
    """
    forward, rows = examples.forward, ExampleRows(examples.forward, layout)
    if per_token or not rows.is_complete or _is_mostly_tables(rows, directions):
        gather = by_example.positions if per_token else by_example.totals

        def slopes(direction: Direction) -> Array:
            leaves = as_leaves(layout, direction)
            return gather(forward, by_example.value_slopes(forward, examples.cotangents, leaves))

        return lax.map(slopes, directions).swapaxes(0, 1)
    sites, found = forward.pull(examples.cotangents)[1], []
    for block in layout.blocks:
        a, b = rows.sides(block, rows.read(block, sites))
        found.append(_of_block(a, b, directions[block.name]))
    for name, each in layout.named(rows.of_leaves(sites)).items():
        found.append(_inner(each, jnp.asarray(directions[name])))
    return jnp.asarray(sum(found))


def _inner(gradients: Array, directions: Array) -> Array:
    return einsum("ep,qp->eq", lax.collapse(gradients, 1), lax.collapse(directions, 1))


def _is_mostly_tables(rows: ExampleRows, directions: Direction) -> bool:
    """Whether the gradients of lookups, which are dense, cost more than a pass for each query."""
    work = {True: 0, False: 0}
    for use in (use for matrix in rows.matrices.values() for use in matrix.uses):
        work[is_lookup(use)] += math.prod(use.y.stacked_shape) * use.source.shape[1]
    return work[True] > len(jax.tree.leaves(directions)[0]) * work[False]


def _of_block(a: Array, b: Array, directions: Array | LowRank) -> Array:
    """`a` and `b` are [example, repeat, group, n], and `directions` are [query, group, in, out]."""
    if isinstance(directions, LowRank):
        left = einsum("ergi,qgik->erqgk", a, directions.left)
        return (left * einsum("ergo,qgko->erqgk", b, directions.right)).sum((1, 3, 4))
    (count, repeats, groups, inputs), outputs = a.shape, b.shape[-1]
    if repeats == 1 and len(directions) < inputs:
        return (einsum("egi,qgio->eqgo", a[:, 0], directions) * b).sum((2, 3))

    def of_strip(a: Array, directions: Array) -> Array:
        return _inner(einsum("ergi,ergo->egio", a, b), directions)

    # Strips of the inputs, unlike some of the examples, give work to all devices of a mesh.
    width = max(ELEMENTS // (count * groups * outputs), 1)
    if width >= inputs:
        return of_strip(a, directions)

    def strip(start: Array) -> Array:
        own = lax.dynamic_slice_in_dim(a, start, width, 3)
        return of_strip(own, lax.dynamic_slice_in_dim(directions, start, width, 2))

    whole = inputs - inputs % width
    found = lax.map(strip, jnp.arange(0, whole, width)).sum(0)
    return found + of_strip(a[..., whole:], directions[:, :, whole:])
