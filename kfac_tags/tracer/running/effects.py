"""Lets a graph run again without its effects, so that the user sees them once for each step."""

from collections.abc import Sequence
from typing import Any

import jax

from kfac_tags.tracer.dataflow import is_ref
from kfac_tags.tracer.graph import Graph, Node, Var
from kfac_tags.tracer.primitives import CALLBACKS

Snapshot = dict[int, Any]  # the contents of each ref from outside, by the ref's identity


def is_message(node: Node) -> bool:
    """Whether `node` only tells the host something, as `jax.debug.print` does."""
    return not node.outputs and node.name in CALLBACKS


def _outside_refs(graph: Graph, args: Sequence[Any]) -> dict[Var, Any]:
    constants = {var: var.value for node in graph.nodes for var in node.inputs}
    every = constants | dict(zip(graph.inputs, args))
    return {var: value for var, value in every.items() if value is not None and is_ref(var)}


def snapshot(graph: Graph, args: Sequence[Any]) -> Snapshot:
    """What the refs that `graph` closes over, or is passed, hold now."""
    return {id(ref): ref[...] for ref in _outside_refs(graph, args).values()}


def scratch_refs(graph: Graph, args: Sequence[Any], contents: Snapshot) -> dict[Var, Any]:
    """A private copy of each of those refs, with the `contents` of a snapshot where it has them."""
    refs = _outside_refs(graph, args)
    copies = {
        id(ref): jax.new_ref(contents[id(ref)] if id(ref) in contents else ref[...])
        for ref in refs.values()
    }
    return {var: copies[id(ref)] for var, ref in refs.items()}
