"""The arithmetic of a graph's products, convolutions and decompositions."""

import math

import jax

from kfac_tags.kernels import convolutions
from kfac_tags.tracer.graph import Graph, Node, Var


def node_flops(node: Node) -> int:
    """The FLOPs of one node, without its bodies."""
    if node.name == "dot_general":
        contracted = node.params["dimension_numbers"][0][0]
        return 2 * node.outputs[0].size * math.prod(node.inputs[0].shape[i] for i in contracted)
    if node.name == "conv_general_dilated":
        return convolutions.count_flops(node.params, node.inputs[1].shape, node.outputs[0].shape)
    if node.name == "convolution":
        return node.params["flops"]
    if node.name == "cholesky":
        return node.inputs[0].size * node.inputs[0].shape[-1] // 3
    if node.name == "triangular_solve":
        return node.outputs[0].size * node.inputs[0].shape[-1]
    return 0


def running_bodies(node: Node) -> list[Graph]:
    """The bodies of `node`, less the branches of `platform_dependent` for other platforms."""
    if not (platforms := node.params.get("branches_platforms")):
        return node.bodies
    pairs, backend = zip(node.bodies, platforms), jax.default_backend()
    return [next(body for body, names in pairs if names is None or backend in names)]


def count_flops(graph: Graph, needed: set[Var]) -> int:
    """The FLOPs of the nodes with a `needed` result. A branch counts as its dearest body."""
    total = 0
    for node in graph.nodes:
        if not needed.isdisjoint(node.outputs):
            bodies = max((count_flops(body, needed) for body in running_bodies(node)), default=0)
            total += node_flops(node) + bodies * node.params.get("length", 1)
    return total
