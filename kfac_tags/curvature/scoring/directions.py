"""A direction is the inverse curvature times a query's gradient. Its blocks may have a low rank."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from kfac_tags.blocks.layout import Block, Layout, Leaves
from kfac_tags.estimation.per_example.squares import Parts
from kfac_tags.kernels.products import matmul
from kfac_tags.kernels.solvers import eigh


class LowRank(NamedTuple):
    """The block `left @ right`."""

    left: Array  # [..., group, in, rank]
    right: Array  # [..., group, rank, out]


Direction = dict[str, Array | LowRank]  # by the name of each block and diagonal


def _size(block: Block, rank: int | None) -> int:
    groups, *sizes = block.source.shape
    return groups * (rank * sum(sizes) if _is_cut(block, rank) and rank else math.prod(sizes))


def _is_cut(block: Block, rank: int | None) -> bool:
    return rank is not None and rank < min(block.source.shape[1:])


def count_bytes(layout: Layout, rank: int | None) -> int:
    """The bytes of one query's direction."""
    sizes = [_size(block, rank) for block in layout.blocks]
    sizes += [math.prod(layout.shapes[i]) for i in layout.diagonals]
    return sum(sizes) * layout.dtype.itemsize


def truncated(layout: Layout, parts: Parts, rank: int | None) -> Direction:
    """`parts`, with only the `rank` largest singular values of each block."""
    cut = (block.name for block in layout.blocks if _is_cut(block, rank))
    return {**parts, **{name: _leading(parts[name], rank) for name in cut if rank}}


def _leading(matrix: Array, rank: int) -> LowRank:
    """The best approximation of `matrix` that has this `rank`.

    It comes from the eigenvectors of the smaller Gram matrix, which cost a fraction of a singular
    value decomposition.
    """
    if matrix.shape[1] > matrix.shape[2]:
        left, right = _leading(matrix.mT, rank)
        return LowRank(right.mT, left.mT)
    # Scaled, the squares neither overflow nor vanish. A NaN stays in the second factor.
    scaled = jnp.nan_to_num(matrix / jnp.abs(matrix).max((1, 2), keepdims=True))
    vectors = eigh(matmul(scaled, scaled.mT))[1][..., -rank:]
    return LowRank(vectors, matmul(vectors.mT, matrix))


def as_leaves(layout: Layout, direction: Direction) -> Leaves:
    """One query's `direction`, shaped like the trained parameters."""
    whole = {k: matmul(*a) if isinstance(a, LowRank) else a for k, a in direction.items()}
    return layout.assemble(lambda block: whole[block.name], lambda i: whole[layout.names[i]])
