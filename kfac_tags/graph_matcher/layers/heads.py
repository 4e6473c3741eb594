"""Finds the output layers: those that feed a loss and no further layer."""

from kfac_tags.graph_matcher.facts import Facts
from kfac_tags.graph_matcher.layers.matching import Match
from kfac_tags.graph_matcher.layers.matrices import Matrix
from kfac_tags.tracer.graph import Node, holds
from kfac_tags.tracer.primitives import ORDINARY, PRODUCTS


def find_heads(match: Match) -> set[Matrix]:
    """The matrices whose output reaches a loss through no product, and feeds no trained matrix.

    Frozen products count too, so an adapter under a frozen output layer is no head.
    """
    facts = match.facts
    products = {var for var, node in facts.producer.items() if _multiplies(node, facts)}
    last = facts.flow.upstream(facts.loss_inputs, stop=products)
    last |= facts.loss_inputs | {source for var in last for source in facts.flow.before[var]}
    feeding = facts.flow.upstream(use.x for m in match.matrices for use in m.uses if use.x)
    return {m for m in match.matrices if any(u.y in last and u.y not in feeding for u in m.uses)}


def _multiplies(node: Node, facts: Facts) -> bool:
    """Whether `node` is a product, or a fused kernel that holds one or takes a weight matrix."""
    if node.name in PRODUCTS:
        return True
    if node.name in ORDINARY:
        return False
    takes_matrix = any(var in facts.weights and len(var.shape) > 1 for var in node.inputs)
    return takes_matrix or holds(node, lambda inner: inner.name in PRODUCTS)
