"""Which values of a graph depend on which."""

import collections
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from kfac_tags._base import versions
from kfac_tags.tracer.graph import Graph, Node, Var, holds, is_layer_tag, is_loss_tag
from kfac_tags.tracer.primitives import NO_DERIVATIVE, WITH_BODIES


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_float(var: Var) -> bool:
    """Whether a derivative can pass through `var`."""
    return _is_inexact(var.dtype)


def is_complex(var: Var) -> bool:
    return is_float(var) and jnp.issubdtype(var.dtype, jnp.complexfloating)


def is_ref(var: Var) -> bool:
    """Whether `var` is a mutable array."""
    return isinstance(var.aval, jax.ref.AbstractRef)


def written(node: Node) -> list[Var]:
    """The refs that `node` may write to. Each depends on all of its operands, as a result does."""
    return [] if node.name in ("get", "freeze") else list(filter(is_ref, node.inputs))


def links(node: Node) -> Iterator[tuple[Var, Var, int]]:
    """How values pass into and out of the bodies of a scan, branch, loop or call.

    Yields (source, target, axes that the target gains): -1 for a scanned operand and 1 for a
    stacked result.
    """
    if node.name == "scan":
        (body,), (consts, carry) = node.bodies, versions.scan_arity(node.params)
        for i, (outer, inner) in enumerate(zip(node.inputs, body.inputs)):
            yield outer, inner, -(i >= consts + carry)
        for i, (inner, outer) in enumerate(zip(body.outputs, node.outputs)):
            yield inner, outer, int(i >= carry)
        yield from ((a, b, 0) for a, b in zip(body.outputs[:carry], body.inputs[consts:]))
    elif node.name == "while":
        body, consts = node.bodies[1], node.params["body_nconsts"]
        operands = node.inputs[node.params["cond_nconsts"] :]
        yield from ((a, b, 0) for a, b in zip(operands, body.inputs))
        yield from ((a, b, 0) for a, b in zip(body.outputs, body.inputs[consts:]))
        yield from ((a, b, 0) for a, b in zip(body.inputs[consts:], node.outputs))
    else:
        for body in node.bodies:
            operands = node.inputs[node.name == "cond" :]
            yield from ((a, b, 0) for a, b in zip(operands, body.inputs))
            yield from ((a, b, 0) for a, b in zip(body.outputs, node.outputs))


def operands(node: Node) -> list[Var]:
    """The inputs that a node's outputs are computed from."""
    return node.inputs[:1] if is_loss_tag(node) else node.inputs


class Flow:
    """The edges of a graph: all of them, or those that carry a derivative."""

    def __init__(self, graph: Graph, *, derivatives: bool = True) -> None:
        self.after: dict[Var, list[Var]] = collections.defaultdict(list)
        self.before: dict[Var, list[Var]] = collections.defaultdict(list)
        self.producer: dict[Var, Node] = {}
        for node in graph.walk():
            self.producer.update((var, node) for var in node.outputs)
            if derivatives and node.name in NO_DERIVATIVE:
                continue
            edges = [link[:2] for link in links(node)] if node.name in WITH_BODIES else []
            # A custom derivative may depend on any operand, whatever the body does.
            if node.name not in ("scan", "cond", "while"):
                edges += [(a, b) for a in operands(node) for b in node.outputs]
            elif node.name == "cond":
                edges += [(node.inputs[0], b) for b in node.outputs]
            for ref in written(node):
                edges += [(a, ref) for a in node.inputs]
                edges += [(inner, ref) for outer, inner, _ in links(node) if outer is ref]
            for a, b in edges:
                if not derivatives or (is_float(a) and is_float(b)):
                    self.after[a].append(b)
                    self.before[b].append(a)

    def upstream(self, start: Iterable[Var], stop: Iterable[Var] = ()) -> set[Var]:
        """`start` and all that it depends on, other than through `stop`."""
        return _reach(self.before, start, set(stop))

    def downstream(self, start: Iterable[Var], stop: Iterable[Var] = ()) -> set[Var]:
        """`start` and all that depends on it, other than through `stop`."""
        return _reach(self.after, start, set(stop))


def _reach(edges: dict[Var, list[Var]], start: Iterable[Var], stop: set[Var]) -> set[Var]:
    seen = set(start) - stop
    pending = list(seen)
    while pending:
        for var in edges.get(pending.pop(), ()):
            if var not in seen and var not in stop:
                seen.add(var)
                pending.append(var)
    return seen


def prune(graph: Graph) -> None:
    """Drops the top-level nodes that neither the outputs nor a loss tag need."""
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if (
            needed.intersection(node.outputs + written(node))
            or is_loss_tag(node)
            or holds(node, is_loss_tag)
        ):
            needed.update(node.inputs)
            kept.append(node)
        elif is_layer_tag(node):
            kept.append(node)
    # A layer tag may come before or after the uses of its output, so it is judged last.
    if tags := [node for node in kept if is_layer_tag(node) and node.inputs[0] in needed]:
        needed.update(var for node in tags for var in node.inputs)
        for node in reversed(graph.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
    keep = {node for node in kept if not is_layer_tag(node) or node.inputs[0] in needed}
    graph.nodes = [node for node in graph.nodes if node in keep]
