"""Walks back from the returned scalar through all that only weighs and adds up loss values.

The walk ends at the terms of the loss: the convex pieces that are recognised, and whatever else it
meets. It copies each node that it passes, so that a term's cotangent holds no other path.
"""

import collections
import dataclasses
import functools
from typing import NamedTuple

from kfac_tags.graph_matcher.facts import carries
from kfac_tags.graph_matcher.losses.convex import match_convex
from kfac_tags.graph_matcher.losses.curves import match_curve
from kfac_tags.graph_matcher.losses.pieces import Context, Piece
from kfac_tags.graph_matcher.losses.probing import MOVES
from kfac_tags.graph_matcher.losses.softmaxes import match_softmax
from kfac_tags.tags.families import SquaredError
from kfac_tags.tracer.dataflow import is_complex
from kfac_tags.tracer.graph import TRANSPARENT, Graph, Node, Var
from kfac_tags.tracer.primitives import COPIES


class Slot(NamedTuple):
    """A place where the walk reads a value: an operand of a node, or a result of a graph."""

    variables: list[Var]
    position: int
    reader: Node | None  # as it was before it was copied

    def fill(self, var: Var) -> None:
        self.variables[self.position] = var


@dataclasses.dataclass
class Terms:
    """What the walk has found. `slots` tells where the scalar reads each value."""

    slots: dict[Var, list[Slot]]
    pieces: dict[Piece, list[Slot]]  # with the slots of the linear terms that each one takes
    unknown: list[Var]
    copies: dict[Node, Node]  # of the nodes that were passed


def find_terms(graph: Graph, context: Context, with_flat: bool) -> Terms:
    """The terms of the first result of `graph`. It then reads copies, which are yet to be added."""
    walk = _TermSearch(graph, context, with_flat)
    walk.slots[graph.outputs[0]].append(Slot(graph.outputs, 0, None))
    walk.visit(graph)
    lacking = [p for p in walk.pieces if p.needs_terms and walk.taken.isdisjoint(p.chain)]
    pieces = {piece: slots for piece, slots in walk.pieces.items() if piece not in lacking}
    return Terms(walk.slots, pieces, walk.unknown + [p.output for p in lacking], walk.copies)


