"""Rewrites a choice between a weight and its `stop_gradient`, so that it keeps its block."""

import functools
from collections.abc import Callable
from typing import Any

from jax import lax

from kfac_tags.graph_matcher.facts import Facts
from kfac_tags.tracer.editing import edit, emit, redefine
from kfac_tags.tracer.graph import Graph, Node, Var
from kfac_tags.tracer.primitives import LAYOUT, PRODUCTS

_USERS = PRODUCTS | {"add", "mul"}


def lift_gates(graph: Graph, facts: Facts) -> bool:
    """Makes a `select_n` of each result that all branches of a `cond` only pass on."""

    def lifted(node: Node) -> list[Node] | None:
        nodes = [node]
        for i, var in enumerate(node.outputs if node.name == "cond" else ()):
            if (found := _passed_on(node, i, facts)) and found[0] in facts.trained:
                gate = functools.partial(_gate, found[1])
                value = emit(gate, [node.inputs[0], found[0]], node, nodes)
                nodes.append(redefine(var, value, node))
                node.outputs[i] = Var(var.aval, var.graph)
        return nodes if len(nodes) > 1 else None

    return edit(graph, lifted)


def _passed_on(cond: Node, result: int, facts: Facts) -> tuple[Var, list[bool]] | None:
    """The operand that each branch returns, and whether each stops its derivative."""
    operands, stops = set(), []
    for body in cond.bodies:
        var, chain = facts.origin(body.outputs[result], {"stop_gradient", "copy"})
        operands.add(cond.inputs[1 + body.inputs.index(var)] if var in body.inputs else None)
        stops.append(any(node.name == "stop_gradient" for node in chain))
    operand = operands.pop()
    return None if operands or operand is None else (operand, stops)


def _gate(stops: list[bool], which: Any, a: Any) -> Any:
    return lax.select_n(which, *(lax.stop_gradient(a) if stop else a for stop in stops))


def after_use(node: Node, facts: Facts) -> tuple[Callable[..., Any], list[Var]] | None:
    """`x @ select(flag, w, stop_gradient(w))` as a choice between two products.

    Where the flag is known only when the program runs, the layer's cotangent then follows it. The
    compiler computes the product once.
    """
    for side, var in enumerate(node.inputs if node.name in _USERS else ()):
        chosen, chain = facts.origin(var, LAYOUT)
        gate = facts.producer.get(chosen)
        if gate is None or gate.name != "select_n" or any(len(n.inputs) > 1 for n in chain):
            continue
        which, *cases = gate.inputs
        origins = [facts.origin(case, {"stop_gradient"})[0] for case in cases]
        is_one = not which.shape and not facts.is_fixed(which) and len(set(origins)) == 1
        if is_one and origins[0] in facts.weights:
            stops = [case is not origins[0] for case in cases]
            function = functools.partial(_of_each_case, node, side, chain, stops)
            return function, [which, origins[0], *node.inputs]
    return None


def _of_each_case(
    node: Node, side: int, chain: list[Node], stops: list[bool], which: Any, w: Any, *args: Any
) -> Any:
    def use(w: Any) -> Any:
        for link in reversed(chain):
            (w,) = link.apply(w)
        return node.apply(*args[:side], w, *args[side + 1 :])[0]

    both = {False: use(w), True: use(lax.stop_gradient(w))}
    return lax.select_n(which, *(both[stop] for stop in stops))
