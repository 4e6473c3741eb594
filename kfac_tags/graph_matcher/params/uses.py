"""One use of a parameter, and the rule for each primitive that can consume one."""

import dataclasses
from collections.abc import Callable

from jax import lax

from kfac_tags.graph_matcher.facts import Facts
from kfac_tags.graph_matcher.params.sources import Source
from kfac_tags.graph_matcher.params.views import View
from kfac_tags.tags import kinds
from kfac_tags.tags.kinds import other_axes
from kfac_tags.tracer.graph import Node, Var
from kfac_tags.tracer.primitives import COPIES, ELEMENTWISE, LAYOUT


@dataclasses.dataclass(eq=False)
class Use:
    """A layer that was found: `kind` applies to `x` and `y` with their scan axes."""

    kind: kinds.LayerKind
    source: Source  # [group, in, out]
    x: Var | None
    y: Var
    node: Node
    operand: int  # which input of `node` the parameter is
    view: View
    diagonal: bool = False  # each element is a layer of its own
    one_hot: bool = False
    explicit: bool = False
    bias: "Use | None" = None
    bias_source: Source | None = None  # [group, 1, out]

    @property
    def name(self) -> str:
        return "embedding" if self.one_hot else self.kind.name


def make_use(
    kind: kinds.LayerKind,
    view: View,
    x: Var | None,
    y: Var,
    node: Node,
    operand: int,
    **flags: bool,
) -> Use:
    """A use of `view`. A scan around it adds groups if it scans the view, and else rows."""
    for length, kept in reversed(list(zip(y.graph.stack, view.stack))):
        kind = kinds.Mapped(kind, length, 0, 0, 0 if kept > 1 else None)
    core = view.core.reshape((*(n for n in view.stack if n > 1), *view.inner))
    return Use(kind, core.then(kind.weight), x, y, node, operand, view, **flags)  # type: ignore[arg-type]


def _repeated(view: View) -> set[int]:
    return {i for i, (n, kept) in enumerate(zip(view.shape, view.inner)) if n != kept}


def _dot(node: Node, operand: int, view: View, facts: Facts) -> Use | None:
    contracted, batched = node.params["dimension_numbers"]
    w_in, x_in = tuple(contracted[operand]), tuple(contracted[1 - operand])
    w_batch, x_batch = tuple(batched[operand]), tuple(batched[1 - operand])
    repeated = _repeated(view)
    if not repeated <= set(w_batch):
        return None
    x, y = node.inputs[1 - operand], node.outputs[0]
    w_out = other_axes(len(view.shape), w_in, w_batch)
    x_free = other_axes(len(x.shape), x_in, x_batch)
    shared = tuple(i for i, axis in enumerate(w_batch) if axis in repeated)
    groups = other_axes(len(w_batch), shared)
    first = len(w_batch) + (len(x_free) if operand else 0)
    y_out = tuple(range(first, first + len(w_out)))
    scale = not w_in and all(view.shape[i] == 1 for i in w_out)
    kind = kinds.Product(
        (tuple(x_batch[i] for i in shared) + x_free, tuple(x_batch[i] for i in groups), x_in),
        (other_axes(len(y.shape), groups, y_out), groups, y_out),
        (tuple(w_batch[i] for i in groups), w_in, w_out),
        "scale" if scale else "dense",
    )
    one_hot = len(x_in) == 1 and _is_one_hot(x, x_in[0], facts)
    return make_use(kind, view, x, y, node, operand, diagonal=scale, one_hot=one_hot)


def _trace_axis(var: Var, axis: int, facts: Facts) -> tuple[Var, int | None]:
    """Where an axis of `var` comes from; None if `var` is constant along it."""
    var, chain = facts.origin(var, LAYOUT)
    for node in chain:
        before, after = node.inputs[0].shape, node.outputs[0].shape
        if node.name == "transpose":
            axis = node.params["permutation"][axis]
        elif node.name == "broadcast_in_dim":
            kept = list(node.params["broadcast_dimensions"])
            if axis not in kept or before[kept.index(axis)] == 1:
                return var, None
            axis = kept.index(axis)
        elif node.name not in COPIES:
            if axis != len(after) - 1 or before[-1:] != after[-1:]:
                return node.outputs[0], axis
            axis = len(before) - 1
    return var, axis if var.shape and var.shape[axis] > 1 else None