class _TermSearch:
    def __init__(self, graph: Graph, context: Context, with_flat: bool) -> None:
        self.context, self.facts, self._with_flat = context, context.facts, with_flat
        self.slots: dict[Var, list[Slot]] = collections.defaultdict(list)
        self.pieces: dict[Piece, list[Slot]] = {}
        self.unknown: list[Var] = []
        self.copies: dict[Node, Node] = {}
        self.taken: set[Var] = set()  # the values whose linear terms went to a piece
        self._cancelling: set[Node] = set()  # pairs of functions that undo each other
        self._coupled: set[Var] = set()  # sums that enter together, as in a correlation
        sums = (node.outputs[0] for node in graph.walk() if self._sums_all(node))
        self._totals = {var for var in self.facts.flow.downstream(sums) if var.size == 1}

    def _sums_all(self, node: Node) -> bool:
        """Whether `node` adds up values to one number, and is no layer."""
        if node.name not in ("reduce_sum", "dot_general") or node.outputs[0].size != 1:
            return False
        before = (self.facts.producer.get(var, node) for var in node.inputs)
        return all(self.facts.weights.isdisjoint(n.inputs) for n in (node, *before))

    def _activations(self, node: Node) -> set[Var]:
        return self.context.activations.intersection(node.inputs)

    def _is_outer(self, node: Node) -> bool:
        """Whether `node` is a function of whole sums, as the root of a mean square is."""
        is_real = not any(map(is_complex, node.inputs))
        is_small = len(node.outputs) == 1 and node.outputs[0].size == 1
        return is_real and is_small and self._totals.issuperset(self._activations(node))

    def _passes(self, node: Node) -> bool:
        if not self._activations(node):
            return False
        is_linear = self.context.is_linear(node) and self.facts.weights.isdisjoint(node.inputs)
        return is_linear or node in self._cancelling or self._is_outer(node)

    @functools.cached_property
    def _used_elsewhere(self) -> set[Var]:
        """The values that reach the scalar also in a way that the walk does not take."""
        ends = (
            var
            for node in self.context.order
            if node.name not in TRANSPARENT
            and not self.facts.live.isdisjoint(node.outputs)
            and not self._passes(node)
            for var in node.inputs
        )
        return self.facts.flow.upstream(ends)

    def visit(self, graph: Graph) -> None:
        """Visits the nodes of `graph` from last to first, so a piece comes before its chain."""
        for node in reversed(graph.nodes):
            outputs = [var for var in node.outputs if self._is_open(var)]
            if not outputs:
                continue
            if node.name in TRANSPARENT:
                self._enter(node, outputs)
            elif piece := self._recognise(node):
                self.pieces[piece] = []
            elif self._passes(node):
                self._copy(node)
            else:
                self.unknown += outputs

    def _is_open(self, var: Var) -> bool:
        """Whether the scalar reads `var`, and no piece takes that as its linear term."""
        if var not in self.slots or any(var in piece.shifts for piece in self.pieces):
            return False
        takers = [piece for piece in self.pieces if piece.takes_terms and var in piece.chain]
        if takers:
            self.taken.add(var)
            for slot in self.slots[var]:
                meeting = functools.partial(self._meeting, slot)
                self.pieces[min(takers, key=meeting) if takers[1:] else takers[0]].append(slot)
        return not takers

    def _meeting(self, slot: Slot, piece: Piece) -> int:
        """The place in the program at which the term that `slot` reads is added to `piece`.

        A linear term that would fit several pieces, such as a label's logit, goes to the one that
        it meets first.
        """
        flow, order = self.facts.flow, self.context.order
        own = flow.downstream(slot.reader.outputs if slot.reader else ())
        shared = own & flow.downstream([piece.output])
        return min((order[flow.producer[v]] for v in shared if v in flow.producer), default=0)

    def _recognise(self, node: Node) -> Piece | None:
        if node in self._cancelling or not self._coupled.isdisjoint(node.outputs):
            return None
        if self.context.is_linear(node) and len(self._activations(node)) < 2:
            # A constant that is added belongs to the value of a loss that has no name.
            adds = node.name in ("add", "sub")
            return match_convex(node, self.context, self._with_flat) if adds else None
        if node.name == "log":
            picked = self.facts.origin(node.inputs[0], COPIES | MOVES)[0]
            if (power := self.facts.producer.get(picked)) and power.name == "exp":
                self._cancelling |= {node, power}
                return None
        piece = match_softmax(node, self.context) or match_curve(node, self.context)
        if piece and isinstance(piece.family, SquaredError):
            root = self.facts.producer.get(piece.chain[0])
            if root and root.name == "sqrt" and self._activations(node) == {piece.chain[0]}:
                self._cancelling |= {node, root}
                return None
        if piece or self._is_outer(node):
            return piece
        return match_convex(node, self.context, self._with_flat)

    def _copy(self, node: Node) -> None:
        outputs = [Var(var.aval, var.graph) for var in node.outputs]
        copy = self.copies[node] = dataclasses.replace(
            node, inputs=list(node.inputs), outputs=outputs
        )
        for old, new in zip(node.outputs, outputs):
            for slot in self.slots.get(old, ()):
                if old not in self.taken:
                    slot.fill(new)
        read = self._activations(node)
        couples = len(read) > 1 and not self.context.is_linear(node)
        if couples or not self._coupled.isdisjoint(node.outputs):
            self._coupled |= read
        for i, var in enumerate(node.inputs):
            if var in read:
                self.slots[var].append(Slot(copy.inputs, i, node))

    def _enter(self, node: Node, outputs: list[Var]) -> None:
        """Walks into a scan or a branch, from those of its `outputs` that the scalar reads.

        Such a node cannot be copied. So an output that is also used in another way is not followed,
        and becomes an unknown term.
        """
        carried = carries(node)
        entered = set()
        for var in outputs:
            i = node.outputs.index(var)
            if not self._used_elsewhere.isdisjoint([var, *carried[i : i + 1]]):
                self.unknown.append(var)
                continue
            entered.update(carried[i : i + 1])
            for body in node.bodies:
                if body.outputs[i] in self.context.activations:
                    self.slots[body.outputs[i]].append(Slot(body.outputs, i, node))
                    if var in self._coupled:
                        self._coupled.add(body.outputs[i])
        for body in node.bodies:
            self.visit(body)
        start = int(node.name == "cond")
        for i, inner in enumerate(zip(*(body.inputs for body in node.bodies)), start):
            outer, read = node.inputs[i], list(filter(self._is_open, inner))
            if not self._used_elsewhere.isdisjoint(inner) or (
                inner[0] in carried and inner[0] not in entered
            ):
                self.unknown += read
            elif read and outer in self.context.activations:
                self.slots[outer].append(Slot(node.inputs, i, node))
