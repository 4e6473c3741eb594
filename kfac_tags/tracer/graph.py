"""A jaxpr as a graph that is easy to analyse and to edit.

Calls to `jit` and `checkpoint` are inlined, so that no analysis has to know of them; a node
remembers the checkpoints around it. Only loops, branches and custom derivatives keep bodies.
Every variable is distinct, also across bodies.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core, source_info_util

from kfac_tags._base import versions
from kfac_tags._base.errors import user_line
from kfac_tags.tags.layers import GENERIC
from kfac_tags.tags.primitives import LayerTag, LossTag

_CALLS = {"jit", "pjit", "closed_call", "core_call", "call", "eval_jaxpr"}
_CHECKPOINTS = {"remat2", "remat", "checkpoint"}
CUSTOM_CALLS = {"custom_jvp_call", "custom_vjp_call"}
TRANSPARENT = {"scan", "cond"}  # the bodies that the interpreter can tap


@dataclasses.dataclass(eq=False, slots=True)
class Var:
    """A value in a graph; a constant if it has a `value`."""

    aval: Any
    graph: "Graph"
    value: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", bool)

    @property
    def stacked_shape(self) -> tuple[int, ...]:
        """The shape of all its values: one more leading axis for each scan around it."""
        return self.graph.stack + self.shape


@dataclasses.dataclass(eq=False, slots=True)
class Checkpoint:
    """One call to `jax.checkpoint`."""

    prevent_cse: bool
    policy: Any


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One primitive. `apply` computes the list of its outputs from its inputs."""

    name: str
    params: dict[str, Any]
    inputs: list[Var]
    outputs: list[Var]
    apply: Callable[..., Sequence[Any]]
    checkpoints: tuple[Checkpoint, ...] = ()
    sources: tuple[Any, ...] = ()  # of the equation, then of the calls around it
    bodies: list["Graph"] = dataclasses.field(default_factory=list)
    found: Any = None  # of a loss tag that the matcher has added: a pytree of further variables

    @property
    def line(self) -> str:
        """The user's line that made this node."""
        return next(filter(None, map(_line, self.sources)), "unknown line")


def _line(source: Any) -> str | None:
    frames = source.traceback.frames if source.traceback else ()
    return user_line((frame.file_name, frame.line_num) for frame in frames)


