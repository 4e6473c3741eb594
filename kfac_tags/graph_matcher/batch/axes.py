"""Follows an axis through a graph.

Forwards, it finds the batch axis at each layer. Backwards, it proves that the rows of a loss
depend on different rows of a layer, so that they can share a backward pass. A primitive without a
rule loses the axis, which costs passes or is reported, and is never wrong.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax

from kfac_tags.tags.kinds import LayerKind, Shape, other_axes
from kfac_tags.tracer.dataflow import is_float, links, operands, written
from kfac_tags.tracer.graph import Graph, Node, Var
from kfac_tags.tracer.primitives import COPIES, REDUCTIONS, RESHAPES, WITH_BODIES, mixed_axes
from kfac_tags.tracer.tracing import trace


class Subaxis(NamedTuple):
    """One of the axes that a reshape has merged into `axis`, such as the batch in batch × time.

    Its index is `index // stride % size`, for the index along `axis` of a stacked shape.
    """

    axis: int
    stride: int
    size: int


Step = Callable[[Subaxis, bool], Subaxis | None]  # takes a subaxis, and whether to go backwards


def _axis_map(node: Node, operand: int, out: Var) -> dict[int, int]:
    """The output axis of each operand axis along which the node works element by element."""
    name, params, shape = node.name, node.params, node.inputs[operand].shape
    rank = len(shape)

    if (mixed := mixed_axes(node)) is not None:
        return {axis: axis for axis in other_axes(rank, mixed)}
    if name in REDUCTIONS or name in ("argmax", "argmin", "unstack"):
        kept = other_axes(rank, params["axes"] if "axes" in params else (params["axis"],))
        return {axis: i for i, axis in enumerate(kept)}
    if name == "stack":
        return {axis: axis + (axis >= params["axis"]) for axis in range(rank)}
    if name == "transpose":
        return {axis: i for i, axis in enumerate(params["permutation"])}
    if name == "broadcast_in_dim":
        return dict(enumerate(params["broadcast_dimensions"]))
    if name == "conv_general_dilated" and operand == 0:
        return {params["dimension_numbers"].lhs_spec[0]: params["dimension_numbers"].out_spec[0]}
    if name == "dot_general":
        contracted, batched = (pair[operand] for pair in params["dimension_numbers"])
        free = other_axes(rank, contracted, batched)
        first = len(out.shape) - len(free) if operand else len(batched)
        return {a: i for i, a in enumerate(batched)} | {a: first + i for i, a in enumerate(free)}
    if name == "gather":
        numbers = params["dimension_numbers"]
        batch = other_axes(len(out.shape), numbers.offset_dims)
        if operand:
            return dict(enumerate(batch))
        kept = other_axes(rank, numbers.collapsed_slice_dims, numbers.operand_batching_dims)
        paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims)
        return dict(zip(kept, numbers.offset_dims)) | {a: batch[i] for a, i in paired}
    return {}


def _reshaped(subaxis: Subaxis, before: Shape, after: Shape) -> Subaxis | None:
    flat = subaxis.stride * math.prod(before[subaxis.axis + 1 :])
    for axis, n in enumerate(after):
        inner = math.prod(after[axis + 1 :])
        if flat % inner == 0 and n * inner % (flat * subaxis.size) == 0:
            return Subaxis(axis, flat // inner, subaxis.size)
    return None


def _through_node(
    node: Node, operand: int, out: Var, subaxis: Subaxis, back: bool
) -> Subaxis | None:
    var, depth = node.inputs[operand], len(out.graph.stack)
    if subaxis.axis < depth:
        return subaxis
    if node.name in RESHAPES and not (node.name == "reshape" and node.params["dimensions"]):
        shapes = (var.stacked_shape, out.stacked_shape)
        return _reshaped(subaxis, *(shapes[::-1] if back else shapes))
    for a, b in _axis_map(node, operand, out).items():
        here, there = (b, a) if back else (a, b)
        if here + depth == subaxis.axis and var.shape[a] == out.shape[b]:
            return subaxis._replace(axis=there + depth)
    return None


def _through_link(
    source: Var, target: Var, gain: int, subaxis: Subaxis, back: bool
) -> Subaxis | None:
    here, there = (target, source) if back else (source, target)
    depth, new_depth = len(here.graph.stack), len(there.graph.stack)
    if gain:
        return subaxis
    if new_depth > depth:
        return subaxis._replace(axis=subaxis.axis + (subaxis.axis >= depth))
    is_carry = here.graph is there.graph and getattr(here.graph.owner, "name", "") == "scan"
    if (is_carry or new_depth < depth) and subaxis.axis == depth - 1:
        return None
    return subaxis._replace(axis=subaxis.axis - (depth - new_depth) * (subaxis.axis >= depth))


class Axes:
    """The edges of a graph, with what each does to a subaxis."""

    def __init__(self, graph: Graph) -> None:
        self._after: dict[Var, list[tuple[Var, Step]]] = collections.defaultdict(list)
        self._before: dict[Var, list[tuple[Var, Step]]] = collections.defaultdict(list)
        for node in graph.walk():
            edges: list[tuple[Var, Var, Step]]
            if node.name in WITH_BODIES:
                edges = [
                    (a, b, functools.partial(_through_link, a, b, n)) for a, b, n in links(node)
                ]
            else:
                edges = [
                    (a, b, functools.partial(_through_node, node, i, b))
                    for i, a in enumerate(operands(node))
                    for j, b in enumerate(node.outputs)
                    if i == j or node.name not in COPIES
                ]
            for ref in written(node):
                sources = node.inputs + [inner for outer, inner, _ in links(node) if outer is ref]
                edges += [(a, ref, lambda *_: None) for a in sources]
            for a, b, step in edges:
                self._after[a].append((b, step))
                self._before[b].append((a, step))

    def follow(
        self, start: Iterable[tuple[Var, Subaxis]], *, back: bool = False
    ) -> dict[Var, set[Subaxis]]:
        """Every place that some path carries each subaxis to."""
        found: dict[Var, set[Subaxis]] = collections.defaultdict(set)
        pending: list[tuple[Var, Subaxis | None]] = list(start)
        while pending:
            var, subaxis = pending.pop()
            if subaxis is not None and var.size and subaxis not in found[var]:
                found[var].add(subaxis)
                edges = (self._before if back else self._after).get(var, ())
                pending += [(other, step(subaxis, back)) for other, step in edges if other.size]
        return found

    def prove(
        self, start: Var, subaxis: Subaxis | None, within: set[Var]
    ) -> dict[Var, Subaxis | None]:
        """For each value above `start`: the subaxis that every path keeps, or None.

        An element of that value then affects only elements of `start` with the same subaxis.
        """
        found: dict[Var, Subaxis | None] = {start: subaxis}
        pending = [start]
        while pending:
            var = pending.pop()
            known = found[var]
            for other, step in self._before.get(var, ()):
                if other in within and is_float(other) and other.size:
                    moved = known and step(known, True)
                    if other not in found or found[other] not in (None, moved):
                        found[other] = None if other in found else moved
                        pending.append(other)
        return found


def canonical_subaxis(kind: LayerKind, y: Var, subaxis: Subaxis) -> Subaxis | None:
    """Where a subaxis of a layer's output lies in its [rows, group, out] form."""

    def canonical(a: jax.Array) -> jax.Array:
        a = kind.outputs(a)
        return a.reshape(-1, *a.shape[-2:])

    graph = trace(canonical, [jax.ShapeDtypeStruct(y.stacked_shape, y.dtype)]).graph()
    return next(iter(Axes(graph).follow([(graph.inputs[0], subaxis)])[graph.outputs[0]]), None)
