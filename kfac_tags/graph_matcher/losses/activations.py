"""Tells the model's activations, which a data loss is made of, from functions of its weights."""

from kfac_tags.graph_matcher.facts import Facts
from kfac_tags.tags import penalties
from kfac_tags.tracer.graph import Graph, Node, Var
from kfac_tags.tracer.primitives import ELEMENTWISE, LAYOUT, PRODUCTS, WITH_BODIES


def find_activations(graph: Graph, facts: Facts) -> set[Var]:
    """The trained values that come after a layer. A penalty on the weights has none.

    That holds also if its anchor or its mask comes with the batch. Only in a function without any
    layer, such as `(w - x) ** 2`, does all that reads the batch count.
    """
    lookups = (n for n in graph.walk() if n.name == "gather" and n.inputs[1].size > 1)
    seen = facts.data | facts.flow.downstream(node.outputs[0] for node in lookups)
    layers = (node for node in graph.walk() if _is_layer(node, facts, seen))
    names = (node for node in graph.walk() if node.name == "name")
    marked = [node.outputs[0] for node in names if node.params["name"] == penalties.NAME]
    outputs = (var for node in layers for var in node.outputs)
    found = facts.flow.downstream(outputs, stop=marked) & facts.trained
    return found if graph.outputs[0] in found else facts.trained & facts.data


def _is_layer(node: Node, facts: Facts, seen: set[Var]) -> bool:
    """Whether trained values meet examples in `node`. Those in `seen` depend on examples."""
    trained = {var for var in node.inputs if var in facts.trained}
    if not trained or not node.outputs or node.name in WITH_BODIES:
        return False
    meets_array = any(var.shape and var not in trained for var in node.inputs)
    is_product = node.name in PRODUCTS or (node.name == "mul" and node.outputs[0].size > 1)
    if is_product and len(trained) > 1:
        return not seen.isdisjoint(trained)
    if node.name in ELEMENTWISE:
        largest = max(facts.origin(var, LAYOUT)[0].size for var in trained)
        return meets_array and node.outputs[0].size > largest
    return meets_array and (is_product or bool(node.bodies))