def _is_one_hot(x: Var, axis: int, facts: Facts) -> bool:
    """Whether `x` compares an index with the positions along `axis`."""
    var, along = _trace_axis(x, axis, facts)
    node = facts.producer.get(var)
    if along is None or node is None or node.name != "eq":
        return False
    sides = [_trace_axis(v, along, facts) for v in node.inputs if v.shape and v.shape[along] > 1]
    varying = [(facts.producer.get(v), i) for v, i in sides if i is not None]
    return len(varying) == 1 and any(
        n is not None and n.name == "iota" and n.params["dimension"] == i for n, i in varying
    )


def _conv(node: Node, operand: int, view: View, facts: Facts) -> Use | None:
    if operand == 0 or view.repeats:
        return None
    kind = kinds.Conv.from_params(node.params, view.shape)
    return make_use(kind, view, node.inputs[0], node.outputs[0], node, operand)


def _gather(node: Node, operand: int, view: View, facts: Facts) -> Use | None:
    numbers, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
    x, y, w_batch = node.inputs[1], node.outputs[0], tuple(numbers.operand_batching_dims)
    indexed = tuple(i for i in numbers.start_index_map if sizes[i] < view.shape[i])
    w_in, repeated = tuple(sorted(indexed)), _repeated(view)
    w_out = other_axes(len(sizes), w_in, w_batch)
    if (
        not repeated <= set(w_batch)
        or any(sizes[i] != 1 for i in w_in)
        or any(sizes[i] != view.shape[i] for i in w_out)
    ):
        return None
    pairs = [p for p in zip(w_batch, numbers.start_indices_batching_dims) if p[0] not in repeated]
    x_group, vector = tuple(axis for _, axis in pairs), (len(x.shape) - 1,)
    y_batch = other_axes(len(y.shape), numbers.offset_dims)
    y_group, y_out = tuple(y_batch[axis] for axis in x_group), tuple(numbers.offset_dims)
    kind = kinds.Lookup(
        (other_axes(len(x.shape), x_group, vector), x_group, vector),
        (other_axes(len(y.shape), y_group, y_out), y_group, y_out),
        (tuple(axis for axis, _ in pairs), w_in, w_out),
        "embedding",
        sizes=tuple(view.shape[i] for i in w_in),
        columns=tuple(numbers.start_index_map.index(i) for i in w_in),
        clip=node.params["mode"] == lax.GatherScatterMode.CLIP,
    )
    return make_use(kind, view, x, y, node, operand, one_hot=True)


def _dynamic_slice(node: Node, operand: int, view: View, facts: Facts) -> Use | None:
    y = node.outputs[0]
    w_in = tuple(i for i, n in enumerate(y.shape) if n < view.shape[i])
    if len(w_in) != 1 or view.repeats:
        return None
    (axis,), out = w_in, other_axes(len(y.shape), w_in)
    kind = kinds.Lookup(
        ((), (), (0,)),
        (w_in, (), out),
        ((), w_in, out),
        "embedding",
        sizes=(view.shape[axis],),
        columns=(0,),
        window=y.shape[axis],
    )
    return make_use(kind, view, node.inputs[1 + axis], y, node, operand, one_hot=True)


def elementwise_use(node: Node, operand: int, view: View) -> Use:
    """A scale, a shift or any other use in which the parameter is broadcast.

    Its `y` is the broadcast parameter itself, whose cotangent holds each row's gradient. That
    variable is not in the graph until `insert_site` puts it there.
    """
    var = node.inputs[operand]
    if node.name in ELEMENTWISE:
        view = view.broadcast(node.outputs[0].shape)
    label = "scale" if node.name in ("mul", "div") else "shift"
    kind = kinds.elementwise(view.shape, view.inner, label)
    like = node.outputs[0] if node.name in ELEMENTWISE else var
    y = Var(like.aval.update(dtype=var.dtype), var.graph)
    return make_use(kind, view, None, y, node, operand, diagonal=True)


def insert_site(use: Use) -> Node:
    """Routes an elementwise use through its `y`, and returns the node to put before the use."""
    node, shape = use.node, use.y.shape
    var, node.inputs[use.operand] = node.inputs[use.operand], use.y
    axes = tuple(range(len(var.shape)))
    return Node(
        "broadcast_in_dim",
        {"broadcast_dimensions": axes},
        [var],
        [use.y],
        lambda a: [lax.broadcast_in_dim(a, shape, axes)],
        node.checkpoints,
        node.sources,
    )


RULES: dict[str, Callable[[Node, int, View, Facts], Use | None]] = {
    "dot_general": _dot,
    "conv_general_dilated": _conv,
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
}
