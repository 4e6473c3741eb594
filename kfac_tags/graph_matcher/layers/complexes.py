"""Rewrites the layers of complex weights as real ones, which the matcher knows.

A complex weight `w` becomes the real stack `W = [Re w, Im w]`, which counts as twice the outputs.
A product is then `f(x, w) = f(Re x, W) + i f(Im x, W)`, where a real input needs only the first
term. So the output factor couples the real and imaginary parts, whether or not the model is
holomorphic. Results stay stacked until a bias has been added, which lets it join the block.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kfac_tags.graph_matcher.facts import Facts
from kfac_tags.tracer.dataflow import is_complex
from kfac_tags.tracer.editing import edit, emit, redefine
from kfac_tags.tracer.graph import Graph, Node, Var
from kfac_tags.tracer.primitives import LAYOUT, SLICES

WeightParts = tuple[Var | None, Var | None]  # of a weight; None is a part that is zero
_BILINEAR = {
    "dot_general": lax.dot_general_p,
    "conv_general_dilated": lax.conv_general_dilated_p,
    "gather": lax.gather_p,
    "mul": lax.mul_p,
}
_SUMS = {"add": jnp.add, "add_any": jnp.add, "sub": jnp.subtract}
_MOVES = (LAYOUT | SLICES | {"gather", "neg"}) - {"convert_element_type", "layer_tag"}


def make_real(graph: Graph, facts: Facts) -> bool:
    """Edits `graph` without changing its function. Returns whether there was anything to edit."""
    return edit(graph, _Rewriter(facts).replace)


class _Rewriter:
    """Follows the parts of complex weights through one graph, and rewrites their uses."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._emitted: list[Node] = []  # for the node that is being replaced
        self._weights: dict[Var, WeightParts] = {}
        self._stacked: dict[Var, Var] = {}  # the results of layers, as [part, ...]

    def replace(self, node: Node) -> list[Node] | None:
        """The nodes that take the place of `node`, or None if it stays."""
        if len(node.outputs) != 1 or node.outputs[0] not in self._facts.trained:
            return None
        self._emitted = []
        if (value := self._visit(node)) is not None:
            return [*self._emitted, redefine(node.outputs[0], value, node)]
        return [*self._emitted, node] if self._emitted else None

    def _visit(self, node: Node) -> Var | None:
        """A new value for the result of `node`, or None to keep the node."""
        (result,), first = node.outputs, node.inputs[0]
        if node.name in ("real", "imag") and first in self._weights:
            return self._weights[first][node.name == "imag"]
        if not is_complex(result):
            return None
        if result not in self._facts.data and (parts := self._parts(node)):
            self._weights[result] = parts
            return None
        operands = [i for i, var in enumerate(node.inputs) if var in self._weights]
        if len(operands) != 1 or (node.name not in _BILINEAR and node.name not in _SUMS):
            return None
        self._stacked[result] = self._layer(node, operands[0])
        return self._emit(_whole, [self._stacked[result]], node)

    def _emit(self, function: Callable[..., Any], inputs: list[Var], like: Node) -> Var:
        return emit(function, inputs, like, self._emitted)

    def _parts(self, node: Node) -> WeightParts | None:
        """The parts of the result of `node`, if it only assembles, moves or scales a weight."""
        (result,), first = node.outputs, node.inputs[0]

        def each(function: Callable[[Array], Array], parts: WeightParts) -> WeightParts:
            real, imag = (part and self._emit(function, [part], node) for part in parts)
            return real, imag

        if node.name == "complex":
            return first, node.inputs[1]
        if node.name == "convert_element_type":
            parts = self._weights.get(first) if is_complex(first) else (first, None)
            return parts and each(lambda a: a.astype(jnp.finfo(result.dtype).dtype), parts)
        known = [var for var in node.inputs if var in self._weights]
        if len(known) < sum(map(is_complex, node.inputs)):
            return self._scaled(node, known[0]) if known and node.name == "mul" else None
        if node.name == "conj" and known:
            return self._weights[first][0], each(jnp.negative, self._weights[first])[1]
        if node.name in _SUMS:
            real, imag = (self._sum(node, *pair) for pair in zip(*map(self._weights.get, known)))
            return real, imag
        if node.name in _MOVES and known:
            real, imag = (self._moved(node, part) for part in range(2))
            return real, imag
        return None

    def _scaled(self, node: Node, weight: Var) -> WeightParts | None:
        """The parts of a weight times a real or an imaginary constant, as in `1j * imag`."""
        factor = node.inputs[node.inputs[0] is weight]
        if factor.size != 1 or not self._facts.is_fixed(factor):
            return None
        number, (real, imag) = complex(self._facts.value(factor).item()), self._weights[weight]
        if number.real and number.imag:
            return None

        def times(part: Var | None, by: float) -> Var | None:
            shape = node.outputs[0].shape
            return part and self._emit(lambda a: jnp.broadcast_to(by * a, shape), [part], node)

        if number.imag:
            return times(imag, -number.imag), times(real, number.imag)
        return times(real, number.real), times(imag, number.real)

    def _sum(self, node: Node, left: Var | None, right: Var | None) -> Var | None:
        def add(*given: Array) -> Array:
            a, b = given[0] if left else 0.0, given[-1] if right else 0.0
            return jnp.broadcast_to(_SUMS[node.name](a, b), node.outputs[0].shape)

        given = [part for part in (left, right) if part]
        return self._emit(add, given, node) if given else None

    def _part(self, weight: Var, part: int, like: Node) -> Var:
        """One part of a weight, with zeros for one that it lacks."""
        zeros = functools.partial(jnp.zeros, weight.shape, jnp.finfo(weight.dtype).dtype)
        return self._weights[weight][part] or self._emit(zeros, [], like)

    def _moved(self, node: Node, part: int) -> Var:
        inputs = [self._part(v, part, node) if v in self._weights else v for v in node.inputs]
        move = _on_reals(node) if node.name == "gather" else lambda *a: node.apply(*a)[0]
        return self._emit(move, inputs, node)

    def _layer(self, node: Node, operand: int) -> Var:
        """The stacked result of a product or a sum with the weight that is its `operand`."""
        weight, x = node.inputs[operand], node.inputs[1 - operand]
        stack = self._emit(
            lambda *a: jnp.stack(a), [self._part(weight, i, node) for i in (0, 1)], node
        )
        dtype = jnp.finfo(node.outputs[0].dtype).dtype

        def in_order(function: Callable[..., Array], x: Array, w: Array) -> Array:
            return function(x, w) if operand else function(w, x)

        if node.name in _SUMS:
            pair = self._stacked.get(x) or self._emit(_stack, [x], node)

            def add(pair: Array, w: Array) -> Array:
                return jax.vmap(functools.partial(in_order, _SUMS[node.name]))(pair, w)

            return self._emit(add, [pair, stack], node)

        def product(x: Array, w: Array) -> Array:
            x = x if node.name == "gather" else x.astype(dtype)
            return jax.vmap(functools.partial(in_order, _on_reals(node), x))(w.astype(dtype))

        def of_complex(x: Array, w: Array) -> Array:
            turned = product(x.imag, w)
            return product(x.real, w) + jnp.stack([-turned[1], turned[0]])

        cast = self._facts.producer.get(x)
        if cast and cast.name == "convert_element_type" and not is_complex(cast.inputs[0]):
            x = x if node.name == "gather" else cast.inputs[0]
        return self._emit(of_complex if is_complex(x) else product, [x, stack], node)


def _on_reals(node: Node) -> Callable[..., Array]:
    """The primitive of a bilinear `node`, without the parameters that ask for a complex result."""
    params = dict(node.params)
    for name in params.keys() & {"preferred_element_type", "out_dtype"}:
        params[name] = None
    if params.get("fill_value") is not None:
        params["fill_value"] = complex(params["fill_value"]).real
    return functools.partial(_BILINEAR[node.name].bind, **params)


def _stack(a: Array) -> Array:
    return jnp.stack([a.real, a.imag])


def _whole(stack: Array) -> Array:
    return lax.complex(*jnp.unstack(stack))
