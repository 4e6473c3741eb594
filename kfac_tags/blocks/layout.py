"""Which parameter elements each block holds. A layout has no arrays and no graph."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from kfac_tags.blocks.factors import BlockDiagonalForm, Dense, Diagonal, Form
from kfac_tags.graph_matcher.layers.heads import find_heads
from kfac_tags.graph_matcher.layers.matching import Match
from kfac_tags.graph_matcher.layers.matrices import Matrix
from kfac_tags.graph_matcher.params.sources import Shape, Source
from kfac_tags.tracer.graph import Var

Leaves = dict[int, Array]  # the trained leaves, by number
T = TypeVar("T")
_THIN_ASPECT, _THIN_WIDTH = 16, 1025


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """For each group, the Kronecker product of an input factor and an output factor."""

    name: str  # the path of its weight, which keys it in every state
    source: Source  # [group, in, out]
    forms: tuple[Form, Form]  # of the input factor and the output factor
    tied: bool  # whether the weight is also used transposed
    size: int  # its parameters: the elements of `source` that are not holes

    @property
    def factor_shapes(self) -> tuple[Shape, ...]:
        groups, *sizes = self.source.shape
        return tuple(form.shape(groups, n) for form, n in zip(self.forms, sizes))


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """Kronecker blocks, and a diagonal for each trained leaf that they do not fill."""

    tree: Any
    names: tuple[str, ...]
    shapes: tuple[Shape, ...]
    blocks: tuple[Block, ...]
    diagonals: tuple[int, ...]
    dtype: Any  # of the curvature; at least float32, below which factors lose definiteness

    @property
    def trained(self) -> set[int]:
        """The leaves that have a block or a diagonal."""
        return {*self.diagonals, *(i for block in self.blocks for i in block.source.leaves)}

    @property
    def size(self) -> int:
        """The elements of the trained leaves."""
        return sum(math.prod(self.shapes[i]) for i in self.trained)

    @property
    def weights(self) -> dict[str, int]:
        """The leaf that each block and each diagonal is named after."""
        of_blocks = {block.name: block.source.leaves[0] for block in self.blocks}
        return of_blocks | {self.names[i]: i for i in self.diagonals}

    def named(self, leaves: Mapping[int, T]) -> dict[str, T]:
        """`leaves` by their paths, as a state holds them."""
        return {self.names[i]: a for i, a in leaves.items()}

    def numbered(self, arrays: Mapping[str, T]) -> dict[int, T]:
        """The inverse of `named`."""
        return {i: arrays[name] for i, name in enumerate(self.names) if name in arrays}

    def ravel(self, leaves: Mapping[int, Any] | Sequence[Any]) -> Array:
        """The trained `leaves` as one vector."""
        return ravel_pytree({i: jnp.asarray(leaves[i], self.dtype) for i in self.trained})[0]

    def unravel(self, vector: Array) -> Leaves:
        """The inverse of `ravel`. Under `jit`, the zeros that give it the shapes cost nothing."""
        zeros = {i: jnp.zeros(self.shapes[i], self.dtype) for i in self.trained}
        return ravel_pytree(zeros)[1](vector)

    def outside_blocks(self, leaf: int) -> Array | bool:
        """Which elements of a leaf lie in no Kronecker block."""
        outside: Any = True
        for block in self.blocks:
            if leaf in block.source.leaves:
                ones = jnp.ones(block.source.shape, self.dtype)
                outside &= block.source.scatter(ones, self.shapes)[leaf] == 0
        return outside

    def parts(self, leaves: Mapping[int, Any] | Sequence[Any]) -> dict[str, Array]:
        """The trained `leaves` by the name of each block and diagonal, each element once."""
        arrays = {block.name: block.source.gather(leaves, self.dtype) for block in self.blocks}
        for i in self.diagonals:
            arrays[self.names[i]] = jnp.where(self.outside_blocks(i), leaves[i], 0).astype(
                self.dtype
            )
        return arrays

    def assemble(
        self, of_block: Callable[[Block], Array], of_diagonal: Callable[[int], Array]
    ) -> dict[int, Array]:
        """The trained leaves, from a [group, in, out] array for each block and the diagonals."""
        shared = {leaf for block in self.blocks for leaf in block.source.leaves}
        leaves = {
            i: jnp.where(self.outside_blocks(i), of_diagonal(i), 0)
            if i in shared
            else of_diagonal(i)
            for i in self.diagonals
        }
        for block in self.blocks:
            for i, part in block.source.scatter(of_block(block), self.shapes).items():
                leaves[i] = leaves[i] + part if i in leaves else part
        return leaves

    def apply(
        self,
        leaves: Mapping[int, Any],
        to_block: Callable[[Block, Array], Array],
        to_diagonal: Callable[[int, Array], Array],
    ) -> dict[int, Array]:
        """A block-diagonal map of the trained `leaves`."""
        return self.assemble(
            lambda block: to_block(block, block.source.gather(leaves, self.dtype)),
            lambda i: to_diagonal(i, jnp.asarray(leaves[i], self.dtype)),
        )


def is_long_side(n: int, shape: Shape) -> bool:
    """Whether a side of length `n` makes a matrix long and thin, as an adapter or a vocabulary is.

    A dense factor of that side would take many times the memory of the matrix itself.
    """
    return n > max(_THIN_WIDTH, _THIN_ASPECT * min(shape[1:]))


def make_layout(
    tree: Any,
    paths: Sequence[str],
    leaves: Sequence[Var],
    trained: Sequence[int],
    match: Match,
    max_factor_size: int,
    wide_factors: str | None,
) -> Layout:
    """The layout with one block for each matrix of `match`, in their order."""
    matrices, heads = match.matrices, functools.cache(lambda: find_heads(match))
    names = tuple(f"params{path}" for path in paths)
    by_leaf = collections.defaultdict(list)
    covered: collections.Counter[int] = collections.Counter()
    for matrix in sorted(matrices, key=lambda matrix: matrix.start):
        by_leaf[matrix.source.leaves[0]].append(matrix)
        covered.update(matrix.covers)
    shapes = tuple(var.shape for var in leaves)
    diagonals = tuple(i for i in trained if covered[i] < math.prod(shapes[i]))
    block_names = {
        matrix: names[leaf] + (f"#{i}" if len(sharing) > 1 or leaf in diagonals else "")
        for leaf, sharing in by_leaf.items()
        for i, matrix in enumerate(sharing)
    }

    def form(matrix: Matrix, n: int, is_looked_up: bool, has_bias: bool) -> Form:
        if is_looked_up or n - has_bias <= max_factor_size:
            return Diagonal if is_looked_up else Dense
        is_cut = wide_factors == "blocks"
        if wide_factors is None:
            is_cut = matrix not in heads() and not is_long_side(n, matrix.source.shape)
        return BlockDiagonalForm.evenly(n, int(max_factor_size)) if is_cut else Diagonal

    def block(matrix: Matrix) -> Block:
        _, inputs, outputs = matrix.source.shape
        looked_up = [
            any(use.one_hot for use in orientation) for orientation in (*matrix.orientations, [])
        ]
        left = form(matrix, inputs, looked_up[0], matrix.has_bias)
        forms = left, form(matrix, outputs, looked_up[1], False)
        size = sum(matrix.covers.values())
        return Block(block_names[matrix], matrix.source, forms, len(matrix.orientations) > 1, size)

    wide = any(leaves[i].dtype == jnp.float64 for i in trained)
    dtype = jnp.dtype(jnp.float64 if wide else jnp.float32)
    return Layout(tree, names, shapes, tuple(map(block, matrices)), diagonals, dtype)
