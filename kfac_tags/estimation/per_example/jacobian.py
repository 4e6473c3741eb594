"""The Jacobian `O` of the whitened losses, known by its products and by `O Oᵀ`.

`OᵀO` is the Gauss-Newton matrix. `O` has a row for each element of each loss's input. Those of one
input are ordered by backward pass, and then by sample.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from kfac_tags._base.errors import FallbackWarning, describe, warn
from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.passes import centring, probes
from kfac_tags.estimation.passes.by_example import Cotangents
from kfac_tags.estimation.passes.forward import Forward, Sites
from kfac_tags.estimation.passes.whitening import coloured, whitened
from kfac_tags.estimation.per_example import rows
from kfac_tags.estimation.per_example.by_sample import SampleGradients
from kfac_tags.graph_matcher.facts import loss_inputs
from kfac_tags.graph_matcher.layers.matrices import Matrix, closure
from kfac_tags.graph_matcher.params.uses import Use
from kfac_tags.kernels import grams
from kfac_tags.kernels.products import outer_sum
from kfac_tags.tracer.graph import Var

_FEW_PASSES, _FEW_ELEMENTS = 32, 2**28  # more are reported


class Sorting(NamedTuple):
    """How each parameter's part of `O` is found."""

    matrices: list[Matrix]  # as the rows of their layers
    derived: list[int]  # as each sample's gradient, from the same backward pass
    loose: list[int]  # by a pass for each element or for each row, whichever are fewer


def sort_parameters(analysis: Analysis) -> Sorting:
    match, axes = analysis.match, analysis.row_map
    mixing = (m for m in match.matrices if not axes.samples.are_apart(m.uses))
    rest = {*analysis.layout.diagonals, *(leaf for m in mixing for leaf in m.source.leaves)}
    rest = closure(rest, match.matrices)
    matrices = [matrix for matrix in match.matrices if rest.isdisjoint(matrix.source.leaves)]
    rest = {leaf for leaf in rest if analysis.params[leaf] in match.facts.live}
    return Sorting(matrices, sorted(rest & axes.by_sample), sorted(rest - axes.by_sample))


def check_cost(analysis: Analysis) -> None:
    """Warns of parameters whose part of `O` takes many passes, or much memory."""
    sorting, count = sort_parameters(analysis), count_rows(analysis)
    loose, derived = (sum(analysis.params[i].size for i in own) for own in sorting[:0:-1])
    if min(loose, count) > _FEW_PASSES:
        leaves = sorting.loose
        cost = f"{min(loose, count):,} passes a step, as no rule keeps their samples apart"
    elif derived * count > _FEW_ELEMENTS:
        leaves = sorting.derived
        cost = f"{derived * count:,} numbers at once, as they are not the weights of a layer"
    else:
        return
    names = ", ".join(f"params{analysis.names[i]}" for i in leaves)
    remedy = "`vmap` the model over the samples of each loss"
    if any(analysis.owners):
        remedy = "pass batches of fewer graphs"
    warn(
        FallbackWarning(
            f"In {describe(analysis.loss)}, the samples' gradients of {names} take {cost}. The "
            f"step is right. To speed it up, {remedy}, and see what `explain` says of those "
            "parameters."
        )
    )


def _size(var: Var) -> int:
    return math.prod(var.stacked_shape)


def count_rows(analysis: Analysis) -> int:
    """The rows of `O` on the analysed batch."""
    return sum(map(_size, loss_inputs(analysis.tags)))


def as_vector(analysis: Analysis, gradients: grams.Gradients) -> Array:
    """The sum of some rows from `Jacobian.gradients`, in the order of `Layout.ravel`."""
    layout, sorting = analysis.layout, sort_parameters(analysis)
    leaves = {i: jnp.zeros(layout.shapes[i], layout.dtype) for i in layout.trained}
    for matrix, sides in zip(sorting.matrices, gradients.layers, strict=True):
        block = outer_sum(*(lax.collapse(a, 0, 2) for a in sides))
        leaves |= {i: leaves[i] + a for i, a in matrix.source.scatter(block, layout.shapes).items()}
    for own, columns in zip(filter(None, (sorting.derived, sorting.loose)), gradients.columns):
        sizes = [leaves[i].size for i in own]
        leaves |= dict(zip(own, lax.split(columns.sum(0), sizes)))
    return layout.ravel(leaves)


