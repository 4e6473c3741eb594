"""Finds the weight that each bias belongs with."""

import collections
from collections.abc import Iterator

import numpy as np

from kfac_tags.graph_matcher.facts import Facts, operand_of
from kfac_tags.graph_matcher.params.follow import FoundUses
from kfac_tags.graph_matcher.params.sources import Source
from kfac_tags.graph_matcher.params.uses import Use
from kfac_tags.graph_matcher.params.views import View
from kfac_tags.tracer.graph import Node, Var
from kfac_tags.tracer.primitives import COPIES, RESHAPES, SUMS

_REACH = 32  # values searched for each bias, which keeps matching linear in the graph


def attach_biases(found: FoundUses, facts: Facts) -> None:
    """Gives a product the nearest shift that sees the same cotangent and spans its outputs."""
    for node, uses in found.uses.items():
        for use in uses:
            if use.diagonal and not use.explicit and node.name in SUMS:
                _attach(use, found, facts)


def _attach(bias: Use, found: FoundUses, facts: Facts) -> None:
    node = bias.node
    view = bias.view.times(-1.0) if node.name == "sub" else bias.view
    other = node.inputs[1 - bias.operand]
    pending = collections.deque([(other, view)] if other.shape == view.shape else [])
    for _ in range(_REACH):
        if not pending:
            return
        var, view = pending.popleft()
        producer = facts.producer.get(var)
        readers = sum(after in facts.live for after in facts.flow.after.get(var, ()))
        if producer is None or readers != 1 or var in facts.loss_inputs:
            continue
        for use in found.uses.get(producer, ()):
            if not (use.diagonal or use.one_hot or use.bias) and (source := _as_bias(use, view)):
                use.bias, use.bias_source = bias, source
                return
        pending += _before(producer, var, view, facts)


def _as_bias(use: Use, view: View) -> Source | None:
    groups, _, out = use.source.shape
    if np.prod(view.core.shape) != groups * out:
        return None
    try:
        source = view.core.then(use.kind.outputs)
    except ValueError:  # it varies over the rows, and has too few features to make the groups
        return None
    return source.reshape((groups, 1, out)) if source.shape[-2:] == (groups, out) else None


def _before(node: Node, var: Var, view: View, facts: Facts) -> Iterator[tuple[Var, View]]:
    """The operands of `node` to which `view` could be added instead of to its output `var`."""
    first = operand_of(node, var) if node.inputs else var
    if node.name in COPIES:
        yield first, view
    elif node.name == "transpose":
        yield first, view.transpose(np.argsort(node.params["permutation"]).tolist())
    elif node.name in RESHAPES or (node.name == "broadcast_in_dim" and first.size == var.size):
        order = node.params.get("dimensions") if node.name == "reshape" else None
        if not order and (moved := view.reshape(first.shape)):
            yield first, moved
    elif node.name == "neg":
        yield first, view.times(-1.0)
    elif node.name in SUMS:
        for i, operand in enumerate(node.inputs):
            if operand.shape == var.shape:
                yield operand, view.times(-1.0) if i and node.name == "sub" else view
    elif node.name in ("mul", "div"):
        for i, operand in enumerate(node.inputs[: 2 if node.name == "mul" else 1]):
            if operand.shape == var.shape and (factor := facts.scalar(node.inputs[1 - i])):
                yield operand, view.times(1 / factor if node.name == "mul" else factor)
