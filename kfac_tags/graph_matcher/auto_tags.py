"""Writes what the matcher finds back into a function, as layer tags."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from kfac_tags.graph_matcher.facts import Facts, loss_inputs
from kfac_tags.graph_matcher.layers import matching
from kfac_tags.graph_matcher.params.uses import Use
from kfac_tags.tags.layers import MATCHED, bind_layer
from kfac_tags.tracer.dataflow import is_float
from kfac_tags.tracer.editing import edit
from kfac_tags.tracer.graph import Graph, Node, Var, is_loss_tag
from kfac_tags.tracer.primitives import LAYOUT
from kfac_tags.tracer.running.interpreter import run
from kfac_tags.tracer.tracing import PerShape, leaf_range, trace


def auto_register_tags(
    func: Callable[..., Any], func_args: Sequence[Any], params_index: int = 0
) -> Callable[..., Any]:
    """Tags each layer that feeds a tagged loss, for use with the tracer.

    If `func` tags no loss, the layers that feed its result are tagged. Layers that are tagged
    already stay as they are. The optimizers and estimators match layers by themselves.

    Args:
        func: the function whose layers are wanted.
        func_args: example arguments, which only give shapes.
        params_index: the position of the parameters among them.

    Returns:
        A function that computes what `func` does, with the tags.

    Examples:
        >>> import jax, jax.numpy as jnp, kfac_tags as kt
        >>> args = jnp.ones((2, 2)), jnp.ones((3, 2))
        >>> tagged = kt.auto_register_tags(lambda w, x: jnp.tanh(x @ w), args)
        >>> len(kt.extract_tags(jax.make_jaxpr(tagged)(*args))[0])
        1
    """

    def prepare(*args: Any) -> tuple[Graph, Any]:
        traced = trace(func, args)
        graph = traced.graph()
        _add_tags(graph, leaf_range(args, params_index))
        return graph, jax.tree.structure(traced.result)

    programs = PerShape(prepare)
    programs(*func_args)

    @functools.wraps(func)
    def tagged(*args: Any) -> Any:
        graph, tree = programs(*args)
        return tree.unflatten(run(graph, jax.tree.leaves(args), keep_tags=True)[0])

    return tagged


def _add_tags(graph: Graph, span: slice) -> None:
    leaves = graph.inputs[span]
    params = {i: var for i, var in enumerate(leaves) if is_float(var) and var.size}
    batch = graph.inputs[: span.start] + graph.inputs[span.stop :]
    ends = loss_inputs(filter(is_loss_tag, graph.walk())) or graph.outputs
    facts = Facts(graph, params.values(), batch, ends)
    match = matching.match(graph, params, facts, [var.shape for var in leaves])

    layers: dict[Node, list[dict[str, Var]]] = {}  # by the node that the tags follow
    joined = {use for matrix in match.matrices if matrix.has_bias for use in matrix.uses}
    order = {node: i for i, node in enumerate(graph.walk())}
    for use in sorted((u for u in match.uses if not u.explicit), key=lambda u: order[u.node]):
        if not use.node.outputs or is_loss_tag(use.node) or use.node.bodies:
            continue
        node, layer = use.node, _operands(use, match.facts)
        if use in joined and use.bias:
            node = use.bias.node
            layer |= {"y": node.outputs[0], "b": _parameter(use.bias, match.facts)}
        elif "shift" in layer and (scales := _scales_before(layer, layers, match.facts)):
            layer = scales.pop() | {"y": layer["y"], "shift": layer["shift"]}
        layers.setdefault(node, []).append(layer)

    def tagged(node: Node) -> list[Node]:
        return [node, *(_tag(layer, node) for layer in layers.get(node, ()))]

    edit(graph, tagged)


def _parameter(use: Use, facts: Facts) -> Var:
    return facts.origin(use.node.inputs[use.operand], LAYOUT)[0]


def _operands(use: Use, facts: Facts) -> dict[str, Var]:
    node, own = use.node, use.node.inputs[use.operand]
    x = use.x or next((var for var in node.inputs if var is not own), own)
    return {"y": node.outputs[0], "x": x, use.name if use.diagonal else "w": _parameter(use, facts)}


def _scales_before(
    shift: dict[str, Var], layers: dict[Node, list[dict[str, Var]]], facts: Facts
) -> list[dict[str, Var]]:
    """The list that holds the scale layer which feeds only `shift`, if there is one."""
    x = shift["x"]
    found = layers.get(facts.producer[x], []) if x in facts.producer else []
    alone = len(found) == 1 and len(facts.flow.after[x]) == 1
    return found if alone and "scale" in found[0] and "shift" not in found[0] else []


def _tag(layer: dict[str, Var], like: Node) -> Node:
    def apply(*operands: Any) -> list[Any]:
        return [bind_layer(MATCHED, **dict(zip(layer, operands)))]

    params = {"kind": MATCHED, "roles": tuple(layer), "maps": ()}
    return Node(
        "layer_tag", params, list(layer.values()), [], apply, like.checkpoints, like.sources
    )
