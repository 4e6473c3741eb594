"""Finds the convex functions of each of a model's outputs that have no name, such as Poisson's.

Their curvature is the second derivative of the user's own nodes, at the values that they meet.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags.graph_matcher.losses import curves, probing
from kfac_tags.graph_matcher.losses.pieces import Context, Function, Piece
from kfac_tags.tags.families import Differentiated
from kfac_tags.tracer.fragments import Fragment
from kfac_tags.tracer.graph import Node, Var, holds
from kfac_tags.tracer.primitives import PRODUCTS

_COPYING = {"gather", "broadcast_in_dim"}  # moves that may read an element twice


def match_convex(node: Node, context: Context, with_flat: bool) -> Piece | None:
    """The piece that ends in `node`, if that is convex or concave in the model's outputs.

    Args:
        with_flat: whether a function without curvature, such as the absolute value, counts.
    """
    found = next((c for c in curves.cuts(node, context) if _is_output(c[0], context)), None)
    if found is None or any(inner.name in _COPYING for inner in found[1]):
        return None
    cut, fragment = found[0], curves.region(node, found[0], context)
    sign = probing.convexity(fragment.__call__, fragment)
    if sign is None or not (sign or with_flat) or _is_sum_of_named(node, fragment, sign, context):
        return None

    def response(added: Array, *args: Any) -> Array:
        return (sign or 1) * curves.moved(fragment, context, added, *args)

    def input_of(base: Var) -> Function:
        return Function.of(context.fragment(cut, base, context.facts.producer.get))

    chain = context.chain(cut, context.facts.producer.get, lambda *_: False)
    expansion = Function(
        functools.partial(_expansion, fragment, sign or 1, context), fragment.inputs
    )
    family, weights = Differentiated(is_flat=not sign), Function(response, fragment.inputs)
    return Piece(family, node, chain, 0, input_of, weights, True, targets=expansion)


def _is_output(var: Var, context: Context) -> bool:
    """Whether layers give `var`, with only sums and products after them."""
    for node in _last_nodes(var, context, context.is_linear):
        read = [operand for operand in node.inputs if operand in context.activations]
        if node.bodies:
            is_output = False
        elif node.name == "mul" or (node.name == "dot_general" and len(read) > 1):
            # A product of two towers is an output, and a square of one is a loss.
            ends = [set(_last_nodes(operand, context, context.is_linear)) for operand in read]
            is_square = len(ends) > 1 and not ends[0].isdisjoint(ends[1])
            is_output = not is_square and all(_is_output(operand, context) for operand in read)
        else:
            is_output = not read or (node.name in PRODUCTS and not _mixes_classes(node, context))
        if not is_output:
            return False
    return True


def _mixes_classes(node: Node, context: Context) -> bool:
    """Whether a product without a trained weight takes probabilities, as label noise does."""

    def passes(node: Node) -> bool:
        return context.is_linear(node) or node.name in ("div", "mul", "log")

    def is_power(node: Node) -> bool:
        return node.name == "exp"

    (var, *weights) = context.trained(node)
    return not weights and any(
        is_power(n) or holds(n, is_power) for n in _last_nodes(var, context, passes)
    )


def _last_nodes(var: Var, context: Context, passes: Callable[[Node], bool]) -> Iterator[Node]:
    """The products, and the nodes that cannot be passed, at which a walk back from `var` ends."""
    pending, seen = [var], {var}
    while pending:
        made = pending.pop()
        node = context.facts.producer.get(made) or made.graph.owner
        if node is None:
            continue
        read = context.activations.intersection(node.inputs)
        if node.name in PRODUCTS or not passes(node):
            yield node
        else:
            pending += read - seen
            seen |= read


def _is_sum_of_named(node: Node, fragment: Fragment, sign: int, context: Context) -> bool:
    """Whether `node` adds up named pieces whose curvatures have one sign. They stay apart."""
    if not context.is_linear(node):
        return False
    terms = context.trained(node)

    def alone(term: Var) -> Callable[..., Any]:
        held = dict.fromkeys(set(terms) - {term}, lax.stop_gradient)
        return lambda *args: fragment(*args, hooks=held)

    signs = (probing.convexity(alone(term), fragment) for term in terms)
    named = (_has_name(term, fragment.inputs[0], context) for term in terms)
    return all(named) and all(own in (sign, 0) for own in signs)


def _has_name(var: Var, cut: Var, context: Context) -> bool:
    if var is cut or (node := context.facts.producer.get(var)) is None:
        return True
    if context.is_linear(node) and all(_has_name(v, cut, context) for v in context.trained(node)):
        return True
    return curves.match_curve(node, context) is not None


def _expansion(fragment: Fragment, sign: int, context: Context, *args: Any) -> Array:
    """[..., 4]: each element of the input, and the function's value and two derivatives there."""
    x, *others = lax.stop_gradient(args)

    def slope(x: Array) -> Array:
        return jax.grad(lambda x: fragment(x, *others).sum())(x)

    first, second = jax.jvp(slope, (x,), (jnp.ones_like(x),))
    moved, values = lambda a: curves.moved(fragment, context, a, x, *others), fragment(x, *others)
    (value,) = jax.linear_transpose(lambda a: moved(a).astype(values.dtype), x)(values)
    return jnp.stack([x, sign * value, sign * first, sign * second], -1)
