"""Which parameters the orthogonal rule orthogonalises, and how large each one's step is.

A matrix is usually drawn with elements of about `1 / √fan_in`, and moves by that much times the
rate. `starts.py` corrects these sizes for weights that start otherwise.
"""

import collections
import dataclasses
import functools
import itertools
import math
import types
import weakref
from collections.abc import Mapping
from typing import NamedTuple

from kfac_tags.blocks.factors import Diagonal
from kfac_tags.blocks.layout import Block, Layout
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.graph_matcher.layers.gains import bias_gain, is_batch_normalised, weight_gain
from kfac_tags.graph_matcher.layers.heads import find_heads, find_projections
from kfac_tags.graph_matcher.layers.matching import Match
from kfac_tags.graph_matcher.layers.matrices import Matrix
from kfac_tags.graph_matcher.params.sources import Shape, Source
from kfac_tags.optim.orthogonal import opaque
from kfac_tags.optim.orthogonal.per_leaf import LeafOrder
from kfac_tags.tracer.graph import Node
from kfac_tags.tracer.primitives import POINTWISE

VECTOR_SIZE = 0.3  # of the step of a scale or a shift
LONGEST_ASPECT = 4  # a hidden block's fan-in counts as at least its outputs divided by this
WIDEST_WHOLE = 512  # a wider projection would add too much to the state with two whole factors


class Role(NamedTuple):
    """What the model does with one leaf.

    Attributes:
        name: "hidden", "embedding", "head", "scale", "shift" or "generic". A bias has the role
            of its weight.
        usual_rms: the size of its elements that its step is made for.
        gain: the constant that the model multiplies it by.
        weight: the leaf that it is the bias of, and else its own number.
    """

    name: str
    usual_rms: float
    gain: float
    weight: int


@dataclasses.dataclass(frozen=True, eq=False)
class Roles:
    """Hidden matrices are orthogonalised, and everything else takes Adam's step."""

    layout: Layout  # the hidden matrices, and as diagonals the leaves that they do not fill
    layers: Layout  # the same blocks with their biases, as K-FAC measures them
    block_sizes: Mapping[Block, float]  # the root mean square of a step at a rate of 1
    adam_sizes: Mapping[int, float]  # Adam's rate, as a multiple of the rate
    of_leaves: Mapping[int, Role]  # for every trained leaf
    matrices: tuple[Source, ...]  # all weight matrices, hidden or not, without their biases
    unused: frozenset[int]  # the trained leaves that the traced function does not read
    normalised: frozenset[int]  # the leaves of the matrices that batch norm follows
    unharmed: frozenset[int]  # the fallbacks of K-FAC that lose nothing under this rule

    @property
    def hidden(self) -> Layout:
        """The blocks alone. Only they have factors."""
        return dataclasses.replace(self.layout, diagonals=())

    @functools.cached_property
    def order(self) -> LeafOrder:
        return LeafOrder(self.layout)

    def named(self, *names: str) -> list[int]:
        """The leaves that have one of these roles."""
        return [i for i, role in self.of_leaves.items() if role.name in names]

    def size(self, leaf: int) -> int:
        return math.prod(self.layout.shapes[leaf])


_KNOWN = weakref.WeakKeyDictionary[Analysis, Roles]()


def roles_of(analysis: Analysis) -> Roles:
    """The roles of the parameters. The rule, its steps and its report all read the same ones."""
    if analysis not in _KNOWN:
        _KNOWN[analysis] = _assign_roles(analysis)
    return _KNOWN[analysis]


