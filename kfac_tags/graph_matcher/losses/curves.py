"""Finds the convex pieces that act on each element: squares, softpluses and Huber functions."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags.graph_matcher.losses import probing
from kfac_tags.graph_matcher.losses.pieces import Context, Function, Piece
from kfac_tags.tags.families import Huber, Sigmoid, SquaredError
from kfac_tags.tags.kinds import other_axes
from kfac_tags.tracer.dataflow import is_complex, is_float
from kfac_tags.tracer.fragments import Fragment
from kfac_tags.tracer.graph import Node, Var
from kfac_tags.tracer.primitives import AFFINE, COPIES, LAYOUT

_MOST_NODES = 48  # that one piece may be written with
_FAMILIES = {"square": SquaredError(), "softplus": Sigmoid(), "huber": Huber()}
_RISES = {"square": 4.0, "softplus": math.tanh(0.5)}  # of the slope, from -1 to 1


def match_curve(node: Node, context: Context) -> Piece | None:
    """The piece that ends in `node`, if that is a known convex function of one activation."""
    if node.name == "dot_general":
        return _sum_of_squares(node, context)
    for cut, nodes in cuts(node, context):
        fragment = region(node, cut, context)
        if (shape := probing.identify(fragment)) is None:
            continue
        if isinstance(shape.threshold, Var) and _moves(fragment, context):
            continue  # The thresholds need not lie as the residuals do.
        # Squares that are added up stay apart, as their tags would.
        nonlinear = sum(not context.is_linear(inner) for inner in nodes)
        if (
            shape.name == "square"
            and context.is_linear(node)
            and (nonlinear > 1 or not shape.scale)
        ):
            return None
        before = context.facts.producer.get(cut)
        if shape.name == "square" and before and before.name == "abs":
            deeper = before.inputs[0]
            if deeper in context.activations and not is_complex(deeper):
                signed = region(node, deeper, context)
                if (same := probing.identify(signed)) and same.name == shape.name:
                    fragment, shape = signed, same
        return _describe(node, fragment, shape, context)
    return None


def _is_pointwise(node: Node) -> bool:
    return len(node.outputs) == 1 and (
        node.name in probing.IN_NUMPY or node.name == "custom_jvp_call"
    )


def cuts(last: Node, context: Context) -> Iterator[tuple[Var, list[Node]]]:
    """The activations of which `last` is an elementwise function, nearest first.

    Each comes with the nodes between it and `last`. One that differs from the one before only by a
    linear step is left out, since it would give the same function again.
    """
    producer = context.facts.producer
    frontier, nodes, is_new = set(last.outputs), list[Node](), False
    is_nonlinear = False
    while len(nodes) < _MOST_NODES and (made := [producer[v] for v in frontier if v in producer]):
        node = max(made, key=context.order.__getitem__)
        trained, out = context.trained(node), node.outputs[0]
        if not context.activations.issuperset(trained) or any(map(is_complex, trained)):
            return
        if node.name in probing.MOVES:
            if len(frontier) > 1 or out.size > trained[0].size:
                return
        elif not _is_pointwise(node) or any(var.shape != out.shape for var in trained):
            return
        frontier = (frontier - {out}) | set(trained)
        nodes.append(node)
        is_nonlinear |= not context.is_linear(node)
        is_new |= not context.is_linear(node) or (is_nonlinear and node.name in ("mul", "div"))
        if is_new and len(frontier) == 1:
            is_new = False
            yield next(iter(frontier)), nodes


def region(last: Node, cut: Var, context: Context) -> Fragment:
    """The function of `cut` that ends in `last`.

    It includes the comparisons of `cut`, and the arithmetic on data that ties `y` to `1 - y`.
    """
    facts = context.facts
    after, trained = facts.any_flow.downstream([cut]), facts.flow.downstream([cut])
    expanded = itertools.count()

    def expands(var: Var) -> bool:
        if (node := facts.producer.get(var)) is None or var in trained:
            return node is not None
        if var in facts.trained or next(expanded) > _MOST_NODES:
            return False
        if var in after or (not var.shape and facts.is_fixed(var)):
            return _is_pointwise(node)
        if node.name == "broadcast_in_dim":
            return not node.inputs[0].shape
        is_exact = is_float(var) or node.name not in ("div", "convert_element_type")
        return node.name in AFFINE | COPIES and is_exact and len(node.outputs) == 1

    found = Fragment.of(last.outputs[0], cut, facts.producer.get, expands)
    arrays = (v for node in found.nodes for v in node.inputs if _is_closed_over(v))
    return found._replace(inputs=[*found.inputs, *dict.fromkeys(arrays)])


def _is_closed_over(var: Var) -> bool:
    """Whether `var` is a constant of the graph that stands for data."""
    return isinstance(var.value, jax.core.Tracer) or (var.value is not None and var.size > 1)


def _moves(fragment: Fragment, context: Context) -> list[Node]:
    return [n for n in fragment.nodes if n.name in probing.MOVES and context.trained(n)]


def moved(fragment: Fragment, context: Context, array: Array, *args: Any) -> Array:
    """An `array` shaped like the fragment's input, with its elements where the result has them."""
    values = fragment.values(args)
    for move in _moves(fragment, context):
        (array,) = move.apply(array, *(values[var] for var in move.inputs[1:]))
    return array


