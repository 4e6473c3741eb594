"""A few nodes of a graph as a function of their own, which may reach into custom derivatives."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from kfac_tags.tracer.dataflow import links
from kfac_tags.tracer.editing import redefine
from kfac_tags.tracer.graph import Node, Var

Producers = Callable[[Var], Node | None]
Hooks = Mapping[Var, Callable[[Any], Any]]  # what is done to a value as soon as it is known


def seeing_into(producers: Mapping[Var, Node], wanted: Callable[[Node], bool]) -> Producers:
    """The producer of each value, as if the `wanted` `custom_jvp` calls were their bodies."""

    def producer(var: Var) -> Node | None:
        call = producers.get(var) or var.graph.owner
        if call is None or call.name != "custom_jvp_call" or not wanted(call):
            return producers.get(var)
        return next((redefine(var, a, call) for a, b, _ in links(call) if b is var), None)

    return producer


class Fragment(NamedTuple):
    """The `nodes` that compute `output` from `inputs`, in an order in which they can run."""

    inputs: list[Var]
    nodes: list[Node]
    output: Var

    @classmethod
    def of(
        cls, output: Var, first: Var, producer: Producers, expands: Callable[[Var], bool]
    ) -> "Fragment":
        """The fragment whose inputs are `first`, and the values that `expands` refuses."""
        inputs, nodes, known = [first], list[Node](), {first}

        def visit(var: Var) -> None:
            if var in known or var.value is not None:
                return
            node = producer(var) if expands(var) else None
            if node is None:
                inputs.append(var)
            else:
                for operand in node.inputs:
                    visit(operand)
                nodes.append(node)
            known.update(node.outputs if node else [var])

        visit(output)
        return cls(inputs, nodes, output)

    def values(self, args: Iterable[Any], hooks: Hooks | None = None) -> dict[Var, Any]:
        """The values of all its variables, constants too."""
        env = {v: v.value for node in self.nodes for v in node.inputs if v.value is not None}

        def write(variables: list[Var], values: Iterable[Any]) -> None:
            for var, value in zip(variables, values, strict=True):
                env[var] = hooks[var](value) if hooks and var in hooks else value

        write(self.inputs, args)
        for node in self.nodes:
            write(node.outputs, node.apply(*(env[var] for var in node.inputs)))
        return env

    def __call__(self, *args: Any, hooks: Hooks | None = None) -> Any:
        return self.values(args, hooks)[self.output]
