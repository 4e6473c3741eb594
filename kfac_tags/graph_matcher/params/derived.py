"""Follows parameters to where they meet the data, through any function of parameters alone.

A Jastrow factor `a² / (a + r)` is no layer. But `a²` and `a` are each broadcast against the
samples, and taps there hold each sample's gradient with respect to them. The chain rule does the
rest, in a graph that is as small as the parameters.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping

from kfac_tags.graph_matcher.facts import Facts
from kfac_tags.graph_matcher.params import uses, views
from kfac_tags.graph_matcher.params.follow import Walk
from kfac_tags.graph_matcher.params.sources import Source
from kfac_tags.graph_matcher.params.uses import Use
from kfac_tags.graph_matcher.params.views import View
from kfac_tags.tracer.dataflow import Flow, is_complex, is_float, is_ref
from kfac_tags.tracer.graph import Graph, Node, Var, is_loss_tag
from kfac_tags.tracer.primitives import LAYOUT


@dataclasses.dataclass(frozen=True, eq=False)
class Derived:
    """Values that are computed from some parameters and no data, and their uses.

    Attributes:
        values: the parameters and those values. The sources of the uses number them so.
        of_leaf: for each parameter that could be followed, the uses that its gradient comes from.
    """

    whole: Graph
    values: list[Var]
    of_leaf: dict[int, list[Use]]

    def uses(self, leaves: Collection[int]) -> list[Use]:
        """The uses of these `leaves`."""
        return list(dict.fromkeys(use for leaf in sorted(leaves) for use in self.of_leaf[leaf]))

    @functools.cached_property
    def graph(self) -> Graph:
        """Computes the `values` from the inputs of the whole graph."""
        needed = Flow(self.whole, derivatives=False).upstream(self.values)
        nodes = [node for node in self.whole.nodes if not needed.isdisjoint(node.outputs)]
        return Graph(inputs=self.whole.inputs, nodes=nodes, outputs=self.values)


def derive(graph: Graph, params: Mapping[int, Var], facts: Facts) -> Derived:
    """Follows `params`. The elementwise uses that it finds have no sites yet."""
    walk = _Derivation(facts)
    for leaf, var in params.items():
        walk.start(var, {leaf})
    if params:
        walk.graph(graph)
    refused = (number for at in walk.found.refusals.values() for number in at)
    lost = {leaf for number in refused for leaf in walk.origins[number]}
    of_leaf: dict[int, list[Use]] = {leaf: [] for leaf in params if leaf not in lost}
    for use in (use for found in walk.found.uses.values() for use in found):
        for leaf in {leaf for number in use.source.leaves for leaf in walk.origins[number]} - lost:
            of_leaf[leaf].append(use)
    return Derived(graph, walk.values, of_leaf)


class _Derivation(Walk):
    """A walk in which each function of parameters alone is one more parameter."""

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self.values: list[Var] = []
        self.origins: list[set[int]] = []  # the leaves that each value is computed from

    def start(self, var: Var, leaves: set[int]) -> None:
        self.views[var] = [View(Source.of_leaf(len(self.values), var.shape), var.shape)]
        self.values.append(var)
        self.origins.append(leaves)

    def _node(self, node: Node) -> None:
        numbers = [number for var in node.inputs for number in self._leaves(var)]
        if not numbers or self.facts.live.isdisjoint(node.outputs):
            return
        # A view has a real slope.
        is_real = node.name in LAYOUT or not any(map(is_complex, node.outputs))
        rule = views.RULES.get(node.name) if is_real else None
        if (results := rule and rule(node, self.views, self.facts)) is not None:
            self.views.update((var, r) for var, r in zip(node.outputs, results) if r)
        elif node.outputs[0].graph.parent is None and self.facts.data.isdisjoint(node.outputs):
            leaves = set().union(*(self.origins[number] for number in numbers))
            for var in node.outputs:
                if is_float(var) and var.size:
                    self.start(var, leaves)
        elif any(var.size for var in node.outputs):
            self._consume(node, node.inputs)

    def _use(self, node: Node, operand: int, view: View) -> None:
        if node.bodies or is_loss_tag(node) or is_ref(node.inputs[operand]):
            self._refuse(node, view, "it cannot be tapped")
            return
        rule = uses.RULES.get(node.name)
        use = rule(node, operand, view, self.facts) if rule else None
        self.found.uses.setdefault(node, []).append(
            use or uses.elementwise_use(node, operand, view)
        )
