"""Which rows of each layer belong to which example, and which rows of a loss are independent."""

import functools
import math
from collections.abc import Callable, Sequence

from kfac_tags.graph_matcher.batch.axes import Axes, Subaxis, canonical_subaxis
from kfac_tags.graph_matcher.batch.examples import Examples
from kfac_tags.graph_matcher.batch.samples import SINGLE, Places, Samples, agreed, find_samples
from kfac_tags.graph_matcher.facts import loss_inputs, value_shape
from kfac_tags.graph_matcher.layers.matching import Match
from kfac_tags.graph_matcher.params.derived import Derived
from kfac_tags.graph_matcher.params.uses import Use
from kfac_tags.tracer.graph import Graph, Node, Var

_ROWS, _FEATURES = 0, 2


class RowMap:
    """Locates the batch axis in the layers and the losses of a matched graph.

    `sharing="reduce"` needs it to sum each example's rows, per-example gradients to tell the
    examples apart, and `mode="exact"` to let independent rows of a loss share a backward pass.
    `matching.insert_sites` must have run on the graph.

    Args:
        examples: gives those of the batch. Most steps never ask for them.
    """

    def __init__(
        self,
        graph: Graph,
        match: Match,
        derived: Derived,
        tags: Sequence[Node],
        params: dict[int, Var],
        examples: Callable[[], Examples],
        reduce: bool,
    ) -> None:
        self.derived, self._derived_uses = derived, derived.uses(derived.of_leaf)
        self._graph, self._match, self._tags, self._params = graph, match, tags, params
        self._examples = examples
        self._canonical = functools.cache(self._place)
        # Where the batch lies in the rows of each use that is reduced.
        self.reduced: dict[Use, Subaxis] = self._find_reduced() if reduce else {}

    @functools.cached_property
    def _axes(self) -> Axes:
        return Axes(self._graph)

    def _place(self, use: Use, subaxis: Subaxis) -> Subaxis | None:
        return canonical_subaxis(use.kind, use.y, subaxis)

    def _find_reduced(self) -> dict[Use, Subaxis]:
        examples, batch = self._examples(), self._match.facts.batch
        if examples.size == 1:
            return dict.fromkeys(self._match.uses, SINGLE)
        if not examples.is_followed:
            return {}
        starts = ((batch[i], Subaxis(axis, 1, examples.size)) for i, axis in examples.axes.items())
        pairs = zip(self._tags, examples.of_loss)
        ends = ((var, at) for tag, at in pairs if at for var in loss_inputs([tag]))
        # An array of zeros, such as a first hidden state, has a batch axis that no input gave it.
        forward, backward = self._axes.follow(starts), self._axes.follow(ends, back=True)
        reduced = {}
        for use in self._match.uses:
            places = {self._canonical(use, at) for at in forward[use.y] | backward[use.y]}
            rows = [place for place in places if place and place.axis == _ROWS]
            if len(rows) == 1:
                reduced[use] = rows[0]
        return reduced

    @functools.cached_property
    def example_rows(self) -> dict[Use, Subaxis]:
        """Where the examples lie in the rows of each use in which no cotangent mixes them."""
        examples = self._examples()
        if examples.count == 1:
            return dict.fromkeys(self._match.uses, SINGLE)
        pairs = zip(self._tags, examples.of_loss)
        return agreed(self._locate(var, at) for tag, at in pairs for var in loss_inputs([tag]))

    @functools.cached_property
    def samples(self) -> Samples:
        """The samples of each loss: its examples, or else one of its whole axes."""
        candidates: dict[Var, Sequence[Subaxis]] = {}
        for tag, examples in zip(self._tags, self._examples().of_loss):
            whole = (Subaxis(axis, 1, n) for axis, n in enumerate(value_shape(tag)))
            subaxes = [at for at in dict.fromkeys([examples, *whole]) if at and at.size > 1]
            candidates |= dict.fromkeys(loss_inputs([tag]), subaxes)
        return find_samples(candidates, self._locate)

    def _locate(self, var: Var, subaxis: Subaxis | None) -> Places:
        found = self._axes.prove(var, None if subaxis is SINGLE else subaxis, self._trained)
        places = Places()
        for use in (*self._match.uses, *self._derived_uses):
            if use.y in found and subaxis is SINGLE:
                places[use] = SINGLE
            elif use.y in found:
                place = (known := found[use.y]) and self._canonical(use, known)
                places[use] = place if place and place.axis == _ROWS else None
        return places

    @functools.cached_property
    def by_sample(self) -> set[int]:
        """The derived leaves for which one backward pass gives each sample's gradient."""
        of_leaf = self.derived.of_leaf
        return {leaf for leaf, uses in of_leaf.items() if self.samples.are_apart(uses)}

    def independent(self, var: Var, event_ndim: int) -> list[tuple[int, bool]]:
        """Splits the shape of a loss's input into (size, whether its indices share a pass)."""
        shape, parts = var.stacked_shape, []
        for axis, n in enumerate(shape):
            outer = 1
            if axis < len(shape) - event_ndim:
                # A flattened axis, such as batch times sequence, may be independent in part.
                divisors = (d for d in range(n, 1, -1) if n % d == 0)
                outer = next(
                    (d for d in divisors if self._shares(var, Subaxis(axis, n // d, d))), 1
                )
            inner = 1 < outer < n and self._shares(var, Subaxis(axis, 1, n // outer))
            parts += [(outer, True), (n // outer, inner)]
        return parts

    @functools.cached_property
    def _trained(self) -> set[Var]:
        facts = self._match.facts
        sites = {use.y for use in (*self._match.uses, *self._derived_uses)}
        return facts.any_flow.downstream(facts.params) | sites

    def _shares(self, var: Var, subaxis: Subaxis) -> bool:
        """Whether the values along `subaxis` of a loss's input `var` can share a backward pass.

        They can if no factor and no diagonal adds up the cotangents of two of them before it
        squares the sum.
        """
        found = self._axes.prove(var, subaxis, self._trained)
        whole = {*self._match.refused, *self._match.generic, *self.by_sample}
        if self.by_sample:
            samples = self.samples.of_input[var]
            if subaxis.axis == samples.axis and _within(subaxis, samples):
                whole -= self.by_sample
        if any(found.get(self._params[leaf], subaxis) is None for leaf in whole):
            return False
        for use in self._match.uses:
            if use.y in found and not (use.diagonal and self.by_sample >= set(use.source.leaves)):
                known = found[use.y]
                place = known and self._canonical(use, known)
                if place is None or place.axis == _FEATURES:
                    return False
                reduced = use in self.reduced and place.axis == _ROWS
                if reduced and not _within(place, self.reduced[use]):
                    return False
        return True


def _within(part: Subaxis, whole: Subaxis) -> bool:
    """Whether rows that agree in `whole` also agree in `part`."""
    return part.stride % whole.stride == 0 and whole.stride * whole.size % math.prod(part[1:]) == 0
