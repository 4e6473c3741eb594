"""Which parameters the orthogonal rule orthogonalises, and how large each one's step is.

A matrix is drawn with elements of about `1 / √fan_in`, and moves by that much times the rate.
"""

import collections
import dataclasses
import math
import types
from collections.abc import Mapping
from typing import NamedTuple

from kfac_tags.blocks.factors import Diagonal
from kfac_tags.blocks.layout import Block, Layout
from kfac_tags.graph_matcher.heads import find_heads
from kfac_tags.graph_matcher.matching import Match
from kfac_tags.graph_matcher.matrices import Matrix

VECTOR_SIZE = 0.3  # of the step of a scale or a shift
LONGEST_ASPECT = 4  # a hidden block's fan-in counts as at least its outputs divided by this
THIN_ASPECT, THIN_WIDTH = 16, 1024  # beyond both, the long side of a block keeps its diagonal


class Roles(NamedTuple):
    """Hidden blocks are orthogonalised, and everything else takes Adam's step."""

    layout: Layout  # the hidden blocks, and as diagonals the leaves that they do not fill
    of_blocks: Mapping[Block, float]  # the root mean square of a step at a rate of 1
    of_leaves: Mapping[int, float]  # Adam's rate, as a multiple of the rate
    unused: frozenset[int]  # the trained leaves that the traced function does not read

    @property
    def hidden(self) -> Layout:
        """The blocks alone. Only they have factors."""
        return dataclasses.replace(self.layout, diagonals=())


def assign_roles(match: Match, layout: Layout) -> Roles:
    """Every block is hidden, but for embeddings and output layers.

    Their rows or columns are seen at very different rates, which orthogonalising would even out.
    """
    heads = find_heads(match)
    of_blocks, of_leaves = {}, dict.fromkeys(sorted(layout.trained), VECTOR_SIZE)
    covered: collections.Counter[int] = collections.Counter()
    for use in match.elementwise:
        # A table of positions is an embedding, also where it is added whole and not indexed.
        if use.name == "shift" and sum(n > 1 for n in use.view.inner) > 1:
            of_leaves |= dict.fromkeys(use.source.leaves, 1.0)
    used = {leaf for layer in (*match.matrices, *match.elementwise) for leaf in layer.source.leaves}
    unused = frozenset(layout.trained.difference(used, match.refused, match.generic))
    for leaf in (*match.refused, *match.generic, *unused):
        of_leaves[leaf] = min(math.prod(layout.shapes[leaf][:-1]) ** -0.5, VECTOR_SIZE)
    for matrix, block in zip(match.matrices, layout.blocks):
        if matrix in heads or any(use.one_hot for use in matrix.uses):
            of_leaves |= dict.fromkeys(block.source.leaves, _adam_size(matrix))
        else:
            # An adapter's second half has so few inputs that it would swamp the layer it adapts.
            least = block.source.shape[2] / LONGEST_ASPECT
            of_blocks[_lightened(block)] = (
                max(block.source.shape[1] - matrix.has_bias, least) ** -0.5
            )
            covered.update(matrix.covers)
    rest = {i: size for i, size in of_leaves.items() if covered[i] < math.prod(layout.shapes[i])}
    hidden = dataclasses.replace(layout, blocks=tuple(of_blocks), diagonals=tuple(rest))
    return Roles(hidden, types.MappingProxyType(of_blocks), types.MappingProxyType(rest), unused)


def _lightened(block: Block) -> Block:
    """The root of an adapter's long side would cost more than the steps that it serves."""
    sizes = block.source.shape[1:]
    widest = max(THIN_WIDTH + 1, THIN_ASPECT * min(sizes))
    left, right = (Diagonal if n > widest else form for n, form in zip(sizes, block.forms))
    return dataclasses.replace(block, forms=(left, right))


def _adam_size(matrix: Matrix) -> float:
    """A lookup has a fan-in of 1. A tied embedding gets the geometric mean of its two sizes."""
    fan_ins = {1 if use.one_hot else use.source.shape[1] for use in matrix.uses}
    return math.prod(fan_ins) ** (-0.5 / len(fan_ins))
