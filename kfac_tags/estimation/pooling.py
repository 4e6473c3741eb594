"""How a loss pools its examples: the sums that it takes over them, and what it makes of those.

A loss can be split if it is `head(sums)`, where each sum adds a value of each example, and `head`
is linear in the sums that carry a derivative. That covers means, sums, masks, signed weights and
means of means. Tracing at two batch sizes shows it: the axes that differ are the batch's.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterable

import numpy as np

from kfac_tags.graph_matcher.facts import COPIES, LAYOUT, SLICES, is_inferred
from kfac_tags.tracer.dataflow import Flow, is_float, is_ref
from kfac_tags.tracer.graph import Graph, Node, Var, holds, is_loss_tag

_SUMS = {"reduce_sum", "dot_general", "scatter-add"}
_LINEAR = LAYOUT | SLICES | {"add", "add_any", "sub", "neg", "reduce_sum", "select_n"}
_COLLECTIVES = ("psum", "pmax", "pmin", "all_", "ppermute", "reduce_scatter", "axis_index")


@dataclasses.dataclass(frozen=True)
class Coupling:
    """Why a loss cannot be shown to split."""

    reason: str


@dataclasses.dataclass(frozen=True, eq=False)
class Pooling:
    """A loss on `size` examples as a function of its sums over them.

    Attributes:
        graph: the whole loss.
        sums: its nodes that add up the examples.
        trained: whether each of those carries a derivative.
        head: gives the loss from `graph`'s inputs, of which it reads no example, and the sums.
        counts_examples: whether `head` depends on `size`, as a mean does.
    """

    size: int
    graph: Graph
    sums: tuple[Node, ...]
    trained: tuple[bool, ...]
    head: Graph
    counts_examples: bool

    def locate(self, other: Graph) -> list[Var] | None:
        """The sums in the graph of the same loss on another number of examples."""
        ours, theirs = _by_name(self.graph), _by_name(other)
        if any(len(ours[node.name]) != len(theirs[node.name]) for node in self.sums):
            return None
        found = [theirs[node.name][ours[node.name].index(node)].outputs[0] for node in self.sums]
        fits = all(var.shape == node.outputs[0].shape for var, node in zip(found, self.sums))
        return found if fits else None

    def denominator(self) -> int | None:
        """The first sum of data, such as that of a mask, that the loss is divided by."""
        below = Flow(self.head, derivatives=False).upstream(
            node.inputs[1] for node in self.head.nodes if node.name == "div"
        )
        sums = (node.outputs[0] for node in self.sums)
        return next((i for i, var in enumerate(sums) if var in below and var.size == 1), None)

    def divides_by(self, examples: int) -> bool:
        """Whether a sum is divided by a constant that is the number of its terms for `examples`."""
        terms = {
            n.outputs[0]: n.inputs[0].size // n.outputs[0].size // self.size for n in self.sums
        }
        for node in self.head.nodes:
            if node.inputs and node.inputs[0] in terms:
                if node.name in COPIES:
                    terms[node.outputs[0]] = terms[node.inputs[0]]
                elif node.name == "div":
                    divisor = _constant(self.head, node.inputs[1])
                    if divisor in (examples, examples * terms[node.inputs[0]]):
                        return True
        return False


def _by_name(graph: Graph) -> dict[str, list[Node]]:
    nodes = collections.defaultdict(list)
    for node in graph.nodes:
        nodes[node.name].append(node)
    return nodes


def _number(var: Var) -> float | None:
    """The value of a literal."""
    is_known = not var.shape and isinstance(var.value, int | float | np.number | np.ndarray)
    return np.asarray(var.value).item() if is_known else None


def _constant(graph: Graph, var: Var) -> float | None:
    copies = {
        node.outputs[0]: node.inputs[0]
        for node in graph.nodes
        if node.name in LAYOUT and node.outputs
    }
    while var in copies:
        var = copies[var]
    return _number(var)


def uses_collectives(graph: Graph) -> bool:
    """Whether the loss itself exchanges values between devices."""
    return any(node.name.startswith(_COLLECTIVES) for node in graph.walk())


def find_pooling(
    graph: Graph, size: int, twin: Graph, twin_size: int, params: Collection[Var]
) -> Pooling | Coupling:
    """The pooling of a `graph` on `size` examples. Both sizes must be above 1."""
    nodes, others = list(graph.walk()), list(twin.walk())
    if [(n.name, len(n.inputs)) for n in nodes] != [(n.name, len(n.inputs)) for n in others]:
        return Coupling("its program changes with the number of examples")
    axes: dict[Var, list[int]] = {}  # those that grow with the batch
    sizes: set[Var] = set()  # the literals that do, and enter as real numbers
    flow = Flow(graph, derivatives=False)
    tags = [node for node in nodes if is_loss_tag(node) and not is_inferred(node)]
    needed = flow.upstream([graph.outputs[0], *(var for tag in tags for var in tag.inputs)])
    for node, other in zip(nodes, others):
        for a, b in zip(node.inputs + node.outputs, other.inputs + other.outputs):
            axes[a] = [i for i, (m, n) in enumerate(zip(a.shape, b.shape)) if m != n]
            uneven = any(a.shape[i] * twin_size != b.shape[i] * size for i in axes[a])
            if a in needed and (uneven or len(axes[a]) > 1):
                return _mixes(node)
            if (
                _number(a) != _number(b)
                and _number(a) == _number(a)
                and any(map(is_float, node.outputs))
            ):
                sizes.add(a)
        if node.params.get("length") != other.params.get("length"):
            carried = (var for var in node.outputs if var in needed and not axes[var])
            if node.name == "scan" and any(carried):
                return Coupling(f"a `scan` ({node.line}) carries a value from example to example")

    sums = []
    for node in nodes:
        results = [var for var in node.outputs if var in needed]
        if node.bodies or not results or not any(axes[var] for var in node.inputs):
            continue
        if not any(axes[var] for var in results):
            is_sum = node.name in _SUMS and not (
                node.name == "scatter-add" and node.inputs[0] in flow.downstream(params)
            )
            if not is_sum or results[0].graph is not graph:
                return _mixes(node)
            sums.append(node)
        elif _moves_examples(node, axes, flow):
            return _mixes(node)

    pooled = flow.downstream([*sizes, *(node.outputs[0] for node in sums)]) & needed
    for node in nodes:
        reads = not pooled.isdisjoint(node.inputs) and not needed.isdisjoint(node.outputs)
        if reads and (is_loss_tag(node) or any(axes[var] for var in node.outputs)):
            return Coupling(
                f"`{node.name}` ({node.line}) gives each example a value of the whole batch"
            )
    return _with_head(graph, size, sums, flow, params, not needed.isdisjoint(sizes))


def _mixes(node: Node) -> Coupling:
    return Coupling(f"`{node.name}` ({node.line}) mixes its examples")


def _moves_examples(node: Node, axes: dict[Var, list[int]], flow: Flow) -> bool:
    """Whether a node that keeps the batch axis also works along it."""
    params, first = node.params, node.inputs[0]
    along: Iterable[int] = ()
    if node.name.startswith("cum") or node.name in ("sort", "top_k", "split"):
        along = [params.get("axis", params.get("dimension", len(first.shape) - 1))]
    elif node.name == "rev":
        along = params["dimensions"]
    elif node.name == "fft":
        along = range(len(first.shape) - len(params["fft_lengths"]), len(first.shape))
    elif node.name in ("slice", "dynamic_slice"):
        along = [i for i, n in enumerate(first.shape) if n != node.outputs[0].shape[i]]
    elif node.name == "gather" and axes[first]:
        # `values[arange(n), actions]` keeps each example in its place.
        made = (flow.producer.get(var) for var in flow.upstream(node.inputs[1:]))
        counts = any(n is not None and n.name == "iota" and axes[n.outputs[0]] for n in made)
        along = () if counts else params["dimension_numbers"].start_index_map
    return not set(along).isdisjoint(axes[first])


def _with_head(
    graph: Graph, size: int, sums: list[Node], flow: Flow, params: Collection[Var], counts: bool
) -> Pooling | Coupling:
    results = [node.outputs[0] for node in sums]
    inside = flow.upstream(graph.outputs[:1], stop=results)
    nodes = [node for node in graph.nodes if not inside.isdisjoint(node.outputs)]
    differentiated = Flow(graph).downstream(params)
    linear = differentiated.intersection(results)
    for node in nodes:
        if (
            any(map(is_ref, node.inputs))
            or (is_loss_tag(node) and not is_inferred(node))
            or holds(node, is_loss_tag)
        ):
            return Coupling(f"`{node.name}` ({node.line}) cannot be run apart from its examples")
        varying = [var in linear for var in node.inputs]
        if any(varying):
            scales = sum(varying) == 1 and (
                node.name in ("mul", "dot_general") or (node.name == "div" and varying[0])
            )
            if not (scales or node.name in _LINEAR):
                return Coupling(
                    f"`{node.name}` ({node.line}) is not linear in the sum of its examples"
                )
            linear.update(node.outputs)
    head = Graph(inputs=[*graph.inputs, *results], nodes=nodes, outputs=graph.outputs[:1])
    return Pooling(
        size, graph, tuple(sums), tuple(var in differentiated for var in results), head, counts
    )
