"""Puts explicit layer tags in the place of what the matcher found for the same parameters."""

import collections
from typing import Any

from kfac_tags.graph_matcher.facts import Facts
from kfac_tags.graph_matcher.params.follow import FoundUses
from kfac_tags.graph_matcher.params.uses import Use, make_use
from kfac_tags.tags import kinds, layers
from kfac_tags.tracer.dataflow import is_complex
from kfac_tags.tracer.graph import Graph, Node, Var, is_layer_tag


def apply_tags(graph: Graph, found: FoundUses, facts: Facts) -> None:
    """Edits `found`. A tag whose weight is not a plain parameter is left to the matcher."""
    seen = set()
    for tag in graph.walk():
        if not is_layer_tag(tag) or tag.params["kind"] in (layers.GENERIC, layers.MATCHED):
            continue
        y = tag.inputs[0]
        if y not in facts.live or y.graph.barrier or tuple(tag.inputs) in seen:
            continue
        seen.add(tuple(tag.inputs))
        made = {role: _use(tag, i, found) for i, role in enumerate(tag.params["roles"]) if i > 1}
        claimed = [use for use in made.values() if use is not None]
        if claimed:
            _claim(tag, {leaf for use in claimed for leaf in use.source.leaves}, found, facts)
            found.uses[tag] = claimed
        weight, bias = made.get("w"), made.get("b")
        if weight and bias and _is_mapped(tag, 2) == _is_mapped(tag, 3):
            groups, _, out = weight.source.shape
            if weight.view.stack == bias.view.stack:
                weight.bias, weight.bias_source = bias, bias.source.reshape((groups, 1, out))


def _is_mapped(tag: Node, operand: int) -> list[bool]:
    return [axes[operand] is not None for _, axes in tag.params["maps"]]


def _unmapped_shape(tag: Node, operand: int) -> tuple[int, ...]:
    shape = list(tag.inputs[operand].shape)
    for _, axes in reversed(tag.params["maps"]):
        if axes[operand] is not None:
            del shape[axes[operand]]
    return tuple(shape)


def _use(tag: Node, operand: int, found: FoundUses) -> Use | None:
    views, role = found.views.get(tag.inputs[operand], []), tag.params["roles"][operand]
    if len(views) != 1 or views[0].repeats or is_complex(tag.inputs[0]):
        return None
    kind: Any = tag.params["kind"]
    if kind == layers.SCALE_AND_SHIFT:
        kind = kinds.elementwise(_unmapped_shape(tag, 0), _unmapped_shape(tag, operand), role)
    elif role == "b":
        kind = kinds.BiasOf(kind)
    for size, axes in tag.params["maps"]:
        if axes[0] is None:
            return None
        kind = kinds.Mapped(kind, size, axes[1], axes[0], axes[operand])
    x = tag.inputs[1] if role in ("w", "scale") else None
    return make_use(
        kind, views[0], x, tag.inputs[0], tag, operand, diagonal=role != "w", explicit=True
    )


def _claim(tag: Node, leaves: set[int], found: FoundUses, facts: Facts) -> None:
    """Forgets the uses of `leaves` that are nearest above the tag's output."""
    y, x = tag.inputs[:2]
    pending: collections.deque[Var] = collections.deque([y])
    seen, missing = {x, y}, set(leaves)
    while pending and missing:
        node = facts.producer.get(pending.popleft())
        if node is None:
            continue
        for inner in [node, *(n for body in node.bodies for n in body.walk())]:
            refused = found.refusals.get(inner, {})
            for leaf in leaves.intersection(refused):
                del refused[leaf]
                missing.discard(leaf)
            for use in list(found.uses.get(inner, ())):
                if not use.explicit and leaves.issuperset(use.source.leaves):
                    found.uses[inner].remove(use)
                    missing.difference_update(use.source.leaves)
        fresh = [var for var in node.inputs if var not in seen and var in facts.trained]
        seen.update(fresh)
        pending += fresh
