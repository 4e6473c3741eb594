"""Builds the graph of a jaxpr, with `jit`, `checkpoint` and all definitions inlined."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core, source_info_util

from kfac_tags._base import jaxprs, versions
from kfac_tags.tags.layers import GENERIC
from kfac_tags.tags.primitives import LayerTag
from kfac_tags.tracer.definitions import DEFINITIONS
from kfac_tags.tracer.graph import Checkpoint, Graph, Node, Var, source_line

_CALLS = {"jit", "pjit", "closed_call", "core_call", "call", "eval_jaxpr"}
_CHECKPOINTS = {"remat2", "remat", "checkpoint"}


def _bind(
    eqn: core.JaxprEqn, sources: tuple[Any, ...], *args: Any, at_line: bool = True
) -> Sequence[Any]:
    """Binds `eqn` again, at the user's line and in the scopes of the inlined calls around it.

    Without `at_line`, what a derivative rule computes on the way keeps its own lines.
    """
    names = source_info_util.current_name_stack()
    for source in reversed(sources):
        names += source.name_stack
    own = sources[0] if len(sources) == 1 else next(filter(source_line, sources), sources[0])
    place = source_info_util.user_context(own.traceback if at_line else None, name_stack=names)
    with place, eqn.ctx.manager:
        return jaxprs.bind(eqn, eqn.params, *args)


def _with_sharding(sharding: Any, array: Any) -> list[Any]:
    return [lax.with_sharding_constraint(array, sharding)]


def _constrain(graph: Graph, variables: list[Var], shardings: Any, like: Node) -> list[Var]:
    """Keeps the shardings that an inlined `jit` asked for."""
    result = list(variables)
    for i, sharding in enumerate(shardings or ()):
        if isinstance(sharding, jax.sharding.NamedSharding):
            apply = functools.partial(_with_sharding, sharding)
            inputs, outputs = [variables[i]], [Var(variables[i].aval, graph)]
            node = Node("copy", {}, inputs, outputs, apply, like.checkpoints, like.sources)
            graph.nodes.append(node)
            result[i] = node.outputs[0]
    return result


def append(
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
            outputs = append(graph, *versions.unpack(callee), inputs, around, node.sources)
            outputs = _constrain(graph, outputs, params.get("out_shardings"), node)
        elif name in DEFINITIONS:
            defined = _defined(eqn, node)
            outputs = append(graph, *versions.unpack(defined), inputs, checkpoints, node.sources)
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


def _defined(eqn: core.JaxprEqn, node: Node) -> Any:
    """The jaxpr of the definition that was registered for an equation's primitive."""
    definition = functools.partial(DEFINITIONS[node.name], **eqn.params)
    with eqn.ctx.manager:
        jaxpr = versions.make_jaxpr(definition, [var.aval for var in node.inputs])
    found, wanted = (
        [f"{var.dtype}{list(var.shape)}" for var in (Var(v.aval, Graph()) for v in own.outvars)]
        for own in (versions.unpack(jaxpr)[0], eqn)
    )
    if found != wanted:
        raise TypeError(
            f"`{node.name}` ({node.line}) gives {', '.join(wanted)}, and its definition gives "
            f"{', '.join(found)}. Pass `register_primitive` one with the same results."
        )
    return jaxpr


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
    graph.outputs = append(graph, jaxpr, consts, graph.inputs, (), owner.sources if owner else ())
    return graph
