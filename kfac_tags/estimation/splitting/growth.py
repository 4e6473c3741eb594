"""What changes in a loss's graph with the number of examples.

The loss is traced at two batch sizes. The axes that differ hold examples, and the literals that
differ count them.
"""

import cmath
import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from kfac_tags.tracer.dataflow import Flow, is_float
from kfac_tags.tracer.graph import Graph, Node, Var
from kfac_tags.tracer.primitives import LAYOUT, SCATTERS, mixed_axes

_DRAWS = {"random_bits", "random_split"}
# What JAX makes of an index before it gathers with it.
_OF_INDICES = LAYOUT | {"concatenate", "stack", "lt", "select_n"}


@dataclasses.dataclass(frozen=True)
class Coupling:
    """Why a loss cannot be shown to split."""

    reason: str

    @classmethod
    def at(cls, node: Node, what: str = "mixes its examples") -> "Coupling":
        return cls(f"`{node.name}` ({node.line}) {what}")


def number(var: Var) -> float | None:
    """The value of a literal."""
    is_known = not var.shape and isinstance(
        var.value, int | float | complex | np.number | np.ndarray
    )
    return np.asarray(var.value).item() if is_known else None


def counterparts(nodes: Iterable[Node], graph: Graph, other: Graph) -> list[Node] | None:
    """The `nodes` of `graph` in the `other` graph of the same loss. One example may change that."""
    ours, theirs = (collections.defaultdict[str, list[Node]](list) for _ in range(2))
    for by_name, own in ((ours, graph), (theirs, other)):
        for node in own.walk():
            by_name[node.name].append(node)
    pairs = [(ours[node.name], theirs[node.name], node) for node in nodes]
    if any(len(a) != len(b) for a, b, _ in pairs):
        return None
    return [b[a.index(node)] for a, b, node in pairs]


def find_growth(graph: Graph, size: int, twin: Graph, twin_size: int) -> "Growth | Coupling":
    """Compares `graph` on `size` examples with its `twin`. Both sizes must be above 1."""
    nodes, others = list(graph.walk()), list(twin.walk())
    if [(n.name, len(n.inputs)) for n in nodes] != [(n.name, len(n.inputs)) for n in others]:
        return Coupling("its program changes with the number of examples")
    growth = Growth(graph, size)
    for a, b in zip(graph.inputs + graph.outputs, twin.inputs + twin.outputs):
        growth.compare(a, b, twin_size)
    for node, other in zip(nodes, others):
        for a, b in zip(node.inputs + node.outputs, other.inputs + other.outputs):
            growth.compare(a, b, twin_size)
        if node.params.get("length") != other.params.get("length"):
            growth.over_examples.add(node)
    return growth


