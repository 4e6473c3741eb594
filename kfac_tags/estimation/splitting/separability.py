"""Whether a loss is separable: which sums it takes over its examples, and what it makes of them.

A loss can be split if it is `head(sums)`, where each sum adds a value of each example, and `head`
is linear in the sums that carry a derivative. That covers means, sums, masks, signed weights and
means of means. A sum without a derivative may also go back to the examples, as the mean of an
advantage does. It is then found in a pass of its own. `aux` may be any function of such sums.
"""

import dataclasses
import functools
from collections.abc import Collection
from typing import NamedTuple

from kfac_tags.estimation.splitting.growth import Coupling, Growth, number
from kfac_tags.estimation.splitting.scaling import ONE, Multiplier, Scaling
from kfac_tags.graph_matcher.facts import is_inferred
from kfac_tags.tracer.dataflow import Flow, is_ref
from kfac_tags.tracer.graph import Graph, Node, Var, holds, is_loss_tag
from kfac_tags.tracer.primitives import COLLECTIVES, COPIES, LAYOUT, WITH_BODIES, is_linear

_KINDS = {
    **dict.fromkeys(("reduce_sum", "dot_general", "scatter-add"), "sum"),
    **dict.fromkeys(("reduce_max", "reduce_or"), "max"),
    **dict.fromkeys(("reduce_min", "reduce_and"), "min"),
}
_OF_LOOPS = {ONE: "sum", Multiplier(-1): "mean"}
_MOST_ROUNDS = 3  # of passes for sums that need other sums, as a variance needs the mean


class Sum(NamedTuple):
    """A result of a top-level node that sums over the examples."""

    node: Node
    position: int
    kind: str  # "sum", "mean", "max" or "min"

    @property
    def var(self) -> Var:
        return self.node.outputs[self.position]


