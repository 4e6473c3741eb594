"""What is known of each value in a graph before any layer is matched."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from kfac_tags._base import versions
from kfac_tags.tags.primitives import with_role
from kfac_tags.tracer.dataflow import Flow, is_float, is_ref, links
from kfac_tags.tracer.graph import CUSTOM_CALLS, TRANSPARENT, Graph, Node, Var, is_loss_tag
from kfac_tags.tracer.primitives import AFFINE, CALLBACKS, COLLECTIVES, COPIES, LAYOUT, SLICES

# Even from constants, these give nothing that could be computed while tracing.
_UNREPEATABLE = CALLBACKS | COLLECTIVES | {"rng_uniform", "loss_tag"}


def operand_of(node: Node, output: Var) -> Var:
    """The operand that a layout node makes `output` from."""
    return node.inputs[node.outputs.index(output) if node.name in COPIES else 0]


class Facts:
    """Sorts the variables of `graph` by what they depend on.

    Attributes:
        trained: a derivative reaches them from a parameter.
        data: they depend on the batch.
        fixed: they depend on constants alone.
        weights: parameters that were only rearranged, scaled or offset.
        live: a derivative reaches a loss from them.
    """

    def __init__(
        self, graph: Graph, params: Iterable[Var], batch: Iterable[Var], ends: Iterable[Var]
    ) -> None:
        self.flow, self.any_flow = Flow(graph), Flow(graph, derivatives=False)
        self.producer = self.flow.producer
        self.params, self.batch = list(params), list(batch)
        self.weights = set(self.params)
        self.trained = self.flow.downstream(self.weights)
        self.data = self.any_flow.downstream(self.batch)
        self.loss_inputs = set(ends)
        self.live = self.flow.upstream(self.loss_inputs)
        self._fixed: set[Var] = set()
        self._outer: dict[Var, Var] = {}  # the body inputs that are the same in each call
        self._values: dict[Var, Any] = {}
        self._sort(graph)

    def _sort(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.name in TRANSPARENT:
                self._enter(node)
            elif all(map(self.is_fixed, node.inputs)):
                opaque = node.bodies and node.name not in CUSTOM_CALLS
                has_refs = any(map(is_ref, node.inputs + node.outputs))
                if not (opaque or has_refs or node.name in _UNREPEATABLE):
                    self._fixed.update(node.outputs)
            elif node.name in LAYOUT or node.name in SLICES or node.name in AFFINE:
                rest = [v for v in node.inputs if v not in self.weights and is_float(v)]
                if not self.weights.isdisjoint(node.inputs) and all(map(self.is_static, rest)):
                    self.weights.update(filter(is_float, node.outputs))

    def _enter(self, node: Node) -> None:
        carried = set(carries(node))
        for outer, inner, gain in links(node):
            if inner.graph in node.bodies and inner not in carried:
                if outer in self.weights:
                    self.weights.add(inner)
                if not gain:
                    self._outer[inner] = outer
                    if self.is_fixed(outer):
                        self._fixed.add(inner)
        for body in node.bodies:
            self._sort(body)

    def is_fixed(self, var: Var) -> bool:
        if var.value is None:
            return var in self._fixed
        return not isinstance(var.value, jax.core.Tracer)

    def is_static(self, var: Var) -> bool:
        """Whether `var` comes from constants and frozen parameters alone."""
        return var not in self.trained and var not in self.data

    def value(self, var: Var) -> np.ndarray:
        """The value of a fixed variable."""
        return np.asarray(self._compute(var, self._values))

    def _compute(self, var: Var, known: dict[Var, Any]) -> Any:
        pending = [var]
        with jax.ensure_compile_time_eval():
            while pending:
                top = pending[-1]
                if top.value is not None:
                    known[top] = top.value
                if top in known:
                    pending.pop()
                    continue
                needs = [self._outer[top]] if top in self._outer else self.producer[top].inputs
                if missing := [v for v in needs if v not in known]:
                    pending += missing
                elif top in self._outer:
                    known[top] = known[needs[0]]
                else:
                    node = self.producer[top]
                    operands = [known[v] for v in needs]
                    # A constant is the same on all devices, also outside their `shard_map`.
                    results = operands if node.name == "pvary" else node.apply(*operands)
                    known.update(zip(node.outputs, results))
        return known[var]

    def sequence(self, var: Var) -> np.ndarray | None:
        """The value of `var` in each iteration, if it depends only on its scan's counter."""
        scan = var.graph.owner
        if scan is None or scan.name != "scan" or not self.is_static(var):
            return None
        body, (consts, carry) = var.graph, versions.scan_arity(scan.params)
        needed = self.any_flow.upstream([var])
        moving = [i for i in range(consts, len(body.inputs)) if body.inputs[i] in needed]
        outside = (v for v in needed if v.graph is not body or v.value is not None)
        if not all(map(self.is_fixed, outside)):
            return None
        outer = {i: self.value(scan.inputs[i]) for i in moving}
        state = {i: outer[i] for i in moving if i < consts + carry}
        steps, values = range(scan.params["length"]), {}
        for step in reversed(steps) if scan.params["reverse"] else steps:
            known = {body.inputs[i]: state[i] if i in state else outer[i][step] for i in moving}
            values[step] = self._compute(var, known)
            state = {i: self._compute(body.outputs[i - consts], known) for i in state}
        return np.array([values[step] for step in steps])

    def scalar(self, var: Var) -> float | None:
        """The value of `var`, if it is one fixed number in every element."""
        while var in self.producer and self.producer[var].name == "broadcast_in_dim":
            var = self.producer[var].inputs[0]
        return float(self.value(var).item()) if var.size == 1 and self.is_fixed(var) else None

    def origin(self, var: Var, through: set[str]) -> tuple[Var, list[Node]]:
        """What `var` is made from by nodes named in `through`, and those nodes, last first."""
        chain = []
        while (node := self.producer.get(var)) and node.name in through:
            if node.params.get("dimensions") and node.name == "reshape":
                break
            chain.append(node)
            var = operand_of(node, var)
        return var, chain


def carries(node: Node) -> list[Var]:
    """The body inputs of a scan that hold its carry."""
    if node.name != "scan":
        return []
    consts, carry = versions.scan_arity(node.params)
    return node.bodies[0].inputs[consts : consts + carry]


def loss_tags(graph: Graph) -> list[Node]:
    """The loss tags that count: all but those whose values never reach the first output."""
    tags = [node for node in graph.walk() if is_loss_tag(node)]
    if not any(map(is_inferred, tags)):
        return tags
    reaching = Flow(graph).upstream(graph.outputs[:1])
    return [tag for tag in tags if not is_inferred(tag) or tag.outputs[0] in reaching]


def loss_inputs(tags: Iterable[Node]) -> list[Var]:
    return [var for tag in tags for var in with_role(tag.params, tag.inputs, "input")]


def value_shape(tag: Node) -> tuple[int, ...]:
    """The shape of the values of a loss, with an axis for each scan around it."""
    shape = loss_inputs([tag])[0].stacked_shape
    return shape[: len(shape) - tag.params["family"].event_ndim]


def is_inferred(tag: Node) -> bool:
    """Whether the weights of a loss come from differentiating the returned scalar."""
    return tag.params["roles"][0] == "values"
