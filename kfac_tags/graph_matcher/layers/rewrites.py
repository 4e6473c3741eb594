"""Reorders two kinds of product, so that each parameter meets the activations directly.

Otherwise a tap would see only a cotangent that is already summed over the batch.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp

from kfac_tags.graph_matcher.facts import Facts
from kfac_tags.graph_matcher.layers.gates import after_use
from kfac_tags.graph_matcher.params.experts import expose_experts
from kfac_tags.tags.kinds import other_axes
from kfac_tags.tracer.editing import edit, emit, redefine
from kfac_tags.tracer.graph import Graph, Node, Var
from kfac_tags.tracer.primitives import LAYOUT

Labels = tuple[int, ...]
Rewrite = tuple[Callable[..., Any], list[Var]]  # a function, and the variables to call it on
_DEPTH = 8  # operations between a weight's factors and its use


def rewrite(graph: Graph, facts: Facts) -> bool:
    """Edits `graph` without changing its function. Returns whether there was anything to edit."""

    def reordered(node: Node) -> list[Node] | None:
        nodes: list[Node] = []
        if facts.live.isdisjoint(node.outputs):
            return None
        if node.name == "ragged_dot_general" and (new := expose_experts(node, facts, nodes)):
            return [*nodes, new]
        rule = _RULES.get(node.name)
        if not (found := after_use(node, facts) or (rule and rule(node, facts))):
            return None
        value = emit(*found, node, nodes)
        return [*nodes, redefine(node.outputs[0], value, node)]

    return edit(graph, reordered)


def _rounds_coarsely(node: Node) -> bool:
    """Whether a cast changes its operand by too much to be moved past a product or a sum."""
    dtype = node.outputs[0].dtype
    is_fine = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1
    return node.name == "reduce_precision" or not is_fine


def _scale_last(node: Node, facts: Facts) -> Rewrite | None:
    """`x * (u * scale)` as `(x * u) * scale`: flax and haiku write their norms the first way."""
    out = node.outputs[0]
    for x, folded in (node.inputs, node.inputs[::-1]):
        product, chain = facts.origin(folded, LAYOUT)
        inner = facts.producer.get(product)
        if inner is None or inner.name not in ("mul", "div") or product.size >= out.size:
            continue
        if any(len(link.inputs) > 1 or _rounds_coarsely(link) for link in chain):
            continue
        for scale, u in (inner.inputs, inner.inputs[::-1])[: 2 if inner.name == "mul" else 1]:
            if scale in facts.weights and u not in facts.weights and not facts.is_fixed(u):
                return _reordered(chain, product, inner.name == "div"), [x, u, scale]
    return None


def _reordered(chain: list[Node], product: Var, divide: bool) -> Callable[..., Any]:
    def spread(a: Any) -> Any:
        a = jnp.broadcast_to(a, product.shape).astype(product.dtype)
        for link in reversed(chain):
            (a,) = link.apply(a)
        return a

    return lambda x, u, scale: x * spread(1 / u if divide else u) * spread(scale)


def _distribute(node: Node, facts: Facts) -> Rewrite | None:
    """`x @ (w + a @ b)` as `x @ w + (x @ a) @ b`, for adapters that are merged into the weight."""
    for side in (1, 0):
        w, x = node.inputs[side], node.inputs[1 - side]
        if w in facts.weights or w in facts.data or w not in facts.trained or x in facts.weights:
            continue
        fresh = itertools.count()
        out = tuple(next(fresh) for _ in node.outputs[0].shape)
        labels = _operand_labels(node, out, fresh)
        expansion = _Expansion(facts, fresh, node.params["precision"], [x])
        apply = expansion.product(w, labels[side], labels[1 - side], out, _DEPTH)
        if expansion.factored:
            dtype = node.outputs[0].dtype
            return functools.partial(_in_dtype, dtype, apply), expansion.operands
    return None


def _in_dtype(dtype: Any, product: Callable[..., Any], *operands: Any) -> Any:
    return product(operands[0].astype(dtype), operands).astype(dtype)


def _operand_labels(dot: Node, out: Labels, fresh: Iterator[int]) -> list[Labels]:
    """The einsum labels of a product's operands, given those of its result."""
    contracted, batched = dot.params["dimension_numbers"]
    summed, free = [next(fresh) for _ in contracted[0]], iter(out[len(batched[0]) :])
    result = []
    for var, inner, batch in zip(dot.inputs, contracted, batched):
        labels = dict(zip(inner, summed)) | dict(zip(batch, out))
        labels |= {axis: next(free) for axis in other_axes(len(var.shape), inner, batch)}
        result.append(tuple(labels[axis] for axis in range(len(var.shape))))
    return result


