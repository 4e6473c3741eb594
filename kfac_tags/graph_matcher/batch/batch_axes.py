"""Which rows of each layer belong to which example, and which rows of a loss are independent."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from kfac_tags.graph_matcher.batch.axes import Axes, Subaxis, canonical_subaxis
from kfac_tags.graph_matcher.batch.samples import SINGLE, Places, Samples, find_samples
from kfac_tags.graph_matcher.facts import loss_inputs
from kfac_tags.graph_matcher.layers.matching import Match
from kfac_tags.graph_matcher.params.derived import Derived
from kfac_tags.graph_matcher.params.uses import Use
from kfac_tags.tags.primitives import with_role
from kfac_tags.tracer.graph import Graph, Node, Var

_ROWS, _FEATURES = 0, 2


@dataclasses.dataclass(frozen=True)
class ExampleAxes:
    """Where the examples lie, as far as that can be proved."""

    count: int
    of_loss: list[Subaxis | None]  # in the index of its values; None gives all to the first example
    of_use: dict[
        Use, Subaxis
    ]  # in the rows of each layer in which no row's cotangent mixes examples


class BatchAxes:
    """Locates the batch axis in the layers and the losses of a matched graph.

    `sharing="reduce"` needs it to sum each example's rows, per-example gradients to tell the
    examples apart, and `mode="exact"` to let independent rows of a loss share a backward pass.
    `matching.insert_sites` must have run on the graph.
    """

    def __init__(
        self,
        graph: Graph,
        match: Match,
        derived: Derived,
        tags: Sequence[Node],
        params: dict[int, Var],
        reduce: bool,
    ) -> None:
        self.derived, self._derived_uses = derived, derived.uses(derived.of_leaf)
        self._graph, self._match, self._tags, self._params = graph, match, tags, params
        self._canonical = functools.cache(self._place)
        # Where the batch lies in the rows of each use that is reduced.
        self.reduced: dict[Use, Subaxis] = self._find_reduced() if reduce else {}

    @functools.cached_property
    def _axes(self) -> Axes:
        return Axes(self._graph)

    def _place(self, use: Use, subaxis: Subaxis) -> Subaxis | None:
        return canonical_subaxis(use.kind, use.y, subaxis)

    @functools.cached_property
    def _batch_axis(self) -> tuple[Any, list[tuple[Var, Subaxis]] | None]:
        """Where each leading axis of the batch goes, and where the batch axis lies in the losses.

        That is the one that ends up outermost. A batch of one has None.
        """
        arrays = [var for var in self._match.facts.batch if var.shape]
        leading = [(v, Subaxis(0, 1, v.shape[0])) for v in arrays if v.shape[0] > 1]
        forward = self._axes.spread(leading)
        ends = [
            (var, subaxis)
            for tag in self._tags
            for var in loss_inputs([tag])
            for operand in (var, *with_role(tag.params, tag.inputs, "targets"))
            for subaxis in forward[operand]
            if subaxis.axis < len(var.stacked_shape) - tag.params["family"].event_ndim
        ]
        first = min(
            (subaxis for _, subaxis in ends), key=lambda d: (d.axis, -d.stride), default=None
        )
        # The largest array that the loss reads tells whether a leading 1 is the batch.
        read = self._match.facts.any_flow.upstream(v for tag in self._tags for v in tag.inputs)
        sizes = [var.shape[0] for var in sorted(arrays, key=lambda v: -v.size) if var in read]
        if 1 in sizes and (first is None or (first.axis and sizes[0] == 1)):
            return forward, None
        chosen = [end for end in ends if first and end[1].size == first.size]
        return forward, sorted(chosen, key=lambda end: (end[1].axis, -end[1].stride))

    def _find_reduced(self) -> dict[Use, Subaxis]:
        forward, ends = self._batch_axis
        if ends is None:
            return dict.fromkeys(self._match.uses, Subaxis(_ROWS, 1, 1))
        if not ends:
            return {}
        # An array of zeros, such as a first hidden state, has a batch axis that no input gave it.
        backward = self._axes.spread(ends, back=True)
        examples = {}
        for use in self._match.uses:
            subaxes = (d for d in forward[use.y] | backward[use.y] if d.size == ends[0][1].size)
            places = {self._canonical(use, subaxis) for subaxis in subaxes}
            rows = [place for place in places if place and place.axis == _ROWS]
            if len(rows) == 1:
                examples[use] = rows[0]
        return examples

    @functools.cached_property
    def examples(self) -> ExampleAxes:
        """The examples. Where the batch axis is lost, they are the first loss's leading axis."""
        ends, uses = self._batch_axis[1], self._match.uses
        if ends is None:
            return ExampleAxes(
                1, [None] * len(self._tags), dict.fromkeys(uses, Subaxis(_ROWS, 1, 1))
            )
        inputs = [loss_inputs([tag]) for tag in self._tags]
        rows = [
            each[0].stacked_shape[: len(each[0].stacked_shape) - tag.params["family"].event_ndim]
            for each, tag in zip(inputs, self._tags)
        ]
        count = ends[0][1].size if ends else math.prod(rows[0][:1])
        of_loss, places = [], collections.defaultdict(set)
        for each, shape in zip(inputs, rows):
            leading = Subaxis(0, 1, count) if shape[:1] == (count,) else None
            of_loss.append(subaxis := next((d for var, d in ends if var in each), leading))
            for var in each:
                found = self._axes.prove(var, subaxis, self._trained) if subaxis else None
                for use in uses:
                    if found is None or use.y in found:
                        known = found and found[use.y]
                        places[use].add(known and self._canonical(use, known))
        single = {use: found.pop() for use, found in places.items() if len(found) == 1}
        return ExampleAxes(
            count, of_loss, {u: d for u, d in single.items() if d and d.axis == _ROWS}
        )

    @functools.cached_property
    def samples(self) -> Samples:
        """The samples of each loss: its examples, or else one of its whole axes."""
        candidates: dict[Var, Sequence[Subaxis]] = {}
        for tag, examples in zip(self._tags, self.examples.of_loss):
            for var in loss_inputs([tag]):
                shape = var.stacked_shape[
                    : len(var.stacked_shape) - tag.params["family"].event_ndim
                ]
                subaxes = [examples, *(Subaxis(axis, 1, n) for axis, n in enumerate(shape))]
                candidates[var] = [d for d in dict.fromkeys(subaxes) if d and d.size > 1]
        return find_samples(candidates, self._locate)

    def _locate(self, var: Var, subaxis: Subaxis) -> Places:
        found, places = (
            self._axes.prove(var, None if subaxis is SINGLE else subaxis, self._trained),
            Places(),
        )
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
        """Whether no statistic adds up cotangents that come from different values of `subaxis`."""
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