def _assign_roles(analysis: Analysis) -> Roles:
    """Every block is hidden, but for embeddings and output layers.

    Their rows or columns are seen at very different rates, which orthogonalising would even out.
    A bias takes Adam's step too, since it would give its matrix a width that devices cannot divide.
    """
    opened = opaque.with_calls_opened(analysis)
    match, layout, by_shape = opened.match, opened.layout, opaque.blocks_by_shape(opened)
    used = {leaf for matrix in match.matrices for leaf in matrix.source.leaves}
    used |= {leaf for use in match.elementwise for leaf in use.source.leaves}
    unused = frozenset(layout.trained.difference(used, match.refused, match.generic))
    roles: dict[int, Role] = {}
    sizes = dict.fromkeys(sorted(layout.trained), VECTOR_SIZE)
    for use in match.elementwise:
        # A table of positions is an embedding, also where it is added whole and not indexed.
        is_table = use.name == "shift" and sum(n > 1 for n in use.view.inner) > 1
        name = "embedding" if is_table else "shift" if use.name == "shift" else "scale"
        roles |= {i: Role(name, 1.0, weight_gain(use, match.facts), i) for i in use.source.leaves}
        sizes |= dict.fromkeys(use.source.leaves if is_table else (), 1.0)
    for i in (*match.refused, *match.generic, *unused):
        roles[i] = Role("generic", math.prod(layout.shapes[i][:-1]) ** -0.5, 1.0, i)
        sizes[i] = min(roles[i].usual_rms, VECTOR_SIZE)

    heads, block_sizes, layers = find_heads(match), {}, []
    projections = find_projections(match)
    covered: collections.Counter[int] = collections.Counter()
    for matrix, block in zip(match.matrices, layout.blocks):
        is_looked_up, weight = any(use.one_hot for use in matrix.uses), matrix.uses[0].source
        if is_looked_up or matrix in heads:
            name, size = "embedding" if is_looked_up else "head", _adam_size(matrix)
        else:
            name, size = "hidden", _hidden_size(weight)
            # The heads of attention tie a projection's outputs together, so both sides matter.
            if not (matrix in projections and weight.shape[1] == weight.shape[2] <= WIDEST_WHOLE):
                block = _lightened(block, weight.shape)
            block_sizes[dataclasses.replace(block, source=weight)] = size
            layers += [block] * analysis.match.refused.keys().isdisjoint(block.source.leaves)
            covered.update({i: n for i, n in matrix.covers.items() if i in weight.leaves})
        own = _roles_in(matrix, name, size, match)
        roles, sizes = roles | own, sizes | dict.fromkeys(own, size)
    for block in itertools.chain(*by_shape.values()):
        (leaf,), size = block.source.leaves, _hidden_size(block.source)
        block_sizes[_lightened(block, block.source.shape)] = size
        roles[leaf], covered[leaf] = Role("hidden", size, 1.0, leaf), block.size

    rest = {i: size for i, size in sizes.items() if covered[i] < math.prod(layout.shapes[i])}
    hidden = dataclasses.replace(layout, blocks=tuple(block_sizes), diagonals=tuple(rest))
    measured = dataclasses.replace(layout, blocks=tuple(layers), diagonals=())
    weights = [matrix.uses[0].source for matrix in match.matrices]
    weights += [block.source for block in itertools.chain(*by_shape.values())]
    normalised = frozenset(
        leaf
        for matrix in match.matrices
        if all(is_batch_normalised(use, match.facts) for use in matrix.uses)
        for leaf in matrix.source.leaves
    )
    constant = types.MappingProxyType
    tables = constant(block_sizes), constant(rest), constant(roles)
    harmed = (i for i, why in match.refused.items() if not _is_vector(layout.shapes[i], why.node))
    unharmed = analysis.match.refused.keys() - {
        i for i in harmed if match.refused[i].node not in by_shape
    }
    return Roles(hidden, measured, *tables, tuple(weights), unused, normalised, frozenset(unharmed))


def _is_vector(shape: Shape, node: Node | None) -> bool:
    """Whether a leaf without a layer is a scalar, or a vector that `node` does not rearrange."""
    is_pointwise = node is not None and node.name in POINTWISE
    return sum(n > 1 for n in shape) <= is_pointwise


def _roles_in(matrix: Matrix, name: str, size: float, match: Match) -> dict[int, Role]:
    """The roles of a matrix's weight and bias. Of the gains of several uses, the largest counts."""
    weights = matrix.uses[0].source.leaves
    gain = max(weight_gain(use, match.facts) for use in matrix.uses)
    roles = {i: Role(name, size, gain, i) for i in weights}
    if matrix.has_bias:
        gain = max(bias_gain(use, match.facts) for use in matrix.uses)
        biases = set(matrix.source.leaves).difference(weights)
        roles |= dict.fromkeys(biases, Role(name, size, gain, weights[0]))
    return roles


def is_tall(shape: Shape) -> bool:
    """Whether the inputs of a matrix [group, in, out] are its long side."""
    return shape[1] > shape[2]


def _lightened(block: Block, shape: Shape) -> Block:
    """`block`, with a diagonal factor on the long side of its matrix, which has that `shape`.

    A dense one would cost more than all the rest of the step, and helps as often as it harms.
    """
    left, right = block.forms
    return dataclasses.replace(
        block, forms=(Diagonal, right) if is_tall(shape) else (left, Diagonal)
    )


def _hidden_size(weight: Source) -> float:
    """The root mean square of a hidden matrix's step, which is one over the root of its fan-in.

    An adapter's second half has so few inputs that it would swamp the layer that it adapts. So the
    fan-in counts as at least a part of the outputs.
    """
    _, inputs, outputs = weight.shape
    return max(inputs, outputs / LONGEST_ASPECT) ** -0.5


def _adam_size(matrix: Matrix) -> float:
    """Adam's rate for an embedding or a head, which is one over the root of its fan-in.

    A lookup has a fan-in of 1, and a tied embedding gets the geometric mean of its two rates.
    """
    fan_ins = {1 if use.one_hot else use.source.shape[1] for use in matrix.uses}
    return math.prod(fan_ins) ** (-0.5 / len(fan_ins))
