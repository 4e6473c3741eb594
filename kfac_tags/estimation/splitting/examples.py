"""Finds the leaves of a batch that hold its examples, by where their leading axes go."""

import collections
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from kfac_tags.graph_matcher.batch.axes import Axes, Subaxis
from kfac_tags.tags.primitives import with_role
from kfac_tags.tracer.dataflow import Flow
from kfac_tags.tracer.graph import Graph, Var, is_loss_tag

Places = Mapping[Var, set[Subaxis]]  # where a leaf's leading axis lies in each value


class ExampleLeaves(NamedTuple):
    """The number of examples in a batch, and the leaves whose leading axis counts them."""

    size: int
    leaves: frozenset[int]

    def resized(self, batch: Any, size: int) -> Any:
        """The types of a batch with another number of examples, from those of this `batch`."""
        return self.map(lambda t: t.update(shape=(size, *t.shape[1:])), batch)

    def map(self, function: Callable[[Any], Any], batch: Any) -> Any:
        """`batch`, with `function` applied to each leaf that holds examples."""
        leaves, tree = jax.tree.flatten(batch)
        mapped = [function(a) if i in self.leaves else a for i, a in enumerate(leaves)]
        return jax.tree.unflatten(tree, mapped)

    def take(self, batch: Any, start: Array | int, size: int) -> Any:
        """The batch of `size` examples from `start` on."""
        return self.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), batch)


NO_EXAMPLES = ExampleLeaves(0, frozenset())


def by_size(batch: Any, excluded: Collection[int]) -> ExampleLeaves:
    """Without a graph, the largest array among the types of a `batch` stands for the examples."""
    types = {i: t for i, t in enumerate(jax.tree.leaves(batch)) if i not in excluded}
    arrays = {i: t for i, t in types.items() if t.shape}
    size = max(arrays.values(), key=lambda t: t.size).shape[0] if arrays else 0
    return ExampleLeaves(size, frozenset(i for i, t in arrays.items() if t.shape[0] == size))


def find_examples(graph: Graph, batch: list[Var], excluded: Collection[int]) -> ExampleLeaves:
    """The examples are those of the targets, or else lie outermost in a tagged loss.

    Where no leading axis can be followed to a loss, the largest array that is no table has them.
    """
    arrays = {i: var for i, var in enumerate(batch) if var.shape and i not in excluded}
    if not arrays:
        return NO_EXAMPLES
    axes, tags = Axes(graph), list(filter(is_loss_tag, graph.walk()))
    places = {i: axes.spread([(v, Subaxis(0, 1, v.shape[0]))]) for i, v in arrays.items()}
    flow = Flow(graph, derivatives=False)
    tables = {i for i in arrays if _is_indexed(graph, flow, places[i])}
    read = flow.upstream([*graph.outputs[:1], *(v for t in tags for v in t.inputs)])
    largest = max(arrays, key=lambda i: (arrays[i] in read, i not in tables, arrays[i].size))
    ends = [
        (role == "input", at.axis, -at.stride, i)
        for tag in tags
        for role in ("targets", "input")
        for var in with_role(tag.params, tag.inputs, role)
        for i in arrays
        for at in places[i].get(var, ())
        if at.size > 1 and at.axis < len(tag.inputs[0].stacked_shape)
    ]
    main = min(ends)[-1] if ends and arrays[largest].shape[0] > 1 else largest
    size = arrays[main].shape[0]
    alike = {i for i, var in arrays.items() if var.shape[0] == size}
    if size == 1:
        return ExampleLeaves(1, frozenset(alike))

    # An array of the same length may still be a table, or lie along another axis.
    joined, known = (
        {main},
        collections.defaultdict(set, {v: set(at) for v, at in places[main].items()}),
    )
    while new := {i for i in alike - joined if any(at & known[v] for v, at in places[i].items())}:
        joined |= new
        for var, at in (pair for i in new for pair in places[i].items()):
            known[var] |= at
    apart = {
        i
        for i in alike - joined
        if i in tables or any(at and known[v] for v, at in places[i].items())
    }
    return ExampleLeaves(size, frozenset(alike - apart))


def raw_keys(graph: Graph, batch: list[Var]) -> frozenset[int]:
    """The leaves that are one PRNG key each, as `jax.random.PRNGKey` makes them."""
    wrapped = [node.inputs[0] for node in graph.walk() if node.name == "random_wrap"]
    read = Flow(graph, derivatives=False).upstream(wrapped) if wrapped else set()
    leaves = enumerate(batch)
    return frozenset(i for i, v in leaves if v in read and v.shape == (2,) and v.dtype == "uint32")


def _is_indexed(graph: Graph, flow: Flow, places: Places) -> bool:
    """Whether rows are looked up along that axis, by something other than their own numbers."""
    for node in graph.walk():
        if node.name == "gather":
            table, indexed = node.inputs[0], node.params["dimension_numbers"].start_index_map
            axes = {at.axis - len(table.graph.stack) for at in places.get(table, ())}
            if any(not _counts(flow, node.inputs[1], table.shape[i]) for i in axes & set(indexed)):
                return True
    return False


def _counts(flow: Flow, indices: Var, length: int) -> bool:
    """Whether `indices` hold `arange(length)`, as those of `a[arange(n), last]` do."""
    for var in flow.upstream([indices]):
        if var.shape == (length,) and indices.shape[0] == length:
            is_iota = var in flow.producer and flow.producer[var].name == "iota"
            is_known = isinstance(var.value, np.ndarray)
            if is_iota or (is_known and np.array_equal(var.value, np.arange(length))):
                return True
    return False