class Jacobian:
    """`O` on one device's batch, before any centring."""

    def __init__(self, forward: Forward) -> None:
        self._forward, analysis = forward, forward.analysis
        self._samples, self._dtype = analysis.row_map.samples, analysis.layout.dtype
        self._inputs = loss_inputs(analysis.tags)
        self._parts = [
            [n for n, _ in probes.example_parts(var.stacked_shape, self._samples.of_input[var])]
            for var in self._inputs
        ]
        self.size = count_rows(analysis)

    def flat(self, arrays: Sequence[Sequence[Array]]) -> Array:
        """One number for each row, from arrays shaped like the inputs of each loss."""
        every = zip((a for each in arrays for a in each), self._parts, strict=True)
        return jnp.concatenate([a.reshape(parts).swapaxes(1, 2).ravel() for a, parts in every])

    def _shaped(self, vector: Array) -> Cotangents:
        """The inverse of `flat`."""
        pieces = iter(zip(lax.split(vector, list(map(_size, self._inputs))), self._parts))

        def take(like: Array) -> Array:
            piece, (outer, samples, inner) = next(pieces)
            return piece.reshape(outer, inner, samples).swapaxes(1, 2).reshape(like.shape)

        return [tuple(map(take, loss.inputs)) for loss in self._forward.losses]

    def times(self, direction: Leaves) -> Array:
        """`O @ direction`."""
        tangents = self._forward.push(direction)
        return self.flat(list(map(whitened, self._forward.losses, tangents)))

    def transposed_times(self, vector: Array) -> Leaves:
        """`Oᵀ @ vector`."""
        return {i: a.astype(self._dtype) for i, a in self._pull(vector)[0].items()}

    def _pull(self, vector: Array) -> tuple[Leaves, Sites]:
        return self._forward.pull(list(map(coloured, self._forward.losses, self._shaped(vector))))

    def centring_roots(self) -> Array:
        """[row, centred density]: the root of the row's weight in that density, or 0."""
        roots = [self.flat(a)[:, None] for a in centring.roots(self._forward)]
        return jnp.concatenate([jnp.zeros((self.size, 0), self._dtype), *roots], 1)

    def gradients(self) -> grams.Gradients:
        """The rows of `O`, in the form from which `O Oᵀ` is cheapest."""
        sorting = sort_parameters(self._forward.analysis)
        found = [self._of_input(number, sorting) for number in range(len(self._inputs))]
        layers, columns = jax.tree.map(_stacked, *found)
        if sorting.loose:
            columns.append(self._loose(sorting.loose))
        if not (layers or columns):
            columns.append(jnp.zeros((self.size, 1), self._dtype))
        # Double precision has digits to spare for what all samples share.
        roots = self.centring_roots()
        return grams.Gradients(
            layers, columns, roots if self._dtype == jnp.float32 else roots[:, :0]
        )

    def _of_input(self, number: int, sorting: Sorting) -> tuple[list[grams.Layer], list[Array]]:
        """The rows of one input, from a backward pass for each element of one sample."""
        var, (outer, count, inner) = self._inputs[number], self._parts[number]
        start, reached = sum(map(_size, self._inputs[:number])), self._samples.reached[var]
        derived = self._forward.analysis.row_map.derived
        uses = [use for use in derived.uses(sorting.derived) if use in reached]

        def one(index: Array) -> tuple[list[grams.Layer], list[Array]]:
            place = jnp.arange(self.size) - start - index * count
            sites = self._pull(((place >= 0) & (place < count)).astype(self._dtype))[1]
            layers = [self._layer(matrix, reached, sites, count) for matrix in sorting.matrices]
            if not sorting.derived:
                return layers, []
            each = SampleGradients(self._forward, sorting.derived, uses, sites).each()
            columns = jnp.concatenate([a.reshape(len(a), -1) for _, a in sorted(each.items())], 1)
            return layers, [jnp.broadcast_to(columns, (count, columns.shape[1]))]

        if outer * inner == 1:
            return one(jnp.zeros((), jnp.int32))
        found = lax.map(one, jnp.arange(outer * inner))
        return jax.tree.map(lambda a: lax.collapse(a, 0, 2), found)

    def _layer(self, matrix: Matrix, reached: set[Use], sites: Sites, count: int) -> grams.Layer:
        groups, *widths = matrix.source.shape
        sides = [[jnp.zeros((count, 0, groups, n), self._dtype) for n in widths]]
        for use in (use for use in matrix.uses if use in reached):
            x, g = rows.read(self._forward, use, sites, self._samples.of_use[use])
            # Products of inputs with each other would show large padding, if only as rounding.
            assert x is not None
            own = rows.Rows(jnp.where((g != 0).any(-1, keepdims=True), x, 0), g)
            sides.append(list(rows.sides(matrix, use, own, self._dtype)))
        a, b = (jnp.concatenate(side, 1) for side in zip(*sides))
        return a, b

    def _loose(self, leaves: list[int]) -> Array:
        """The columns of `O` for these `leaves`, by a pass for each column or for each row."""
        zeros = {i: jnp.zeros_like(a, self._dtype) for i, a in self._forward.params.items()}
        flat, unravel = ravel_pytree({i: zeros[i] for i in leaves})

        def row(unit: Array) -> Array:
            gradient = self.transposed_times(unit)
            return ravel_pytree({i: gradient[i] for i in leaves})[0]

        if flat.size < self.size:
            return _of_units(lambda a: self.times(zeros | unravel(a)), flat.size, self._dtype).T
        return _of_units(row, self.size, self._dtype)


def _of_units(function: Callable[[Array], Array], count: int, dtype: jnp.dtype) -> Array:
    unit = functools.partial(jax.nn.one_hot, num_classes=count, dtype=dtype)
    return lax.map(lambda index: function(unit(index)), jnp.arange(count))


def _stacked(*arrays: Array) -> Array:
    """The rows of several inputs. One that a layer reaches less often gets repeats of zeros."""
    most = max(a.shape[1] for a in arrays)
    widths = ([(0, 0), (0, most - a.shape[1])] + [(0, 0)] * (a.ndim - 2) for a in arrays)
    return jnp.concatenate(list(map(jnp.pad, arrays, widths)))