def _describe(node: Node, fragment: Fragment, shape: probing.Curve, context: Context) -> Piece:
    cut = fragment.inputs[0]

    def response(added: Array, x: Array, *others: Any) -> Array:
        added = moved(fragment, context, added, x, *others)
        if shape.scale is not None:
            return shape.scale * added
        low, high = (probing.slope(fragment, jnp.full_like(x, a), *others) for a in (-1, 1))
        return (high - low) / _RISES[shape.name] * added

    threshold = shape.threshold
    targets = None
    if isinstance(threshold, Var):
        targets = Function(lambda x, a: jnp.broadcast_to(a, x.shape), [cut, threshold])
    elif threshold is not None:
        targets = Function(lambda x: jnp.full_like(x, threshold), [cut])
    return _piece(node, cut, shape.name, Function(response, fragment.inputs), context, targets)


def _sum_of_squares(node: Node, context: Context) -> Piece | None:
    """The piece of a product that multiplies each element by itself, as `r @ r` does."""
    (left, right), (contracted, batched) = node.inputs, node.params["dimension_numbers"]
    (cut, _), (other, _) = (context.facts.origin(var, LAYOUT - COPIES) for var in node.inputs)
    if left is right:
        free = other_axes(len(left.shape), contracted[0], batched[0])
        is_paired = all(tuple(a) == tuple(b) for a, b in (contracted, batched))
        cut, is_square = left, is_paired and all(left.shape[axis] == 1 for axis in free)
    else:
        is_vector = cut is other and max(cut.shape, default=1) == cut.size == left.size
        is_square = is_vector and node.outputs[0].size == 1
    if not is_square or cut not in context.activations or is_complex(cut):
        return None

    def response(added: Array) -> Array:
        return node.apply(added.reshape(left.shape), jnp.ones_like(added).reshape(right.shape))[0]

    return _piece(node, cut, "square", Function(response, []), context)


def _piece(
    node: Node,
    cut: Var,
    name: str,
    response: Function,
    context: Context,
    targets: Function | None = None,
) -> Piece:
    producer = context.facts.producer.get
    chain = context.chain(cut, producer, lambda *_: False)

    def gain(first: Var) -> Function:
        fragment = context.fragment(cut, first, producer)
        slope = functools.partial(probing.slope, fragment)
        return Function(lambda *args: slope(*jax.lax.stop_gradient(args)), fragment.inputs)

    def oriented(base: Var) -> Function:
        # Each family is symmetric. With the sign of the prediction, it draws what a tag would.
        value = Function.of(context.fragment(cut, base, producer))
        return value.then(lambda x, slope: jnp.where(slope < 0, -x, x), gain(chain[-1]))

    if name != "softplus":
        # A residual that is masked before it is squared is padding, and no observation.
        made = (getattr(producer(var), "name", "sub") for var in chain[:-1])
        depth = next((i for i, kind in enumerate(made) if kind in ("add", "sub")), len(chain) - 1)
        response = _where_present(response, gain(chain[depth])) if depth else response
    family = _FAMILIES[name]
    return Piece(family, node, chain, 0, oriented, response, name == "softplus", targets=targets)


def _where_present(response: Function, gain: Function) -> Function:
    def compute(added: Array, *args: Any) -> Array:
        own, others = args[: len(response.inputs)], args[len(response.inputs) :]
        return response.compute(jnp.where(gain.compute(*others) == 0, 0, added), *own)

    return Function(compute, response.inputs + gain.inputs)
