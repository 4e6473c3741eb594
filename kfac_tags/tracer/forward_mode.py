"""Gives a forward mode to the nodes that have none, such as fused kernels with a `custom_vjp`.

Each such node gets the best tangent that can be had for it alone, and the rest of the model keeps
its own. So even central differences meet only the rounding of that one node.
"""

import enum
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_tags._base.errors import FallbackWarning, warn
from kfac_tags.kernels.differences import directional_derivative
from kfac_tags.tracer.dataflow import Flow, is_float, is_ref
from kfac_tags.tracer.graph import CUSTOM_CALLS, TRANSPARENT, Graph, Node, Var, build
from kfac_tags.tracer.interpreter import run
from kfac_tags.tracer.tracing import can_compile

Arrays = list[Array]
Function = Callable[[Arrays], Arrays]


class Way(enum.Enum):
    """How a node's tangents are found, from the best to the worst."""

    TRANSPOSED = enum.auto()  # the transpose of its backward rule
    TWICE_BACKWARD = enum.auto()  # the slope of that rule at zero, if JAX cannot transpose it
    BODY = enum.auto()  # the forward mode of the function that the rule belongs to
    DIFFERENCES = enum.auto()


class _Call(NamedTuple):
    """A node as a function of its `moving` inputs alone, with only its floating-point results."""

    node: Node
    moving: list[int]

    def function(self, args: Sequence[Any], apply: Callable[..., Any] | None = None) -> Function:
        def of_moving(values: Arrays) -> Arrays:
            given = dict(zip(self.moving, values))
            outputs = (apply or self.node.apply)(*(given.get(*arg) for arg in enumerate(args)))
            return [a for a, var in zip(outputs, self.node.outputs) if is_float(var)]

        return of_moving

    def tangents(self, way: Way | None, args: Sequence[Any], dots: Arrays) -> Arrays:
        """The tangents of the floating-point results. With no `way`, JAX's own."""
        at, function = [args[i] for i in self.moving], self.function(args)
        if way is Way.BODY:
            function = self.function(args, lambda *a: run(self.node.bodies[0], a)[0])
        if way in (None, Way.BODY):
            return jax.jvp(function, (at,), (dots,))[1]
        if way is Way.DIFFERENCES:
            return directional_derivative(function, at, dots)
        outputs, pull = jax.vjp(function, at)
        if way is Way.TRANSPOSED:
            return jax.linear_transpose(pull, outputs)((dots,))[0]
        return jax.vjp(pull, list(map(jnp.zeros_like, outputs)))[1]((dots,))[0]

    def allows(self, way: Way | None) -> bool:
        if way is Way.BODY and self.node.name not in CUSTOM_CALLS:
            return False
        types = [var.aval for var in self.node.inputs]
        dots = [types[i] for i in self.moving]
        return can_compile(functools.partial(self.tangents, way), types, dots)

    def with_rule(self, way: Way) -> Callable[..., Any]:
        """The node's `apply`, whose forward mode goes that `way`."""
        apply = jax.custom_jvp(lambda *args: list(self.node.apply(*args)))

        @apply.defjvp
        def _(args: Sequence[Any], dots: Sequence[Any]) -> tuple[Any, Any]:
            found = iter(self.tangents(way, args, [dots[i] for i in self.moving]))
            return apply(*args), [
                next(found) if is_float(var) else np.zeros(var.shape, jax.dtypes.float0)
                for var in self.node.outputs
            ]

        return apply


class Substitutes:
    """The nodes between the variables `start` and `end` that need a forward mode, each with one.

    Attributes:
        applies: what the interpreter is to call for each of them.
    """

    def __init__(self, graph: Graph, start: Iterable[Var], end: Iterable[Var]) -> None:
        flow, self._ways = Flow(graph), dict[Node, Way]()
        moving, fine = flow.downstream(start), set[str]()
        self.applies: dict[Node, Callable[..., Any]] = {}
        for node in _on_path(graph, moving & flow.upstream(end)):
            call = _Call(node, [i for i, var in enumerate(node.inputs) if var in moving])
            if node.name in fine or call.allows(None):
                fine.update(() if node.bodies else [node.name])
                continue
            self._ways[node] = next(w for w in Way if w is Way.DIFFERENCES or call.allows(w))
            self.applies[node] = call.with_rule(self._ways[node])

    @property
    def follow_backward_rules(self) -> bool:
        """Whether the tangents are exactly the transpose of the backward pass."""
        return set(self._ways.values()) <= {Way.TRANSPOSED, Way.TWICE_BACKWARD}

    def report(self) -> None:
        """Warns if some tangents are only approximate."""
        lines = {node.line for node, way in self._ways.items() if way is Way.DIFFERENCES}
        if lines:
            warn(
                FallbackWarning(
                    f"JAX has no forward mode for the kernel at {', '.join(sorted(lines))}, so "
                    "products take central differences of it. They are good to about four digits "
                    "in float32, and to a few percent in bfloat16. For more, give the kernel a "
                    "forward mode, or run it in higher precision."
                )
            )


def _on_path(graph: Graph, path: Collection[Var]) -> Iterable[Node]:
    """The nodes that make a variable of `path`, as far down as the interpreter can enter."""
    for node in graph.nodes:
        if node.name in TRANSPARENT:
            for body in node.bodies:
                yield from _on_path(body, path)
        elif any(var in path for var in node.outputs) and not any(map(is_ref, node.inputs)):
            yield node


def pushforward(function: Callable[[Any], Any], at: Any) -> Callable[[Any], Any]:
    """The map from tangents of `at` to those of `function(at)`, whatever kernels that calls."""

    def plain(dots: Any) -> Any:
        return jax.jvp(function, (at,), (dots,))[1]

    if can_compile(plain, at):
        return plain
    jaxpr, result = jax.make_jaxpr(function, return_shape=True)(at)
    graph = build(jaxpr)
    substitutes = Substitutes(graph, graph.inputs, graph.outputs)
    substitutes.report()

    def mended(at: Any) -> Any:
        outputs = run(graph, jax.tree.leaves(at), applies=substitutes.applies)[0]
        return jax.tree.unflatten(jax.tree.structure(result), outputs)

    return lambda dots: jax.jvp(mended, (at,), (dots,))[1]
