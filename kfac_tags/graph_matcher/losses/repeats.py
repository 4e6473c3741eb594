"""Merges what a loss computes twice, so that `(f - y) * (f - y)` has one residual."""

from collections.abc import Hashable

import numpy as np

from kfac_tags.graph_matcher.facts import Facts
from kfac_tags.tracer.graph import TRANSPARENT, Graph, Var
from kfac_tags.tracer.primitives import AFFINE, RESHAPES, SLICES

_CHEAP = AFFINE | RESHAPES | SLICES | set(
    """abs broadcast_in_dim convert_element_type eq exp gather ge gt iota le logistic lt max ne
    reduce_max select_n stop_gradient transpose""".split()  # noqa: SIM905
)  # fmt: skip


def merge_repeats(graph: Graph, facts: Facts) -> bool:
    """Edits the nodes after the last layers. Returns whether there was anything to merge."""
    readers = (
        node
        for node in graph.walk()
        if node.name not in TRANSPARENT and not facts.weights.isdisjoint(node.inputs)
    )
    return _merge(graph, facts.any_flow.upstream(v for node in readers for v in node.outputs))


def _merge(graph: Graph, model: set[Var]) -> bool:
    first: dict[Hashable, list[Var]] = {}
    same: dict[Var, Var] = {}
    changed = False
    for node in graph.nodes:
        node.inputs = [same.get(var, var) for var in node.inputs]
        if node.name in TRANSPARENT:
            changed |= any([_merge(body, model) for body in node.bodies])
        elif node.name in _CHEAP and model.isdisjoint(node.outputs):
            key = node.name, node.checkpoints, *node.params.items(), *map(_identity, node.inputs)
            if first.setdefault(key, node.outputs) is not node.outputs:
                same.update(zip(node.outputs, first[key]))
    return changed or bool(same)


def _identity(var: Var) -> Hashable:
    """Equal for two variables that are known to hold the same."""
    if var.value is None:
        return var
    is_literal = not var.shape and isinstance(var.value, int | float | np.generic | np.ndarray)
    return var.aval, np.asarray(var.value).tobytes() if is_literal else id(var.value)
