"""Finds the examples: the leaves of a batch that hold them, and where they lie in each loss."""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kfac_tags._base.errors import here
from kfac_tags.graph_matcher.batch.axes import Axes, Subaxis
from kfac_tags.graph_matcher.facts import loss_inputs, value_shape
from kfac_tags.tags.primitives import with_role
from kfac_tags.tracer.dataflow import Flow
from kfac_tags.tracer.graph import Graph, Node, Var

Places = Mapping[Var, set[Subaxis]]  # where one axis of a leaf lies in each value


@dataclasses.dataclass(frozen=True)
class Examples:
    """The examples of a batch. Splitting, `sharing="reduce"` and their gradients all read this.

    Attributes:
        size: the length of their axis in the batch.
        axes: that axis, for each leaf that has it.
        of_loss: where they lie in the values of each loss. With None, all are the first example's.
        is_followed: whether their axis could be followed from the batch to a loss. If not, the
            leading axis of the first loss stands in for it in `of_loss`.
        linked: in a batch of graphs, the axis of each leaf that counts graphs, nodes or edges. Its
            indices point along those axes, so it can be joined with others, but not split.
    """

    size: int = 0
    axes: Mapping[int, int] = dataclasses.field(default_factory=dict)
    of_loss: Sequence[Subaxis | None] = ()
    is_followed: bool = False
    linked: Mapping[int, int] = dataclasses.field(default_factory=dict)

    @property
    def count(self) -> int:
        """The examples that the losses' values are divided among."""
        return next((subaxis.size for subaxis in self.of_loss if subaxis), 1)

    def resized(self, batch: Any, size: int) -> Any:
        """The types of a batch with another number of examples, from those of this `batch`."""

        def resize(like: Any, axis: int) -> Any:
            length = -(-like.shape[axis] * size // self.size) if self.linked else size
            return like.update(shape=(*like.shape[:axis], length, *like.shape[axis + 1 :]))

        return _each(self.linked or self.axes, resize, batch)

    def map(self, function: Callable[[Array], Array], batch: Any) -> Any:
        """`batch` after a `function` of arrays [example, ...], on each leaf that holds examples."""
        return self._split(lambda a, i: jnp.moveaxis(function(jnp.moveaxis(a, i, 0)), 0, i), batch)

    def take(self, batch: Any, start: Array | int, size: int) -> Any:
        """The batch of `size` examples from `start` on."""
        return self._split(lambda a, axis: lax.dynamic_slice_in_dim(a, start, size, axis), batch)

    def _split(self, function: Callable[[Any, int], Any], batch: Any) -> Any:
        if self.linked:
            raise ValueError(
                f"The batch at {here()} holds graphs, whose nodes and edges cannot be split into "
                "parts of one shape. Leave out `micro_batch_size` and `query_loss`, and pass "
                "batches of fewer graphs."
            )
        return _each(self.axes, function, batch)


def _each(axes: Mapping[int, int], function: Callable[[Any, int], Any], batch: Any) -> Any:
    leaves, tree = jax.tree.flatten(batch)
    for i, axis in axes.items():
        leaves[i] = function(leaves[i], axis)
    return jax.tree.unflatten(tree, leaves)


def by_size(batch: Any, excluded: Collection[int]) -> Examples:
    """Without a graph, the largest array among the types of a `batch` stands for the examples."""
    types = {i: t for i, t in enumerate(jax.tree.leaves(batch)) if i not in excluded}
    arrays = {i: t for i, t in types.items() if t.shape}
    size = max(arrays.values(), key=lambda t: t.size).shape[0] if arrays else 0
    return Examples(size, {i: 0 for i, t in arrays.items() if t.shape[0] == size})


def find_examples(
    graph: Graph, tags: Sequence[Node], batch: list[Var], excluded: Collection[int]
) -> Examples:
    """The examples are the leading axis of the targets, or else that which is outermost in a loss.

    Where no leading axis reaches a loss, they are the leading axis of the first loss. Either is
    followed back to the leaves that have it elsewhere, as a time-major input does. If it reaches no
    leaf at all, the largest array has the examples.
    """
    arrays = {i: var for i, var in enumerate(batch) if var.shape and i not in excluded}
    rows = math.prod(value_shape(tags[0])[:1]) if tags else 1
    if not arrays:
        return Examples(of_loss=[_in_loss(tag, {}, rows) for tag in tags])
    axes, flow = Axes(graph), Flow(graph, derivatives=False)
    along = dict.fromkeys(arrays, 0)

    def places_of(i: int) -> Places:
        return axes.follow([(arrays[i], Subaxis(along[i], 1, arrays[i].shape[along[i]]))])

    places = {i: places_of(i) for i in arrays}
    main = _reaching_a_loss(tags, places)
    count = rows if main is None else arrays[main].shape[0]
    ends = ((tag, _in_loss(tag, {} if main is None else places[main], count)) for tag in tags)
    back = axes.follow([(loss_inputs([tag])[0], at) for tag, at in ends if at], back=True)
    for i, var in arrays.items():
        if count > 1 and (found := [at.axis for at in back[var] if var.shape[at.axis] == count]):
            main, along[i] = i if main is None else main, min(found)
            places[i] = places_of(i) if along[i] else places[i]

    tables = {i for i in arrays if _is_indexed(graph, flow, places[i])}
    read = flow.upstream([*graph.outputs[:1], *(v for t in tags for v in t.inputs)])
    lengths = {i: var.shape[along[i]] for i, var in arrays.items()}
    ranked = sorted(arrays, key=lambda i: (arrays[i] not in read, i in tables, -arrays[i].size))
    # An axis of length 1 cannot be followed. The largest array may also be a frozen weight.
    single = [i for i in ranked if lengths[i] == 1 and arrays[i] in read and arrays[i].size > 1]
    if lengths[ranked[0]] == 1 or (single and main is None and lengths[ranked[0]] != rows):
        return Examples(1, {i: 0 for i in arrays if lengths[i] == 1}, [None] * len(tags), True)

    first = ranked[0] if main is None else main
    alike = {i: places[i] for i in arrays if lengths[i] == lengths[first]}
    leaves, known = _lying_together(first, alike, tables)
    of_loss = [_in_loss(tag, known, count) for tag in tags]
    return Examples(lengths[first], {i: along[i] for i in leaves}, of_loss, main is not None)


def _in_values(tag: Node, places: Places, *roles: str) -> list[Subaxis]:
    """Where an axis lies in the values of a loss, by its operands in these `roles`."""
    found = (at for var in with_role(tag.params, tag.inputs, *roles) for at in places.get(var, ()))
    inside = (at for at in found if at.size > 1 and at.axis < len(value_shape(tag)))
    return sorted(inside, key=lambda at: (at.axis, -at.stride))


def _reaching_a_loss(tags: Sequence[Node], places: Mapping[int, Places]) -> int | None:
    """The leaf whose axis lies outermost in some targets, or else in some loss's input."""
    ends = [
        (role == "input", at.axis, -at.stride, i)
        for tag in tags
        for role in ("targets", "input")
        for i, own in places.items()
        for at in _in_values(tag, own, role)
    ]
    return min(ends)[-1] if ends else None


def _in_loss(tag: Node, places: Places, count: int) -> Subaxis | None:
    leading = Subaxis(0, 1, count) if value_shape(tag)[:1] == (count,) else None
    return next(iter(_in_values(tag, places, "targets", "input")), leading)


def _lying_together(
    first: int, alike: Mapping[int, Places], tables: Collection[int]
) -> tuple[list[int], Places]:
    """The leaves among those of one length that hold the examples of `first`, and where those go.

    An array of the same length may still be a table, or meet the examples along another axis.
    """
    joined, new = set[int](), {first}
    known = collections.defaultdict[Var, set[Subaxis]](set)
    while new:
        joined |= new
        for var, at in (pair for i in new for pair in alike[i].items()):
            known[var] |= at
        others = alike.keys() - joined
        new = {i for i in others if any(at & known[var] for var, at in alike[i].items())}

    def is_apart(i: int) -> bool:
        return i in tables or any(at and known[var] for var, at in alike[i].items())

    return [i for i in alike if i in joined or not is_apart(i)], known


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
