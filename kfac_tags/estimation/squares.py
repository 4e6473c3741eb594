"""Squares of each example's gradient in the blocks' eigenbases, from one backward pass.

EK-FAC sums them over the examples. Self-influence and predictive variances sum them over the
parameters. The gradients themselves are built for a few examples at a time, or not at all.
"""

import collections
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags.blocks.factors import Kronecker
from kfac_tags.blocks.layout import Block, Layout
from kfac_tags.estimation import rows
from kfac_tags.estimation.by_example import Cotangents, only
from kfac_tags.estimation.forward import Forward, Leaves
from kfac_tags.graph_matcher.matrices import Matrix
from kfac_tags.graph_matcher.uses import Use
from kfac_tags.kernels.products import einsum, outer_sum

Bases = Mapping[str, tuple[Array, Array]]  # the eigenvectors of each block's factors
Parts = dict[str, Array]  # by the name of each block and each diagonal
_ELEMENTS = 2**22  # of the gradients that are held at once


class Squares:
    """For each block and diagonal of `layout`, the squares summed over the examples.

    With `weights`, shaped like those, it is their weighted sum for each example instead.
    """

    def __init__(
        self, forward: Forward, layout: Layout, bases: Bases, weights: Parts | None = None
    ) -> None:
        self._forward, self._layout, self._bases, self._weights = forward, layout, bases, weights
        if weights is not None:
            # Where a leaf lies partly in a block, those elements count there.
            names = {layout.names[i]: layout.outside_blocks(i) for i in layout.diagonals}
            self._weights = weights | {name: weights[name] * own for name, own in names.items()}
        analysis = forward.analysis
        self._examples = analysis.batch_axes.examples
        known = {(b.name, b.source.shape, b.source.leaves): b for b in layout.blocks}
        self._matrices: dict[Block, Matrix] = {}
        for matrix, block in zip(analysis.match.matrices, analysis.layout.blocks):
            same = known.get((block.name, block.source.shape, block.source.leaves))
            if same and all(use in self._examples.of_use for use in matrix.uses):
                self._matrices[same] = matrix
        elementwise = analysis.match.elementwise
        hidden = {*analysis.match.refused, *analysis.match.generic}
        hidden.update(*(u.source.leaves for u in elementwise if u not in self._examples.of_use))
        self._leaves = set(layout.diagonals).intersection(analysis.layout.diagonals) - hidden
        apart = len(self._matrices) + len(self._leaves)
        self._is_separate = apart == len(layout.blocks) + len(layout.diagonals)

    @property
    def is_light(self) -> bool:
        """Whether each example is one row of each layer, so that no gradient is ever built."""
        counts = (
            sum(math.prod(use.y.stacked_shape) for use in matrix.uses) // block.source.shape[2]
            for block, matrix in self._matrices.items()
        )
        return self._is_separate and all(n == self._examples.count for n in counts)

    def __call__(self, cotangents: Cotangents, signed: bool = False) -> Parts:
        """Where a layer mixes examples, each takes a backward pass of its own.

        Cotangents that are `signed` at random need none: their cross terms vanish on average.
        """
        params, sites = self._forward.pull(cotangents)
        parts = {b.name: self._of_block(b, matrix, sites) for b, matrix in self._matrices.items()}
        parts |= self._of_elements(sites)
        if self._is_separate:
            return parts
        if signed:
            return self.of_sum(params) | parts

        def one(example: Array) -> Parts:
            every = self.of_sum(self._forward.pull(only(self._forward, cotangents, example))[0])
            return {name: a for name, a in every.items() if name not in parts}

        return parts | self._each(one, jnp.arange(self._examples.count), _ELEMENTS)

    def _weighed(self, name: str, gradient: Array) -> Array:
        return gradient**2 if self._weights is None else (gradient**2 * self._weights[name]).sum()

    def _each(self, function: Callable[[Any], Any], examples: Any, elements: int) -> Any:
        """`function` of each example: stacked if there are weights, and else summed."""
        count = self._examples.count
        most = max(_ELEMENTS // elements, 1)
        size = max(n for n in range(1, min(most, count) + 1) if count % n == 0)
        if self._weights is not None:
            return lax.map(function, examples, batch_size=size if size > 1 else None)

        def add(sums: Any, some: Any) -> tuple[Any, None]:
            new = jax.vmap(function)(some) if size > 1 else function(_first(some))
            return jax.tree.map(lambda a, b: a + (b.sum(0) if size > 1 else b), sums, new), None

        shapes = jax.eval_shape(function, _first(examples))
        zeros = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes)
        chunks = jax.tree.map(lambda a: a.reshape(-1, size, *a.shape[1:]), examples)
        return lax.scan(add, zeros, chunks)[0]

    def _by_example(self, use: Use, array: Array) -> Array:
        return rows.by_example(array, self._examples.of_use[use])

    def _of_block(self, block: Block, matrix: Matrix, sites: dict[Any, Array]) -> Array:
        basis, (groups, *sizes) = Kronecker.of(self._bases[block.name]), block.source.shape
        dtype, pairs = self._layout.dtype, []
        for use in matrix.uses:
            # Padding that the loss ignores may hold anything.
            x = jnp.nan_to_num(rows.inputs(use, self._forward.input_of(use)), posinf=0, neginf=0)
            g = rows.cotangents(matrix, use, sites[use.y], dtype)
            pairs.append((self._by_example(use, x), self._by_example(use, g)))
        repeats = sum(x.shape[1] for x, _ in pairs)
        rotates_rows = repeats * sum(n * n for n in sizes) <= math.prod(sizes) * sum(sizes)

        def sides(pairs: list[tuple[Array, Array]]) -> list[tuple[Array, Array]]:
            found = []
            for use, (x, g) in zip(matrix.uses, pairs):
                x = rows.features(matrix, use, x, dtype)
                a, b = (x, g) if use in matrix.terms[0] else (g, x)
                found.append((basis[0].rotate(a), basis[1].rotate(b)) if rotates_rows else (a, b))
            return found

        if repeats == 1:
            # The square of an outer product is the outer product of the squares.
            a, b = (side[:, 0] ** 2 for side in sides(pairs)[0])
            if self._weights is None:
                return outer_sum(a, b)
            return (einsum("ngi,gij->ngj", a, self._weights[block.name]) * b).sum((1, 2))

        def one(pairs: list[tuple[Array, Array]]) -> Array:
            gradient = functools.reduce(operator.add, (outer_sum(*pair) for pair in sides(pairs)))
            return self._weighed(
                block.name, gradient if rotates_rows else basis.into_basis(gradient)
            )

        return self._each(one, pairs, groups * (math.prod(sizes) + repeats * sum(sizes)))

    def _of_elements(self, sites: dict[Any, Array]) -> Parts:
        layout, count = self._layout, self._examples.count
        gradients: dict[int, Any] = collections.defaultdict(int)
        for use in self._forward.analysis.match.elementwise:
            if not self._leaves.isdisjoint(use.source.leaves):
                x = self._forward.input_of(use) if use.x else None
                grads = rows.elementwise_gradients(use, x, sites[use.y], layout.dtype)
                sums = self._by_example(use, grads).sum(1)[..., None]
                each = rows.times(sums, use.source.slope())
                scatter = functools.partial(use.source.scatter, shapes=layout.shapes)
                for leaf, part in jax.vmap(scatter)(each).items():
                    gradients[leaf] += part
        parts = {}
        for leaf in self._leaves:
            name = layout.names[leaf]
            each = jnp.zeros((count, *layout.shapes[leaf]), layout.dtype) + gradients[leaf]
            weighed = jax.vmap(functools.partial(self._weighed, name))(each)
            parts[name] = weighed.sum(0) if self._weights is None else weighed
        return parts

    def of_sum(self, gradient: Leaves) -> Parts:
        """The squares of one gradient."""
        arrays = coordinates(self._layout, self._bases, gradient)
        return {name: self._weighed(name, a) for name, a in arrays.items()}


def coordinates(layout: Layout, bases: Bases, gradient: Leaves) -> Parts:
    """`gradient` in the eigenbasis of each block."""
    arrays = {
        block.name: Kronecker.of(bases[block.name]).into_basis(
            block.source.gather(gradient, layout.dtype)
        )
        for block in layout.blocks
    }
    return arrays | {layout.names[i]: gradient[i].astype(layout.dtype) for i in layout.diagonals}


def _first(tree: Any) -> Any:
    return jax.tree.map(lambda a: a[0], tree)
