"""Squares of each example's gradient in the blocks' eigenbases, from one backward pass.

EK-FAC sums them over the examples. Self-influence and predictive variances sum them over the
parameters. The gradients themselves are built for a few examples at a time, or not at all.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags.blocks.factors import Kronecker
from kfac_tags.blocks.layout import Block, Layout, Leaves
from kfac_tags.estimation.passes.by_example import Cotangents, only
from kfac_tags.estimation.passes.forward import Forward, Sites
from kfac_tags.estimation.per_example.example_rows import ExampleRows
from kfac_tags.estimation.per_example.rows import Rows
from kfac_tags.kernels.mapping import add_up, map_model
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
        self._rows = ExampleRows(forward, layout)

    @property
    def is_light(self) -> bool:
        """Whether each example is one row of each layer, so that no gradient is ever built."""
        counts = (
            sum(math.prod(use.y.stacked_shape) for use in matrix.uses) // block.source.shape[2]
            for block, matrix in self._rows.matrices.items()
        )
        return self._rows.is_complete and all(n == self._rows.count for n in counts)

    def __call__(self, cotangents: Cotangents, signed: bool = False) -> Parts:
        """The squares of the gradients that the losses' `cotangents` give.

        Where a layer mixes examples, each example takes a backward pass of its own. Cotangents
        that are `signed` at random need none: their cross terms vanish on average.
        """
        params, sites = self._forward.pull(cotangents)
        parts = {b.name: self._of_block(b, sites) for b in self._rows.matrices}
        parts |= self._of_elements(sites)
        if self._rows.is_complete:
            return parts
        if signed:
            return self.of_sum(params) | parts

        def one(example: Array) -> Parts:
            every = self.of_sum(self._forward.pull(only(self._forward, cotangents, example))[0])
            return {name: a for name, a in every.items() if name not in parts}

        return parts | self._each(one, jnp.arange(self._rows.count), _ELEMENTS)

    def _weighed(self, name: str, gradient: Array) -> Array:
        return gradient**2 if self._weights is None else (gradient**2 * self._weights[name]).sum()

    def _each(self, function: Callable[[Any], Any], examples: Any, elements: int) -> Any:
        """`function` of each example: stacked if there are weights, and else summed."""
        at_once = max(_ELEMENTS // elements, 1)
        return (add_up if self._weights is None else map_model)(function, examples, at_once)

    def _of_block(self, block: Block, sites: Sites) -> Array:
        basis, (groups, *sizes) = Kronecker.of(self._bases[block.name]), block.source.shape
        pairs = self._rows.read(block, sites)
        repeats = sum(own.cotangents.shape[1] for own in pairs)
        if repeats == 1:
            # The square of an outer product is the outer product of the squares.
            sides = zip(basis, self._rows.sides(block, pairs))
            a, b = (vectors.rotate(side)[:, 0] ** 2 for vectors, side in sides)
            if self._weights is None:
                return outer_sum(a, b)
            return (einsum("ngi,gij->ngj", a, self._weights[block.name]) * b).sum((1, 2))

        def one(pairs: list[Rows]) -> Array:
            return self._weighed(block.name, self._rows.in_basis(block, pairs, basis))

        return self._each(one, pairs, groups * (math.prod(sizes) + repeats * sum(sizes)))

    def _of_elements(self, sites: Sites) -> Parts:
        parts = {}
        for name, each in self._layout.named(self._rows.of_leaves(sites)).items():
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
