"""Finds the constants that multiply a layer, such as the 30 in `sin(30 * (x @ w + b))`.

Batch norm does the opposite: it takes any gain out of the layer before it.
"""

import math

from kfac_tags.graph_matcher.facts import Facts, operand_of
from kfac_tags.graph_matcher.params.uses import Use
from kfac_tags.tracer.graph import Node, Var
from kfac_tags.tracer.primitives import LAYOUT


def weight_gain(use: Use, facts: Facts) -> float:
    """The product of the constants that scale the weight of `use`, its input and its output."""
    return abs((use.source.gain or 1.0) * _input_gain(use, facts) * _output_gain(use, facts))


def bias_gain(use: Use, facts: Facts) -> float:
    """The product of the constants that scale the bias of `use`, which must have one."""
    assert use.bias_source is not None
    return abs((use.bias_source.gain or 1.0) * _output_gain(use, facts))


def is_batch_normalised(use: Use, facts: Facts) -> bool:
    """Whether each output of `use` has its mean over the rows subtracted, as under batch norm."""
    copies, pending, readers = set(), [use.y], []
    while pending:
        copies.add(var := pending.pop())
        for node in filter(None, map(facts.producer.get, facts.flow.after.get(var, ()))):
            if node.name in LAYOUT or (use.bias is not None and node is use.bias.node):
                pending += [a for a in node.outputs if a not in copies]
            readers.append(node)
    # The sum is over the leading axis, and leaves one number for each output.
    sums = (n for n in readers if n.name == "reduce_sum" and 0 in n.params["axes"])
    widths = use.source.shape[2], use.source.shape[0] * use.source.shape[2]
    means = facts.flow.downstream(n.outputs[0] for n in sums if n.outputs[0].size in widths)
    return use.y.size not in widths and any(
        node.name == "sub" and node.inputs[1] in means for node in readers
    )


def _input_gain(use: Use, facts: Facts) -> float:
    gain, var = 1.0, None if use.one_hot else use.x
    while var is not None and (node := facts.producer.get(var)):
        operands = [operand_of(node, var)] if node.name in LAYOUT else node.inputs
        factors = ((operand, _factor(node, operand, facts)) for operand in operands)
        var, factor = next((pair for pair in factors if pair[1]), (None, 1.0))
        gain *= factor
    return gain


def _output_gain(use: Use, facts: Facts) -> float:
    """Follows the output as long as it has one reader, which scales it or adds its bias."""
    if use.name == "shift":  # It may end in a residual, whose scale belongs to the loss.
        return 1.0
    gain, var = 1.0, use.node.outputs[0] if use.x is None else use.y
    while len(readers := facts.live.intersection(facts.flow.after.get(var, ()))) == 1:
        (result,) = readers
        if (node := facts.producer.get(result)) is None or var in facts.loss_inputs:
            break
        adds_bias = use.bias is not None and node is use.bias.node
        if not (factor := 1.0 if adds_bias else _factor(node, var, facts)):
            break
        gain, var = gain * factor, result
    return gain


def _factor(node: Node, operand: Var, facts: Facts) -> float:
    """The constant by which `node` multiplies `operand`, or 0 if it does something else."""
    if node.name in LAYOUT or node.name == "neg":
        return 1.0
    is_first = bool(node.inputs) and operand is node.inputs[0]
    if node.name != "mul" and not (node.name == "div" and is_first):
        return 0.0
    constant = facts.scalar(node.inputs[is_first])
    if not constant or not math.isfinite(constant):
        return 0.0
    return constant if node.name == "mul" else 1 / constant