class Growth:
    """How a `graph` on `size` examples differs from that on another number.

    Attributes:
        axes: those of each value that grow with the batch.
        powers: for each literal that changes, the power of the size that it is proportional to,
            or None.
        over_examples: the scans whose length grows.
        given: the values that count as data, however they were computed.
    """

    def __init__(self, graph: Graph, size: int) -> None:
        self.graph, self.size, self.flow = graph, size, Flow(graph, derivatives=False)
        self.axes: dict[Var, list[int]] = collections.defaultdict(list)
        self.powers: dict[Var, int | None] = {}
        self.over_examples: set[Node] = set()
        self.given: set[Var] = set()
        self._uneven: set[Var] = set()

    def compare(self, a: Var, b: Var, twin_size: int) -> None:
        """Notes how the value `a` differs from its twin `b`."""
        self.axes[a] = axes = [i for i, (m, n) in enumerate(zip(a.shape, b.shape)) if m != n]
        if len(axes) > 1 or any(a.shape[i] * twin_size != b.shape[i] * self.size for i in axes):
            self._uneven.add(a)
        own, other = number(a), number(b)
        if own is not None and other is not None and own != other and own == own:
            ratio = twin_size / self.size
            fits = (p for p in (1, -1) if cmath.isclose(other, own * ratio**p, rel_tol=1e-6))
            self.powers[a] = next(fits, None)

    def is_per_example(self, var: Var) -> bool:
        """Whether `var` has a value for each example, in an axis or in the steps of a scan."""
        return bool(self.axes[var]) or not self.over_examples.isdisjoint(var.graph.owners())

    def take_as_graphs(self, params: Collection[Var]) -> None:
        """Takes the indices and masks that a batch of graphs computes from its data as given.

        Joining such batches moves each one's indices along with its nodes and edges.
        """
        trained = self.flow.downstream(params)
        growing = (var for var, axes in self.axes.items() if axes)
        self.given = {var for var in growing if not is_float(var) and var not in trained}
        self.places, self._uneven = set(), {var for var in self._uneven if len(self.axes[var]) > 1}

    @functools.cached_property
    def _readers(self) -> dict[Var, list[Node]]:
        readers = collections.defaultdict(list)
        for node in self.graph.walk():
            for var in node.inputs:
                readers[var].append(node)
        return readers

    @functools.cached_property
    def places(self) -> set[Var]:
        """The values that only number the examples, as the indices in `a[arange(n), labels]` do."""
        pending = [var for var in (*self._readers, *self.graph.outputs) if self._counts(var)]
        found = set(pending)
        while pending:
            for node in self._readers[pending.pop()]:
                wraps = node.name == "add" and not self.powers.keys().isdisjoint(node.inputs)
                if (wraps or node.name in _OF_INDICES) and not any(map(is_float, node.outputs)):
                    pending += set(node.outputs) - found
                    found.update(node.outputs)
        return found

    def _counts(self, var: Var) -> bool:
        node = self.flow.producer.get(var)
        if node is not None:
            return node.name == "iota" and node.params["dimension"] in self.axes[var]
        if not self.axes[var] or var.value is None or is_float(var):
            return False
        return isinstance(var.value, np.ndarray) and np.array_equal(
            var.value.ravel(), np.arange(var.size)
        )

    def draws(self, needed: Collection[Var]) -> list[Node]:
        """The nodes that draw random numbers for all examples from one key."""
        return [
            node
            for node in self.graph.walk()
            if node.name in _DRAWS
            and node.outputs[0] in needed
            and self.axes[node.outputs[0]]
            and not self.axes[node.inputs[0]]
        ]

    def coupling(self, node: Node, needed: Collection[Var]) -> Coupling | None:
        """How a `node` whose results are `needed` ties an example to its place, or to others."""
        if any(var in self._uneven and var in needed for var in node.inputs + node.outputs):
            return Coupling.at(node)
        carried = (var for var in node.outputs if var in needed and not self.axes[var])
        if node in self.over_examples and any(carried):
            return Coupling.at(node, "carries a value from example to example")
        if self._reads_places(node):
            return Coupling.at(node, "depends on each example's place in the batch")
        if node.name in _DRAWS and node.outputs[0].graph.barrier and self.axes[node.outputs[0]]:
            return Coupling.at(node, "would draw the same numbers in each part")
        stays = any(self.axes[var] for var in node.outputs)
        return Coupling.at(node) if stays and self._moves_examples(node) else None

    def _reads_places(self, node: Node) -> bool:
        if not self.places.isdisjoint(node.outputs):
            return False
        if node.name in SCATTERS | {"gather"} and node.inputs[1] in self.places:
            return not self.axes[node.inputs[0]]
        return any(var in self.places or self._differs_by_place(var) for var in node.inputs)

    def _differs_by_place(self, var: Var) -> bool:
        """Whether `var` is a constant whose length follows the batch, and that is not uniform."""
        if var.value is None or not self.axes[var] or var in self.places:
            return False
        value = var.value
        return (
            not isinstance(value, np.ndarray) or (value != value.take([0], self.axes[var][0])).any()
        )

    def _moves_examples(self, node: Node) -> bool:
        """Whether a node that keeps the batch axis also works along it."""
        if not node.inputs or not self.axes[first := node.inputs[0]]:
            return False
        if node.name == "concatenate":
            return False  # Each example stays whole, as when two views of a batch are joined.
        if node.name in ("split", "slice") and self._cuts_at_joints(node):
            return False
        if node.name in ("gather", "scatter-add") and node.inputs[1] in self.given:
            return False
        if node.name == "reshape":
            # Groups of neighbours stay whole in a part, but not examples that lie far apart.
            (axis,) = self.axes[out := node.outputs[0]]
            return out.shape[axis] < self.size and self._outside(out) > self._outside(first)
        along = mixed_axes(node) or ()
        numbers: Any = node.params.get("dimension_numbers")
        if node.name == "conv_general_dilated":
            along = numbers.lhs_spec[1:]
        elif node.name == "gather" and node.inputs[1] not in self.places:
            along = numbers.start_index_map
        elif node.name in SCATTERS and node.inputs[1] not in self.places:
            along = numbers.scatter_dims_to_operand_dims
        return not set(along).isdisjoint(self.axes[first])

    def _cuts_at_joints(self, node: Node) -> bool:
        """Whether `node` takes batches apart that were joined, as a siamese network's are."""
        axis = self.axes[node.inputs[0]][0]
        edges = [var.shape[axis] for var in node.outputs]
        if node.name == "slice":
            edges += [node.params["start_indices"][axis]]
        is_strided = any(n > 1 for n in node.params.get("strides") or ())
        is_whole = not is_strided and not any(n % self.size for n in edges)
        return is_whole and not self.is_in_order(node.inputs[0])

    def _outside(self, var: Var) -> int:
        """The elements of the axes before the one that grows."""
        return math.prod(var.shape[: self.axes[var][0]])

    def is_in_order(self, var: Var) -> bool:
        """Whether the values of one example lie together along the growing axis of `var`."""
        if var.shape[self.axes[var][0]] == self.size:
            return True
        for node in filter(None, map(self.flow.producer.get, self.flow.upstream([var]))):
            if node.inputs and self.axes[node.inputs[0]] and self.axes[out := node.outputs[0]]:
                joins = node.name == "concatenate" and node.params["dimension"] in self.axes[out]
                merges = node.name == "reshape" and self._outside(out) < self._outside(
                    node.inputs[0]
                )
                if joins or merges:
                    return False
        return True