@dataclasses.dataclass(eq=False, repr=False)
class Graph:
    """A function: the whole program, or the body of its `owner`."""

    owner: Node | None = None
    parent: "Graph | None" = None
    inputs: list[Var] = dataclasses.field(default_factory=list)
    nodes: list[Node] = dataclasses.field(default_factory=list)
    outputs: list[Var] = dataclasses.field(default_factory=list)

    def owners(self) -> list[Node]:
        """The nodes that this graph lies in, outermost first."""
        return [*self.parent.owners(), self.owner] if self.parent and self.owner else []

    @functools.cached_property
    def stack(self) -> tuple[int, ...]:
        """The lengths of the scans around this graph, outermost first."""
        return tuple(node.params["length"] for node in self.owners() if node.name == "scan")

    @property
    def barrier(self) -> Node | None:
        """The outermost node around this graph that the interpreter cannot see into."""
        return next((node for node in self.owners() if node.name not in TRANSPARENT), None)

    @functools.cached_property
    def active(self) -> Var | None:
        """In a branch: a constant that reads true if it was taken. Elsewhere None."""
        if not any(node.name == "cond" for node in self.owners()):
            return None
        return Var(jax.core.ShapedArray((), bool), self, True)

    def walk(self) -> Iterator[Node]:
        """All nodes in program order, those in bodies too."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()


def _bind(
    eqn: core.JaxprEqn, sources: tuple[Any, ...], *args: Any, at_line: bool = True
) -> Sequence[Any]:
    """Binds `eqn` again, at the user's line and in the scopes of the inlined calls around it.

    Without `at_line`, what a derivative rule computes on the way keeps its own lines.
    """
    names = source_info_util.current_name_stack()
    for source in reversed(sources):
        names += source.name_stack
    own = sources[0] if len(sources) == 1 else next(filter(_line, sources), sources[0])
    place = source_info_util.user_context(own.traceback if at_line else None, name_stack=names)
    with place, eqn.ctx.manager:
        out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return out if eqn.primitive.multiple_results else [out]


def identity(var: Var, like: Node) -> Node:
    """A node that copies `var`, in the place of `like`."""
    outputs = [Var(var.aval, var.graph)]
    return Node("copy", {}, [var], outputs, lambda a: [a], like.checkpoints, like.sources)


def _constrain(graph: Graph, variables: list[Var], shardings: Any, like: Node) -> list[Var]:
    """Keeps the shardings that an inlined `jit` asked for."""
    result = list(variables)
    for i, sharding in enumerate(shardings or ()):
        if isinstance(sharding, jax.sharding.NamedSharding):
            node = identity(variables[i], like)
            node.apply = lambda a, to=sharding: [lax.with_sharding_constraint(a, to)]
            graph.nodes.append(node)
            result[i] = node.outputs[0]
    return result


def _append(
    graph: Graph,
    jaxpr: core.Jaxpr,
    consts: Sequence[Any],
    args: Sequence[Var],
    checkpoints: tuple[Checkpoint, ...] = (),
    sources: tuple[Any, ...] = (),
) -> list[Var]:
    """Appends the equations of `jaxpr` to `graph`, and returns its outputs."""
    # The body of a primitive that is never entered may come without its constants.
    constants = itertools.zip_longest(jaxpr.constvars, consts)
    env = {v: Var(v.aval, graph, value) for v, value in constants}
    env.update(zip(jaxpr.invars, args, strict=True))

    def read(atom: Any) -> Var:
        return Var(atom.aval, graph, atom.val) if isinstance(atom, core.Literal) else env[atom]

    for eqn in jaxpr.eqns:
        (name, params), inputs = versions.describe_equation(eqn), [read(a) for a in eqn.invars]
        # The scopes around a body's owner are entered when the owner is bound.
        inlined = sources[: len(sources) - len(graph.owner.sources)] if graph.owner else sources
        apply = functools.partial(_bind, eqn, (eqn.source_info, *inlined))
        node = Node(name, params, inputs, [], apply, checkpoints, (eqn.source_info, *sources))
        if name in _CALLS or name in _CHECKPOINTS:
            around = checkpoints
            if name in _CHECKPOINTS:
                around += (Checkpoint(params["prevent_cse"] is not False, params["policy"]),)
            (callee,) = subjaxprs(eqn)
            inputs = _constrain(graph, inputs, params.get("in_shardings"), node)
            outputs = _append(graph, *versions.unpack(callee), inputs, around, node.sources)
            outputs = _constrain(graph, outputs, params.get("out_shardings"), node)
        elif isinstance(eqn.primitive, LayerTag) and params["kind"] != GENERIC:
            # The result is the operand itself, so it makes no difference which the model uses.
            outputs = inputs[:1]
            graph.nodes.append(node)
        else:
            outputs = node.outputs = [Var(v.aval, graph) for v in eqn.outvars]
            node.bodies = [build(body, owner=node, parent=graph) for body in subjaxprs(eqn)]
            graph.nodes.append(node)
        env.update(zip(eqn.outvars, outputs))
    return [read(atom) for atom in jaxpr.outvars]


def subjaxprs(eqn: core.JaxprEqn) -> list[Any]:
    """The jaxprs that an equation calls. For a while loop: the condition, then the body."""
    if eqn.primitive.name == "while":
        return [eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]]
    params = versions.describe_equation(eqn)[1]
    values = (v for p in params.values() for v in (p if isinstance(p, tuple) else (p,)))
    return [v for v in values if isinstance(v, core.Jaxpr | core.ClosedJaxpr)]


def build(
    jaxpr: Any,
    consts: Sequence[Any] | None = None,
    *,
    owner: Node | None = None,
    parent: Graph | None = None,
) -> Graph:
    """The graph of a jaxpr."""
    jaxpr, own_consts = versions.unpack(jaxpr)
    graph = Graph(owner, parent)
    graph.inputs = [Var(v.aval, graph) for v in jaxpr.invars]
    consts = own_consts if consts is None else consts
    graph.outputs = _append(graph, jaxpr, consts, graph.inputs, (), owner.sources if owner else ())
    return graph


def duplicate(graph: Graph) -> Graph:
    """A graph of the same function, which can be edited without changing `graph`."""
    graphs: dict[Graph, Graph] = {}
    twin = functools.cache(lambda var: Var(var.aval, graphs[var.graph], var.value))

    def of_graph(old: Graph, owner: Node | None, parent: Graph | None) -> Graph:
        new = graphs[old] = Graph(owner, parent)
        new.inputs, new.outputs = list(map(twin, old.inputs)), list(map(twin, old.outputs))
        for node in old.nodes:
            inputs, outputs = list(map(twin, node.inputs)), list(map(twin, node.outputs))
            new.nodes.append(copy := dataclasses.replace(node, inputs=inputs, outputs=outputs))
            copy.bodies = [of_graph(body, copy, new) for body in node.bodies]
            copy.found = node.found and jax.tree.map(twin, node.found)
        return new

    return of_graph(graph, None, None)


def _insert(jaxpr: Any, inputs: Sequence[Var], like: Node, into: list[Node]) -> list[Var]:
    graph = like.outputs[0].graph
    kept, graph.nodes = graph.nodes, into
    outputs = _append(graph, *versions.unpack(jaxpr), inputs, like.checkpoints, like.sources)
    graph.nodes = kept
    return outputs


def emit(function: Callable[..., Any], inputs: Sequence[Var], like: Node, into: list[Node]) -> Var:
    """Appends to `into` the nodes of `function(*inputs)`, as if `like` had made them."""
    start = len(into)
    jaxpr = jax.make_jaxpr(function)(*(v.aval for v in inputs))
    (output,) = _insert(jaxpr, inputs, like, into)
    for node in into[start:]:
        node.sources = like.sources
    return output


def redefine(var: Var, value: Var, like: Node) -> Node:
    """A node that makes `var` a copy of `value`; it replaces the node that defined `var`."""
    node = identity(value, like)
    node.outputs = [var]
    return node


def custom_calls(graph: Graph) -> Iterator[Node]:
    """The calls with custom derivatives that `open_calls` can reach."""
    for node in graph.nodes:
        if node.name in CUSTOM_CALLS and node.outputs:
            yield node
        elif node.name in TRANSPARENT:
            for body in node.bodies:
                yield from custom_calls(body)


def edit(graph: Graph, replace: Callable[[Node], Sequence[Node] | None]) -> bool:
    """Puts the nodes that `replace` returns in the place of each node, also in scans and branches.

    A node for which it returns None stays. Returns whether any was replaced.
    """
    nodes: list[Node] = []
    changed = False
    for node in graph.nodes:
        if node.name in TRANSPARENT:
            changed |= any([edit(body, replace) for body in node.bodies])
        new = replace(node)
        nodes += [node] if new is None else new
        changed |= new is not None
    graph.nodes = nodes
    return changed


def open_calls(graph: Graph, wanted: Callable[[Node], bool]) -> bool:
    """Replaces the `wanted` calls that have custom derivatives by their bodies.

    Returns whether there were any. The graph then has the derivatives of the bodies.
    """

    def body(node: Node) -> list[Node] | None:
        if not (node.name in CUSTOM_CALLS and node.outputs and wanted(node)):
            return None
        nodes: list[Node] = []
        results = _insert(node.params["call_jaxpr"], node.inputs, node, nodes)
        return nodes + [redefine(*pair, node) for pair in zip(node.outputs, results)]

    return edit(graph, body)


def is_loss_tag(node: Node) -> bool:
    return node.name == "loss_tag"


def is_layer_tag(node: Node) -> bool:
    return node.name == "layer_tag"


def holds(node: Node, wanted: Callable[[Node], bool]) -> bool:
    """Whether a `wanted` node lies in the bodies of `node`."""
    return any(wanted(inner) for body in node.bodies for inner in body.walk())


def check_visible(tag: Node) -> None:
    """Raises if `tag` lies where no value can be read or tapped."""
    barrier = tag.inputs[0].graph.barrier
    if barrier is not None:
        raise ValueError(
            f"The tag at {tag.line} is inside `{barrier.name}` ({barrier.line}), which cannot be "
            "traced into. Move the tag outside it, or write a loop with `lax.scan`."
        )


def extract_tags(jaxpr: Any) -> tuple[tuple[core.JaxprEqn, ...], tuple[core.JaxprEqn, ...]]:
    """Finds the tags of a traced function, at any depth.

    Args:
        jaxpr: a jaxpr, closed or not.

    Returns:
        The equations of the layer tags and those of the loss tags, each in program order.

    Examples:
        >>> import jax, jax.numpy as jnp, kfac_tags as kt
        >>> f = lambda w, x: kt.squared_error(kt.register_dense(x @ w, x, w), 0.0)
        >>> layers, losses = kt.extract_tags(jax.make_jaxpr(f)(jnp.ones((2, 1)), jnp.ones((3, 2))))
        >>> len(layers), len(losses)
        (1, 1)
    """
    layers, losses = [], []
    pending = list(reversed(versions.unpack(jaxpr)[0].eqns))
    while pending:
        eqn = pending.pop()
        if isinstance(eqn.primitive, LayerTag):
            layers.append(eqn)
        elif isinstance(eqn.primitive, LossTag):
            losses.append(eqn)
        for body in reversed(subjaxprs(eqn)):
            pending += reversed(versions.unpack(body)[0].eqns)
    return tuple(layers), tuple(losses)