@dataclasses.dataclass(frozen=True, eq=False)
class Separation:
    """Some results of a loss as a function of its sums over the examples.

    Attributes:
        results: the scalar, or the leaves of `aux`.
        summed: the values that add up examples, also inside loops.
        trained: the values that carry a derivative which counts.
        feedback: the operands, by node and position, in which each example reads the whole batch.
        head: gives the results that are not per example, and then the feedback. Its inputs are
            those of the graph, of which it reads no example, and the sums.
        rounds: the numbers of the sums that each pass finds, before the parts can be run.
        draws: the nodes whose key each part must make its own.
    """

    growth: Growth
    results: list[Var]
    sums: list[Sum]
    summed: list[Var]
    trained: set[Var]
    feedback: list[tuple[Node, int]]
    head: Graph
    rounds: list[list[int]]
    draws: list[Node]

    @functools.cached_property
    def scaling(self) -> Scaling:
        """What multiplies each trained value."""
        totals = [own.var for own in self.sums if own.var not in self.trained]
        return Scaling(self.growth, self.growth.graph.nodes, self.summed, totals, self.trained)

    def divides_by(self, examples: int) -> bool:
        """Whether the loss writes out a mean over so many `examples`, as `sum() / 32` does."""
        growth = self.growth
        summands = {s.var: s.node.inputs[0].size // s.var.size // growth.size for s in self.sums}
        for node in self.head.nodes:
            if node.inputs and node.inputs[0] in summands:
                if node.name in COPIES:
                    summands[node.outputs[0]] = summands[node.inputs[0]]
                elif node.name == "div" and (by := _literal(growth, node.inputs[1])):
                    is_count = number(by) in (examples, examples * summands[node.inputs[0]])
                    if is_count and by not in growth.powers:
                        return True
        return False


def _literal(growth: Growth, var: Var) -> Var | None:
    while (node := growth.flow.producer.get(var)) and node.name in LAYOUT:
        var = node.inputs[0]
    return None if number(var) is None else var


def uses_collectives(graph: Graph) -> bool:
    """Whether the loss itself exchanges values between devices."""
    return any(node.name in COLLECTIVES for node in graph.walk())


def of_scalar(growth: Growth, params: Collection[Var]) -> Separation | Coupling:
    """The separation of the scalar that a loss returns, and of the inputs of its explicit tags."""
    graph = growth.graph
    tags = [node for node in graph.walk() if is_loss_tag(node) and not is_inferred(node)]
    read = [var for tag in tags for var in tag.inputs]
    found = _find(growth, graph.outputs[:1], read, Flow(graph).downstream(params), {"sum"})
    return found if isinstance(found, Coupling) else _nonlinearity(found) or found


def of_aux(growth: Growth) -> Separation | Coupling:
    """The separation of all further results."""
    results = growth.graph.outputs[1:]
    if any(growth.axes[var] and not growth.is_in_order(var) for var in results):
        return Coupling("one of its arrays interleaves the examples with another axis")
    return _find(growth, results, [], set(), set(_KINDS.values()))


def mixing(growth: Growth, read: list[Var]) -> Coupling | None:
    """How the values in `read` depend on other examples than their own, if they do."""
    found = _find(growth, [], read, set(), set())
    return found if isinstance(found, Coupling) else None


def _find(
    growth: Growth, results: list[Var], read: list[Var], trained: set[Var], kinds: set[str]
) -> Separation | Coupling:
    graph, flow = growth.graph, growth.flow
    needed = flow.upstream([*results, *read], stop=growth.given)
    nodes = [node for node in graph.walk() if not needed.isdisjoint(node.outputs)]
    summed: dict[Var, Node] = {}
    for node in nodes:
        if found := growth.coupling(node, needed):
            return found
        grows = [any(growth.axes[var] for var in side) for side in (node.inputs, node.outputs)]
        if grows == [True, False] and node.name not in WITH_BODIES:
            if _KINDS.get(node.name) not in kinds or not _starts_at_zero(growth, node):
                return Coupling.at(node)
            summed[node.outputs[0]] = node
    sums = _top_level_sums(growth, summed, needed)
    if isinstance(sums, Coupling):
        return sums
    feedback = _feedback(growth, nodes, sums, summed, trained)
    if isinstance(feedback, Coupling):
        return feedback

    fed = [node.inputs[i] for node, i in feedback]
    outputs, ends = [var for var in results if not growth.axes[var]] + fed, [s.var for s in sums]
    inside = flow.upstream(outputs, stop=ends)
    head = Graph(inputs=[*graph.inputs, *ends], outputs=outputs)
    head.nodes = [node for node in graph.nodes if not inside.isdisjoint(node.outputs)]
    for node in head.nodes:
        is_tag = (is_loss_tag(node) and not is_inferred(node)) or holds(node, is_loss_tag)
        reads = any(is_ref(var) or growth.axes[var] for var in node.inputs)
        if is_tag or reads:
            return Coupling.at(node, "cannot be run apart from its examples")
    # The scalar's head runs in each part, and that of `aux` only after the last.
    early = flow.upstream(fed) if "max" in kinds else needed - trained
    rounds = _rounds(flow, sums, early)
    if len(rounds) > _MOST_ROUNDS:
        return Coupling.at(feedback[0][0], "gives each example a value of the whole batch")
    parts = results, sums, list(summed), trained, feedback, head, rounds, growth.draws(needed)
    return Separation(growth, *parts)


def _starts_at_zero(growth: Growth, node: Node) -> bool:
    if node.name != "scatter-add":
        return True
    start = _literal(growth, node.inputs[0])
    return start is not None and number(start) == 0


def _top_level_sums(
    growth: Growth, summed: dict[Var, Node], needed: set[Var]
) -> list[Sum] | Coupling:
    """A loop or a branch whose results are linear in its inner sums counts as a sum itself."""
    sums = []
    for node in growth.graph.nodes:
        if node.outputs and node.outputs[0] in summed:
            sums.append(Sum(node, 0, _KINDS[node.name]))
        inner = {var: at for var, at in summed.items() if var.graph.owners()[:1] == [node]}
        if not inner:
            continue
        scaling, after = Scaling(growth, [node], inner), growth.flow.downstream(inner)
        is_plain = all(
            _KINDS[at.name] == "sum" and not var.graph.barrier for var, at in inner.items()
        )
        for i, var in enumerate(node.outputs):
            if var in needed and var in after:
                kind = _OF_LOOPS.get(scaling[var] or Multiplier(1))
                if not is_plain or not kind or (kind == "sum" and var in scaling.offset):
                    return Coupling.at(next(iter(inner.values())))
                sums.append(Sum(node, i, kind))
    return sums


def _feedback(
    growth: Growth, nodes: list[Node], sums: list[Sum], summed: Collection[Var], trained: set[Var]
) -> list[tuple[Node, int]] | Coupling:
    """The operands in which a node that works on examples reads a sum or the batch's size."""
    whole, found, counted = set(growth.powers), [], set(nodes)
    for node in growth.graph.nodes:
        is_sum = any(own.node is node for own in sums)
        is_own = is_sum or any(growth.axes[var] for var in node.outputs) or is_loss_tag(node)
        read = [i for i, var in enumerate(node.inputs) if var in whole]
        if not is_own and read:
            whole.update(node.outputs)
        elif read and node in counted and growth.places.isdisjoint(node.outputs):
            if any(node.inputs[i] in trained for i in read):
                return Coupling.at(node, "gives each example a value of the whole batch")
            found += [(node, i) for i in read]
        whole.update(own.var for own in sums if own.node is node)
    # Inside a loop or a call, nothing can take the place of such a value.
    inside = {var for node in nodes for var in node.outputs if var.graph is not growth.graph}
    seeds = {var for var in (*summed, *growth.powers) if var.graph is not growth.graph}
    outside = {var for node in growth.graph.nodes for var in node.outputs}
    reached = growth.flow.downstream(seeds, stop=outside | growth.places) & inside
    for node in nodes:
        if any(var in reached and growth.is_per_example(var) for var in node.outputs):
            return Coupling.at(node, "gives each example a value of the whole batch")
    return found


def _nonlinearity(separation: Separation) -> Coupling | None:
    """The node of the head that is not linear in the trained sums, if there is one."""
    linear = {own.var for own in separation.sums} & separation.trained
    for node in separation.head.nodes:
        if not linear.isdisjoint(node.inputs):
            if not is_linear(node, linear):
                return Coupling.at(node, "is not linear in the sum of its examples")
            linear.update(node.outputs)
    return None


def _rounds(flow: Flow, sums: list[Sum], early: set[Var]) -> list[list[int]]:
    depths: dict[int, int] = {}
    for i, own in enumerate(sums):
        if own.var in early:
            before = flow.upstream(own.node.inputs)
            depths[i] = max((d + 1 for j, d in depths.items() if sums[j].var in before), default=0)
            if depths[i] > _MOST_ROUNDS:
                break
    return [[i for i in depths if depths[i] == d] for d in sorted(set(depths.values()))]
