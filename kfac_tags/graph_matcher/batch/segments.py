"""Finds the sums over segments by which a batch of graphs pools its nodes and its edges."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kfac_tags.graph_matcher.batch.examples import Examples, find_examples
from kfac_tags.graph_matcher.facts import loss_inputs, value_shape
from kfac_tags.tracer.dataflow import Flow
from kfac_tags.tracer.graph import Graph, Node, Var


class Pooling(NamedTuple):
    """A `segment_sum` of `rows` into `segments`, by the `numbers` [row, 1] of their segments."""

    rows: int
    segments: int
    numbers: Var
    result: Var


def find_poolings(graph: Graph, batch: Sequence[Var]) -> list[Pooling]:
    """The sums whose segments the batch decides."""
    sums = [node for node in graph.walk() if _is_segment_sum(node)]
    data = Flow(graph, derivatives=False).downstream(batch) if sums else set()
    return [
        Pooling(node.inputs[1].shape[0], node.inputs[0].shape[0], node.inputs[1], node.outputs[0])
        for node in sums
        if node.inputs[1] in data
    ]


def _is_segment_sum(node: Node) -> bool:
    if node.name != "scatter-add":
        return False
    along_first = node.params["dimension_numbers"].scatter_dims_to_operand_dims == (0,)
    return along_first and len(node.inputs[1].shape) == 2


def find_outermost_examples(
    graph: Graph, tags: Sequence[Node], batch: list[Var], excluded: Collection[int]
) -> Examples:
    """Those of `find_examples`, unless they are nodes and another loss is of their graphs."""
    found = find_examples(graph, tags, batch, excluded)
    others = {value_shape(tag)[:1] for tag, at in zip(tags, found.of_loss) if at is None}
    poolings = find_poolings(graph, batch) if others else []
    if any(p.rows == found.size and (p.segments,) in others for p in poolings):
        of_nodes = {i for i, var in enumerate(batch) if var.shape[:1] == (found.size,)}
        return find_examples(graph, tags, batch, of_nodes.union(excluded))
    return found


def as_graphs(
    graph: Graph, batch: Sequence[Var], examples: Examples, excluded: Collection[int]
) -> Examples | None:
    """`examples`, with the axes of nodes and edges that grow with them, if the batch has such."""
    lengths = {n for pooling in find_poolings(graph, batch) for n in pooling[:2]}
    if not lengths or not examples.size:
        return None
    lengths.add(examples.size)
    fitting = {
        i: [a for a, n in enumerate(var.shape) if n in lengths] for i, var in enumerate(batch)
    }
    linked = {i: axes[0] for i, axes in fitting.items() if axes and i not in excluded}
    return dataclasses.replace(examples, linked=linked | dict(examples.axes))


def find_owners(
    graph: Graph, tags: Sequence[Node], batch: Sequence[Var], examples: Examples
) -> list[Var | None]:
    """For each loss on nodes, such as that on forces: the number of each node's graph.

    Those numbers are the ones that pool as many rows into the examples of another loss. Where
    several do, they must all come from the same arrays of the batch.
    """
    pooled = [var for tag, at in zip(tags, examples.of_loss) if at for var in loss_inputs([tag])]
    flow = Flow(graph, derivatives=False)
    before = flow.upstream(pooled)
    poolings = [p for p in find_poolings(graph, batch) if p.result in before]
    poolings = [p for p in poolings if p.segments == examples.count and p.numbers.graph is graph]

    def owner(tag: Node) -> Var | None:
        found = [p.numbers for p in poolings if value_shape(tag)[:1] == (p.rows,)]
        sources = {frozenset(flow.upstream([var]).intersection(batch)) for var in found}
        return found[0] if len(sources) == 1 else None

    return [None if at else owner(tag) for tag, at in zip(tags, examples.of_loss)]
