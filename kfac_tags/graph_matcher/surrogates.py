"""Tells a loss from a surrogate, whose gradient is wanted and whose value means nothing."""

from kfac_tags.graph_matcher.facts import Facts, operand_of
from kfac_tags.tracer.graph import Node, Var
from kfac_tags.tracer.primitives import COMPLEX_PARTS, LAYOUT, is_linear


def is_surrogate(tag: Node, scalar: Var, facts: Facts) -> bool:
    """Whether `scalar` is linear in what a `tag` without targets marks, as `mean(E · log ψ)` is.

    It is then not the loss that the tag names, and has no least value.
    """
    moving = facts.flow.downstream([_unscaled(tag.inputs[0], facts)])
    between = moving & facts.flow.upstream([scalar])
    nodes = (facts.producer[var] for var in between if var in facts.producer)
    after = [node for node in nodes if not moving.isdisjoint(node.inputs)]
    return (
        all(is_linear(node, moving) for node in after) if between else scalar not in facts.trained
    )


def _unscaled(var: Var, facts: Facts) -> Var:
    """What `var` is a multiple or a part of."""
    while node := facts.producer.get(var):
        trained = [operand for operand in node.inputs if operand in facts.trained]
        if node.name in LAYOUT:
            var = operand_of(node, var)
        elif node.name in COMPLEX_PARTS | {"mul", "div"} and trained and is_linear(node, trained):
            var = trained[0]
        else:
            break
    return var
