"""Gives each tagged layer its own copies of its operands, so that its tangents are its own."""

import dataclasses

from kfac_tags.tags.primitives import with_role
from kfac_tags.tracer.editing import identity
from kfac_tags.tracer.graph import Graph, Node, Var, holds, is_layer_tag, is_loss_tag

Layer = dict[str, tuple[Var, ...]]  # "inputs", "outputs" and "params"


def isolate_layers(graph: Graph) -> list[Layer]:
    """Edits `graph`, and returns the variables to tap for each layer tag."""
    tags = [node for node in graph.walk() if is_layer_tag(node)]
    used = {var for node in graph.walk() for var in node.inputs}
    layers = []
    for tag in tags:
        if tag.outputs:  # `register_generic`: the parameter is its own output
            (result,) = tag.outputs
            site = (result if result in used or result in result.graph.outputs else tag.inputs[0],)
            layers.append({"inputs": (), "outputs": site, "params": site})
            continue
        own = _isolate(tag)
        inputs = with_role(tag.params, own, "x")
        params = tuple(var for var in own[1:] if var not in inputs)
        layers.append({"inputs": inputs, "outputs": (own[0],), "params": params})
    return layers


def _isolate(tag: Node) -> list[Var]:
    """Makes the nodes between a tag's operands and its output read copies of the operands."""
    y, *operands = tag.inputs
    graph = y.graph
    layer = _between(graph.nodes, set(operands), y)
    late = [var for var in operands if not any(var in node.inputs for node in layer)]
    # Readers outside the layer keep the original nodes, which are then computed a second time.
    outside = {v for n in graph.nodes if n not in layer and n is not tag for v in n.inputs}
    outside.update(graph.outputs)
    copies = [identity(var, tag) for var in operands]
    pending = {node.inputs[0]: node for node in reversed(copies) if node.inputs[0] not in late}
    renamed = {var: node.outputs[0] for var, node in pending.items()}
    for node in reversed(layer):
        if any(var in outside and var is not y for var in node.outputs):
            outside.update(node.inputs)
    nodes = []
    for node in graph.nodes:
        if node in layer:
            for var in node.inputs:
                if var in pending:
                    nodes.append(pending.pop(var))
                    nodes[-1].checkpoints = node.checkpoints
            shared = any(var in outside for var in node.outputs) and y not in node.outputs
            if shared and not holds(node, lambda n: is_layer_tag(n) or is_loss_tag(n)):
                nodes.append(node)
                fresh = [Var(var.aval, graph) for var in node.outputs]
                renamed.update(zip(node.outputs, fresh))
                node = dataclasses.replace(node, outputs=fresh)
            node.inputs = [renamed.get(var, var) for var in node.inputs]
        nodes.append(node)
    placed = set(nodes)
    graph.nodes = nodes + [node for node in copies if node not in placed]
    return [y, *(node.outputs[0] for node in copies)]


def _between(nodes: list[Node], operands: set[Var], y: Var) -> dict[Node, None]:
    """The nodes on the paths from `operands` to `y`, in order."""
    needed, above = {y} - operands, []
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            above.append(node)
            needed.update(var for var in node.inputs if var not in operands)
    reached, between = set(operands), []
    for node in reversed(above):
        if reached.intersection(node.inputs):
            between.append(node)
            reached.update(node.outputs)
    return dict.fromkeys(between)
