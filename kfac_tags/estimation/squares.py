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

from kfac_tags.blocks import factors
from kfac_tags.blocks.layout import Block, Layout
from kfac_tags.estimation.by_example import Cotangents, only
from kfac_tags.estimation.forward import Forward, Leaves
from kfac_tags.estimation.measure import flat, is_lookup, times
from kfac_tags.graph_matcher.matrices import Group
from kfac_tags.graph_matcher.uses import Use

Bases = Mapping[str, tuple[Array, Array]]  # the eigenvectors of each block's factors
Parts = dict[str, Array]  # by the name of each block and each diagonal
_ELEMENTS = 2**22  # of the gradients that are held at once
_einsum = functools.partial(jnp.einsum, precision=factors.PRECISION)


def _rotate(rows: Array, basis: Array) -> Array:
    return rows if basis.ndim == 2 else _einsum("...gi,gij->...gj", rows, basis)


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
        model = forward.model
        self._examples = model.rows.separate
        known = {(b.name, b.source.shape, b.source.leaves): b for b in layout.blocks}
        self._groups: dict[Block, Group] = {}
        for group, block in zip(model.match.groups, model.layout.blocks):
            same = known.get((block.name, block.source.shape, block.source.leaves))
            if same and all(use in self._examples.of_use for use in group.uses):
                self._groups[same] = group
        elementwise = model.match.elementwise
        hidden = {*model.match.refused, *model.match.generic}
        hidden.update(*(u.source.leaves for u in elementwise if u not in self._examples.of_use))
        self._leaves = set(layout.diagonals).intersection(model.layout.diagonals) - hidden
        apart = len(self._groups) + len(self._leaves)
        self._is_separate = apart == len(layout.blocks) + len(layout.diagonals)

    @property
    def is_light(self) -> bool:
        """Whether each example is one row of each layer, so that no gradient is ever built."""
        rows = (
            sum(math.prod(use.y.stacked_shape) for use in group.uses) // block.source.shape[2]
            for block, group in self._groups.items()
        )
        return self._is_separate and all(n == self._examples.count for n in rows)

    def __call__(self, cotangents: Cotangents, signed: bool = False) -> Parts:
        """Where a layer mixes examples, each takes a backward pass of its own.

        Cotangents that are `signed` at random need none: their cross terms vanish on average.
        """
        params, sites = self._forward.pull(cotangents)
        parts = {b.name: self._of_block(b, group, sites) for b, group in self._groups.items()}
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

    def _rows(self, use: Use, rows: Array) -> Array:
        """[*rows, group, n] -> [example, repeat, group, n]."""
        digit, rows = self._examples.of_use[use], flat(rows)
        rows = rows.reshape(-1, digit.size, digit.stride, *rows.shape[1:]).swapaxes(0, 1)
        return rows.reshape(digit.size, -1, *rows.shape[3:])

    def _inputs(self, use: Use, group: Group, rows: Array, size: int) -> Array:
        dtype = self._layout.dtype
        rows = jax.nn.one_hot(rows[..., 0], size, dtype=dtype) if is_lookup(use) else rows
        if group.has_bias:
            rows = jnp.concatenate([rows, jnp.ones_like(rows[..., :1])], axis=-1)
        return times(rows.astype(dtype), group.slopes[use][0])

    def _of_block(self, block: Block, group: Group, sites: dict[Any, Array]) -> Array:
        bases, (groups, *sizes) = self._bases[block.name], block.source.shape
        uses = [(use, side) for side, term in enumerate(group.terms) for use in term]
        pairs = []
        for use, _ in uses:
            assert use.x is not None
            x = self._rows(use, use.kind.inputs(self._forward.values[use.x]))
            g = self._rows(use, use.kind.outputs(sites[use.y])).astype(self._layout.dtype)
            # Padding that the loss ignores may hold anything.
            x = jnp.nan_to_num(x, nan=0, posinf=0, neginf=0)
            pairs.append((x, times(g, group.slopes[use][1])))
        repeats = sum(x.shape[1] for x, _ in pairs)
        rotates_rows = repeats * sum(n * n for n in sizes) <= math.prod(sizes) * sum(sizes)

        def sides(pairs: list[tuple[Array, Array]]) -> list[tuple[Array, ...]]:
            found = []
            for (use, side), (x, g) in zip(uses, pairs):
                pair = (self._inputs(use, group, x, sizes[side]), g)[:: -1 if side else 1]
                found.append(tuple(map(_rotate, pair, bases)) if rotates_rows else pair)
            return found

        if repeats == 1:
            # The square of an outer product is the outer product of the squares.
            a, b = (rows[:, 0] ** 2 for rows in sides(pairs)[0])
            if self._weights is None:
                return factors.outer_sum(a, b)
            return (_einsum("ngi,gij->ngj", a, self._weights[block.name]) * b).sum((1, 2))

        def one(pairs: list[tuple[Array, Array]]) -> Array:
            gradient = functools.reduce(operator.add, (factors.outer_sum(*p) for p in sides(pairs)))
            return self._weighed(block.name, gradient if rotates_rows else _into(bases, gradient))

        return self._each(one, pairs, groups * (math.prod(sizes) + repeats * sum(sizes)))

    def _of_elements(self, sites: dict[Any, Array]) -> Parts:
        layout, count = self._layout, self._examples.count
        gradients: dict[int, Any] = collections.defaultdict(int)
        for use in self._forward.model.match.elementwise:
            if not self._leaves.isdisjoint(use.source.leaves):
                rows = self._rows(use, use.kind.outputs(sites[use.y])).astype(layout.dtype)
                if use.x is not None:
                    inputs = self._rows(use, use.kind.inputs(self._forward.values[use.x]))
                    rows = jnp.where(rows == 0, 0, rows * inputs.astype(rows.dtype))
                each = times(rows.sum(1)[..., None], use.source.slope())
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
        layout = self._layout
        arrays = {
            block.name: _into(self._bases[block.name], block.source.gather(gradient, layout.dtype))
            for block in layout.blocks
        }
        arrays |= {layout.names[i]: gradient[i].astype(layout.dtype) for i in layout.diagonals}
        return {name: self._weighed(name, a) for name, a in arrays.items()}


def _first(tree: Any) -> Any:
    return jax.tree.map(lambda a: a[0], tree)


def _into(bases: tuple[Array, Array], array: Array) -> Array:
    return factors.multiply(factors.transposed(bases[0]), array, bases[1])
