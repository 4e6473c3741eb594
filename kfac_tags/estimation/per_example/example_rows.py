"""The rows of each layer by example, so that one backward pass gives all their gradients."""

import functools
import math
import operator
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags.blocks.factors import Kronecker
from kfac_tags.blocks.layout import Block, Layout, Leaves
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.per_example import rows
from kfac_tags.graph_matcher.layers.matrices import Matrix
from kfac_tags.graph_matcher.params.uses import Use
from kfac_tags.kernels.products import outer_sum
from kfac_tags.tracer.graph import Var

Sites = Mapping[Var, Array]  # the cotangent of each layer's output
Pairs = list[tuple[Array, Array]]  # for each use of a block, two arrays [..., repeat, group, n]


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
        examples = analysis.batch_axes.examples
        self.count, self._places = examples.count, examples.of_use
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

    def _by_example(self, use: Use, array: Array) -> Array:
        return rows.by_example(array, self._places[use])

    def read(self, block: Block, sites: Sites) -> Pairs:
        """The inputs and the cotangents of a block, each with the examples as its leading axis."""
        matrix, pairs = self.matrices[block], []
        for use in matrix.uses:
            # Padding that the loss ignores may hold anything.
            x = jnp.nan_to_num(rows.inputs(use, self._forward.input_of(use)), posinf=0, neginf=0)
            g = rows.cotangents(matrix, use, sites[use.y], self._layout.dtype)
            pairs.append((self._by_example(use, x), self._by_example(use, g)))
        return pairs

    def sides(self, block: Block, pairs: Pairs) -> Pairs:
        """Turns the result of `read` into vector pairs whose outer products make the gradient."""
        matrix, found = self.matrices[block], []
        for use, (x, g) in zip(matrix.uses, pairs):
            x = rows.features(matrix, use, x, self._layout.dtype)
            found.append((x, g) if use in matrix.terms[0] else (g, x))
        return found

    def in_basis(self, block: Block, pairs: Pairs, basis: Kronecker) -> Array:
        """One example's gradient in the eigenvectors `basis`, from its inputs and cotangents."""
        sides, sizes = self.sides(block, pairs), block.source.shape[1:]
        repeats = sum(len(a) for a, _ in sides)
        rotates_rows = repeats * sum(n * n for n in sizes) <= math.prod(sizes) * sum(sizes)
        if rotates_rows:
            sides = [(basis.inputs.rotate(a), basis.outputs.rotate(b)) for a, b in sides]
        gradient = functools.reduce(operator.add, (outer_sum(*pair) for pair in sides))
        return gradient if rotates_rows else basis.into_basis(gradient)

    def of_leaves(self, sites: Sites) -> Leaves:
        """Each example's gradient of the diagonals, [example, ...]."""
        layout = self._layout
        found = {i: jnp.zeros((self.count, *layout.shapes[i]), layout.dtype) for i in self.leaves}
        for use in self._forward.analysis.match.elementwise:
            if not self.leaves.isdisjoint(use.source.leaves):
                x = self._forward.input_of(use) if use.x else None
                grads = rows.elementwise_gradients(use, x, sites[use.y], layout.dtype)
                sums = self._by_example(use, grads).sum(1)[..., None]
                scatter = functools.partial(use.source.scatter, shapes=layout.shapes)
                parts = jax.vmap(scatter)(rows.times(sums, use.source.slope()))
                found |= {i: found[i] + a for i, a in parts.items() if i in found}
        return found
