"""Follows every parameter to its uses, in one pass over the graph."""

import collections
import dataclasses
from collections.abc import Mapping

from kfac_tags.graph_matcher.facts import Facts, carries
from kfac_tags.graph_matcher.params import experts, uses, views
from kfac_tags.graph_matcher.params.sources import Source
from kfac_tags.graph_matcher.params.uses import Use
from kfac_tags.graph_matcher.params.views import View, Views
from kfac_tags.tags.layers import GENERIC
from kfac_tags.tracer.dataflow import is_complex, is_float, links, written
from kfac_tags.tracer.graph import TRANSPARENT, Graph, Node, Var, is_layer_tag, is_loss_tag
from kfac_tags.tracer.primitives import ELEMENTWISE, LAYOUT, NO_DERIVATIVE, PRODUCTS

_JOINS = ("concatenate", "stack", "dynamic_update_slice", "loss_tag")
_IGNORED = {*NO_DERIVATIVE, experts.RESULT}
_OPAQUE = {
    "while": "it is used inside `while_loop`",
    "custom_vjp_call": "it is used inside a `custom_vjp` function",
    "custom_jvp_call": "it passes through a function with a derivative of its own (`custom_jvp`)",
    "scan": "it is the first carry of a `scan`",
    "conv_general_dilated": "it is the input of a convolution",
    "gather": "only part of each row is looked up",
    "dynamic_slice": "it is sliced along several axes at computed positions",
}


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Why a parameter has no structured block."""

    node: Node | None
    reason: str


@dataclasses.dataclass
class FoundUses:
    """What became of the parameters, by leaf number."""

    views: Views = dataclasses.field(default_factory=dict)
    uses: dict[Node, list[Use]] = dataclasses.field(default_factory=dict)
    refusals: dict[Node, dict[int, Refusal]] = dataclasses.field(default_factory=dict)
    generic: dict[int, Node] = dataclasses.field(default_factory=dict)


def follow(graph: Graph, params: Mapping[int, Var], facts: Facts) -> FoundUses:
    """The uses that feed a loss, and the places where no rule applies."""
    walk = Walk(facts)
    for leaf, var in params.items():
        walk.views[var] = [View(Source.of_leaf(leaf, var.shape), var.shape)]
    walk.graph(graph)
    return walk.found


class Walk:
    """Carries views through a graph, and notes each node that consumes one."""

    def __init__(self, facts: Facts) -> None:
        self.facts, self.found = facts, FoundUses()
        self.views = self.found.views
        # Matrices of parameters that were mixed with other arrays without gaining rows. If such a
        # matrix goes on to act as a weight, then it was neither a scale nor an embedding.
        self.computed: dict[Var, list[Use]] = collections.defaultdict(list)

    def graph(self, graph: Graph) -> None:
        for node in graph.nodes:
            if is_layer_tag(node) and node.params["kind"] == GENERIC:
                self.found.generic.update(dict.fromkeys(self._leaves(node.inputs[0]), node))
            if is_loss_tag(node):
                self._consume(node, [v for v in node.inputs if v in self.facts.loss_inputs])
                if node.inputs[0] in self.views:
                    self.views[node.outputs[0]] = self.views[node.inputs[0]]
            elif node.name in TRANSPARENT:
                self._enter(node)
            elif not self.facts.live.isdisjoint(written(node)):
                for view in (view for var in node.inputs for view in self.views.get(var, ())):
                    self._refuse(node, view, "it is written to a ref")
            elif node.name not in _IGNORED and any(map(is_float, node.outputs)):
                self._node(node)

    def _node(self, node: Node) -> None:
        live = not self.facts.live.isdisjoint(node.outputs)
        if any(var in self.views for var in node.inputs):
            rule = views.RULES.get(node.name)
            results = rule(node, self.views, self.facts) if rule else None
            if results is not None:
                self.views.update((var, r) for var, r in zip(node.outputs, results) if r)
            elif live and any(var.size for var in node.outputs):
                self._consume(node, node.inputs)
        elif computed := [use for var in node.inputs for use in self.computed.get(var, ())]:
            if node.name in LAYOUT:
                self.computed[node.outputs[0]] += computed
            elif node.name in PRODUCTS and live:
                for use in computed:
                    reason = f"the weight at {node.line} is computed from it and other arrays"
                    self._refuse(use.node, use.view, reason)

    def _enter(self, node: Node) -> None:
        carried = set(carries(node))
        for outer, inner, gain in links(node):
            if inner.graph not in node.bodies or outer.graph is inner.graph:
                continue
            if inner in carried:
                if inner in self.facts.live:
                    self._consume(node, [outer], only=inner.graph.inputs.index(inner))
            elif outer in self.views and node.name == "scan":
                self.views[inner] = [v.into_scan(scanned=bool(gain)) for v in self.views[outer]]
            elif outer in self.views:
                self.views[inner] = self.views[outer]
        for body in node.bodies:
            self.graph(body)
        for inner, target, _ in links(node):
            if inner.graph in node.bodies and target in self.facts.live:
                for view in self.views.get(inner, ()):
                    self._refuse(node, view, f"it is returned from a `{node.name}`")

    def _consume(self, node: Node, operands: list[Var], only: int | None = None) -> None:
        for i, var in enumerate(node.inputs):
            if var in operands and only in (None, i):
                for view in self.views.get(var, ()):
                    self._use(node, i, view)

    def _use(self, node: Node, operand: int, view: View) -> None:
        rule = uses.RULES.get(node.name)
        use = rule(node, operand, view, self.facts) if rule else None
        if use is not None and any(map(is_complex, node.outputs)):
            self._refuse(node, view, "its layer works on complex values")
            return
        if use is None:
            mixes = node.name in ELEMENTWISE or node.name in _JOINS
            others = [v for v in node.inputs if v not in self.views and v.size > 1]
            data = any(not self.facts.is_static(v) for v in node.inputs if v not in self.views)
            if view.repeats or is_loss_tag(node) or (mixes and (others or data)):
                use = uses.elementwise_use(node, operand, view)
        if use is None:
            nonlinear = f"it passes through `{node.name}`, which is no layer"
            self._refuse(node, view, _OPAQUE.get(node.name, nonlinear))
            return
        self.found.uses.setdefault(node, []).append(use)
        if (use.diagonal and not use.view.repeats) or (use.one_hot and node.name != "dot_general"):
            kept = use.view.inner if use.diagonal else node.params["slice_sizes"]
            from_weights = use.diagonal and node.outputs[0] not in self.facts.data
            if from_weights or sum(n > 1 for n in kept) > 1:
                self.computed[node.outputs[0]].append(use)

    def _leaves(self, var: Var) -> list[int]:
        return [leaf for view in self.views.get(var, ()) for leaf in view.core.leaves]

    def _refuse(self, node: Node, view: View, reason: str) -> None:
        refused = self.found.refusals.setdefault(node, {})
        for leaf in view.core.leaves:
            refused.setdefault(leaf, Refusal(node, reason))