class _Expansion:
    """Builds `f(x, operands)`: the product of `x` with a computed weight, multiplied out."""

    def __init__(
        self, facts: Facts, fresh: Iterator[int], precision: Any, operands: list[Var]
    ) -> None:
        self.facts, self.fresh, self.precision, self.operands = facts, fresh, precision, operands
        self.factored = False

    def _operand(self, var: Var) -> int:
        self.operands.append(var)
        return len(self.operands) - 1

    def _is_factor(self, var: Var) -> bool:
        node = self.facts.producer.get(self.facts.origin(var, LAYOUT)[0])
        if node is not None and node.name == "dot_general":
            return all(v in self.facts.weights for v in node.inputs)
        return var in self.facts.weights or self.facts.is_static(var)

    def product(self, w: Var, at: Labels, x: Labels, out: Labels, depth: int) -> Callable[..., Any]:
        node = self.facts.producer.get(w)
        computed = w in self.facts.trained and w not in self.facts.weights
        if node and depth and computed and (split := self._split(node, at, x, out, depth - 1)):
            return split
        i = self._operand(w)
        return lambda a, args: jnp.einsum(
            a, x, args[i].astype(a.dtype), at, out, precision=self.precision
        )

    def _split(
        self, node: Node, at: Labels, x: Labels, out: Labels, depth: int
    ) -> Callable[..., Any] | None:
        shape, first = node.outputs[0].shape, node.inputs[0]
        if node.name in ("convert_element_type", "copy") and not _rounds_coarsely(node):
            return self.product(first, at, x, out, depth)
        if node.name == "transpose":
            order = list(node.params["permutation"])
            return self.product(
                first, tuple(at[order.index(i)] for i in range(len(at))), x, out, depth
            )
        if node.name in ("add", "sub") and all(var.shape == shape for var in node.inputs):
            f, g = (self.product(var, at, x, out, depth) for var in node.inputs)
            sign = 1 if node.name == "add" else -1
            return lambda a, args: f(a, args) + sign * g(a, args)
        if node.name in ("mul", "div"):
            for var, factor in (node.inputs, node.inputs[::-1])[: 2 if node.name == "mul" else 1]:
                if not factor.shape and factor not in self.facts.trained:
                    f, i = self.product(var, at, x, out, depth), self._operand(factor)
                    scale = jnp.multiply if node.name == "mul" else jnp.divide
                    return lambda a, args: scale(f(a, args), args[i])
        if node.name == "dot_general" and all(map(self._is_factor, node.inputs)):
            factors = list(zip(node.inputs, _operand_labels(node, at, self.fresh)))
            summed = set(at).difference(out)
            for (near, near_at), (far, far_at) in (factors, factors[::-1]):
                if summed.isdisjoint(far_at):
                    middle = tuple(dict.fromkeys(i for i in x + near_at if i not in summed))
                    f = self.product(near, near_at, x, middle, depth)
                    g = self.product(far, far_at, middle, out, depth)
                    self.factored = True
                    return lambda a, args: g(f(a, args), args)
        return None


_RULES = {"mul": _scale_last, "dot_general": _distribute}
