"""The rows of each layer by example, so that one backward pass gives all their gradients."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags.blocks.factors import Kronecker
from kfac_tags.blocks.layout import Block, Layout, Leaves
from kfac_tags.estimation.passes.forward import Forward, Sites
from kfac_tags.estimation.per_example import rows
from kfac_tags.estimation.per_example.rows import Rows
from kfac_tags.graph_matcher.layers.matrices import Matrix
from kfac_tags.graph_matcher.params.uses import Use
from kfac_tags.kernels.products import outer_sum


class ExampleRows:
    """The blocks and the diagonals of `layout` in which no row of `forward` mixes examples.

    Attributes:
        count: the examples.
        matrices: those blocks, each with its matrix in `forward`.
        leaves: those diagonals.
        is_complete: whether that is all of `layout`.
    """

    def __init__(self, forward: Forward, layout: Layout) -> None:
        self._forward, self._layout, analysis = forward, layout, forward.analysis
        examples = analysis.examples
        self.count, self._places = examples.count, analysis.row_map.example_rows
        known = {(b.name, b.source.shape, b.source.leaves): b for b in layout.blocks}
        self.matrices: dict[Block, Matrix] = {}
        for matrix, block in zip(analysis.match.matrices, analysis.layout.blocks):
            same = known.get((block.name, block.source.shape, block.source.leaves))
            if same and all(use in self._places for use in matrix.uses):
                self.matrices[same] = matrix
        hidden = {*analysis.match.refused, *analysis.match.generic}
        hidden.update(
            *(u.source.leaves for u in analysis.match.elementwise if u not in self._places)
        )
        self.leaves = set(layout.diagonals).intersection(analysis.layout.diagonals) - hidden
        apart = len(self.matrices) + len(self.leaves)
        self.is_complete = apart == len(layout.blocks) + len(layout.diagonals)

    def read(self, block: Block, sites: Sites) -> list[Rows]:
        """The rows of each use of a block."""
        return [self._read(use, sites) for use in self.matrices[block].uses]

    def _read(self, use: Use, sites: Sites) -> Rows:
        return rows.read(self._forward, use, sites, self._places[use])

    def sides(self, block: Block, of_uses: list[Rows]) -> tuple[Array, Array]:
        """The result of `read` as two arrays, whose outer products make the block's gradient."""
        matrix, dtype = self.matrices[block], self._layout.dtype
        pairs = (rows.sides(matrix, use, own, dtype) for use, own in zip(matrix.uses, of_uses))
        a, b = (jnp.concatenate(side, -3) for side in zip(*pairs))
        return a, b

    def in_basis(self, block: Block, of_uses: list[Rows], basis: Kronecker) -> Array:
        """One example's gradient in the eigenvectors `basis`, by the cheaper order of products."""
        (a, b), sizes = self.sides(block, of_uses), block.source.shape[1:]
        if len(a) * sum(n * n for n in sizes) <= math.prod(sizes) * sum(sizes):
            return outer_sum(basis.inputs.rotate(a), basis.outputs.rotate(b))
        return basis.into_basis(outer_sum(a, b))

    def of_leaves(self, sites: Sites) -> Leaves:
        """Each example's gradient of the diagonals, [example, ...]."""
        layout = self._layout
        found = {i: jnp.zeros((self.count, *layout.shapes[i]), layout.dtype) for i in self.leaves}
        for use in self._forward.analysis.match.elementwise:
            if not self.leaves.isdisjoint(use.source.leaves):
                of_one = functools.partial(rows.gradient, use, layout.shapes, layout.dtype)
                parts = jax.vmap(of_one)(self._read(use, sites))
                found |= {i: found[i] + a for i, a in parts.items() if i in found}
        return found
