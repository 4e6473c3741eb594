"""Products with the Jacobian and the Hessian of the tagged losses.

The total loss is the sum of `loss.evaluate(None)` over all loss tags, not the function's output.
Losses and layers come in program order. A tag inside a scan counts once, and its arrays have one
more leading axis.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from kfac_tags._base import versions
from kfac_tags._base.errors import NoLossError, describe, here
from kfac_tags.tags.families import Loss
from kfac_tags.tags.primitives import LayerTag, LossTag, as_loss, with_role
from kfac_tags.tracer import graph as graphs
from kfac_tags.tracer.building import build, subjaxprs
from kfac_tags.tracer.editing import open_calls
from kfac_tags.tracer.graph import Graph, Node, Var
from kfac_tags.tracer.layers import isolate_layers
from kfac_tags.tracer.running.interpreter import Values, run, zero_taps
from kfac_tags.tracer.tracing import PerShape, leaf_range, trace

Losses = tuple[Loss, ...]


def loss_variables(tags: Sequence[Node]) -> list[Var]:
    """What must be read for `read_loss`."""
    active = [tag.inputs[0].graph.active for tag in tags]
    return [var for tag in tags for var in tag.inputs] + [var for var in active if var]


def read_loss(tag: Node, values: Values) -> Loss:
    """The loss of a tag. In a branch that was not taken, its weight is zero."""
    operands = [jnp.asarray(values[var]) for var in tag.inputs]
    active = tag.inputs[0].graph.active
    if active is None:
        return as_loss(tag.params, operands)

    def spread(ndim: int) -> jax.Array:
        taken = jnp.asarray(values[active])
        return taken.reshape(taken.shape + (1,) * (ndim - taken.ndim))

    # A variance of zero would give NaN, even under a weight of zero.
    for i, role in enumerate(tag.params["roles"]):
        if role in ("input", "variance"):
            operands[i] = jnp.where(spread(operands[i].ndim), operands[i], 1)
    loss = as_loss(tag.params, operands)
    rows = loss.inputs[0].ndim - loss.family.event_ndim
    return dataclasses.replace(loss, weight=loss.weight * spread(rows))


class _TaggedGraph:
    """A graph whose tags can all be reached."""

    def __init__(self, graph: Graph, *, layers: bool = False) -> None:
        def is_tag(node: Node) -> bool:
            return graphs.is_loss_tag(node) or (layers and graphs.is_layer_tag(node))

        while open_calls(graph, lambda node: graphs.holds(node, is_tag)):
            pass
        for tag in filter(is_tag, graph.walk()):
            graphs.check_visible(tag)
        self.graph = graph
        self.layers = isolate_layers(graph) if layers else []
        self.tags = [node for node in graph.walk() if graphs.is_loss_tag(node)]

    def read(
        self, args: Sequence[Any], index: int, params: Any, more: Sequence[Var] = (), **options: Any
    ) -> Values:
        leaves = jax.tree.leaves(tuple(args))
        leaves[leaf_range(args, index)] = jax.tree.leaves(params)
        return run(self.graph, leaves, read=[*loss_variables(self.tags), *more], **options)[1]

    def losses(self, values: Values) -> Losses:
        return tuple(read_loss(tag, values) for tag in self.tags)


def _programs(function: Callable[..., Any], *, layers: bool = False) -> PerShape[_TaggedGraph]:
    def prepare(*args: Any) -> _TaggedGraph:
        program = _TaggedGraph(trace(function, args).graph(), layers=layers)
        if not program.tags:
            raise NoLossError(
                f"{describe(function)} calls no tagged loss. Call a loss of kfac_tags in it, or "
                "one of the `register_*` losses."
            )
        return program

    return PerShape(prepare)


def _params(args: Sequence[Any], index: int) -> Any:
    leaf_range(args, index)
    return args[index]


def _inputs(losses: Losses) -> tuple[tuple[jax.Array, ...], ...]:
    return tuple(loss.inputs for loss in losses)


def _as_cotangents(tangents: Any, losses: Losses) -> Any:
    wanted = [[a.shape for a in inputs] for inputs in _inputs(losses)]
    nested = all(isinstance(t, tuple | list) for t in tangents)
    if not nested or [[jnp.shape(a) for a in t] for t in tangents] != wanted:
        raise ValueError(
            f"The tangents at {here()} do not fit the losses. Pass a tuple for each loss, with "
            f"one array for each of its inputs, in the shapes {wanted}."
        )
    return jax.tree.map(
        lambda t, a: jnp.asarray(t, a.dtype), tuple(map(tuple, tangents)), _inputs(losses)
    )


def construct_compute_losses_inputs(
    jaxpr: Any, consts: Sequence[Any], num_losses: int, primals: Sequence[Any], params_index: int
) -> Callable[[Any], tuple[tuple[Any, ...], ...]]:
    """Builds the function from the parameters to the operands of the loss tags.

    Args:
        jaxpr, consts: a traced function and its constants.
        num_losses: how many of its loss tags to read, from the first.
        primals: the arguments that it was traced with.
        params_index: the position of the parameters among them.

    Returns:
        `f(params)`, which gives a tuple for each loss: its inputs, its targets if it has any, and a
        variance or a weight that is an array.

    Examples:
        >>> import jax, jax.numpy as jnp, kfac_tags as kt
        >>> f = lambda w, x: kt.register_squared_error_loss(x @ w, jnp.zeros((1, 1)))[0]
        >>> w, x = jnp.ones((2, 1)), jnp.array([[1.0, 2.0]])
        >>> traced = jax.make_jaxpr(f)(w, x)
        >>> compute = kt.construct_compute_losses_inputs(traced, traced.consts, 1, (w, x), 0)
        >>> print(*compute(2 * w)[0])
        [[6.]] [[0.]]
    """
    program = _TaggedGraph(build(jaxpr, consts))
    if not 0 <= num_losses <= len(program.tags):
        raise ValueError(
            f"num_losses={num_losses} ({here()}), but the jaxpr has {len(program.tags)} loss tags. "
            "Pass `len(extract_tags(jaxpr)[1])`."
        )

    def compute(params: Any) -> tuple[tuple[Any, ...], ...]:
        values = program.read(primals, params_index, params)
        roles = ("input", "targets", "variance", "weight")
        return tuple(
            tuple(jnp.asarray(values[var]) for var in with_role(tag.params, tag.inputs, *roles))
            for tag in program.tags[:num_losses]
        )

    return compute


def trace_losses_matrix_vector_vjp(
    function: Callable[..., Any], params_index: int = 0
) -> Callable[..., tuple[Losses, Callable[[Any], tuple[Any]]]]:
    """Builds the product `Jᵀv`, where `J` is the Jacobian of the losses' inputs.

    Args:
        function: a function that tags at least one loss.
        params_index: the position of the parameters among its arguments.

    Returns:
        `f(*primals) -> (losses, vjp)`. `vjp(tangents)` takes a tuple for each loss, with one array
        for each of its inputs, and returns `(params_tangent,)`.

    Examples:
        >>> import jax, jax.numpy as jnp, kfac_tags as kt
        >>> f = lambda w, x: kt.register_squared_error_loss(x @ w, jnp.zeros((1, 1)))[0]
        >>> w, x = jnp.ones((2, 1)), jnp.array([[1.0, 2.0]])
        >>> losses, vjp = kt.trace_losses_matrix_vector_vjp(f)(w, x)
        >>> print(vjp([(jnp.ones((1, 1)),)])[0].ravel())
        [1. 2.]
    """
    programs = _programs(function)

    def losses_vjp(*primals: Any) -> tuple[Losses, Callable[[Any], tuple[Any]]]:
        program = programs(*primals)

        def forward(params: Any) -> tuple[Any, Losses]:
            losses = program.losses(program.read(primals, params_index, params, reverse=True))
            return _inputs(losses), losses

        _, pull, losses = jax.vjp(forward, _params(primals, params_index), has_aux=True)
        return losses, lambda tangents: pull(_as_cotangents(tangents, losses))

    return losses_vjp


def trace_losses_matrix_vector_jvp(
    function: Callable[..., Any], params_index: int = 0
) -> Callable[[Sequence[Any], Any], tuple[Losses, Any]]:
    """Builds the product `J v`, where `J` is the Jacobian of the losses' inputs.

    Args:
        function: a function that tags at least one loss.
        params_index: the position of the parameters among its arguments.

    Returns:
        `f(primals, params_tangent) -> (losses, tangents)`, with a tuple of tangents for each loss.

    Examples:
        >>> import jax, jax.numpy as jnp, kfac_tags as kt
        >>> f = lambda w, x: kt.register_squared_error_loss(x @ w, jnp.zeros((1, 1)))[0]
        >>> w, x = jnp.ones((2, 1)), jnp.array([[1.0, 2.0]])
        >>> losses, tangents = kt.trace_losses_matrix_vector_jvp(f)((w, x), w)
        >>> print(*tangents[0])
        [[3.]]
    """
    programs = _programs(function)

    def losses_jvp(primals: Sequence[Any], params_tangent: Any) -> tuple[Losses, Any]:
        program = programs(*primals)

        def forward(params: Any) -> tuple[Any, Losses]:
            losses = program.losses(program.read(primals, params_index, params))
            return _inputs(losses), losses

        params = _params(primals, params_index)
        _, tangents, losses = jax.jvp(forward, (params,), (params_tangent,), has_aux=True)
        return losses, tangents

    return losses_jvp


def trace_losses_matrix_vector_hvp(
    function: Callable[..., Any], params_index: int = 0
) -> Callable[[Sequence[Any], Any], Any]:
    """Builds the product `H v`, where `H` is the Hessian of the total loss at constant targets.

    Args:
        function: a function that tags at least one loss.
        params_index: the position of the parameters among its arguments.

    Returns:
        `f(primals, params_tangent)`, which is forward mode over reverse mode.

    References:
        Pearlmutter, Fast Exact Multiplication by the Hessian, 1994.

    Examples:
        >>> import jax, jax.numpy as jnp, kfac_tags as kt
        >>> f = lambda w, x: kt.register_squared_error_loss(x @ w, jnp.zeros((1, 1)))[0]
        >>> w, x = jnp.ones((2, 1)), jnp.array([[1.0, 2.0]])
        >>> print(kt.trace_losses_matrix_vector_hvp(f)((w, x), w).ravel())
        [ 6. 12.]
    """
    programs = _programs(function)

    def losses_hvp(primals: Sequence[Any], params_tangent: Any) -> Any:
        program = programs(*primals)

        def total(params: Any) -> Any:
            losses = program.losses(program.read(primals, params_index, params, reverse=True))
            return sum(loss.evaluate(lax.stop_gradient(loss.targets)).sum() for loss in losses)

        gradient = jax.grad(total, allow_int=True)
        return jax.jvp(gradient, (_params(primals, params_index),), (params_tangent,))[1]

    return losses_hvp


def trace_estimator_vjp(
    function: Callable[..., Any], params_index: int = 0
) -> Callable[[Sequence[Any]], tuple[Losses, Callable[[Any], tuple[dict[str, Any], ...]]]]:
    """Builds the backward pass that gives the primals and the tangents of each tagged layer.

    Args:
        function: a function that tags at least one loss.
        params_index: the position of the parameters among its arguments.

    Returns:
        `f(func_args) -> (losses, vjp)`, which runs one forward pass. `vjp(tangents)` returns a dict
        for each layer tag. Its `inputs`, `outputs` and `params` are tuples, as are
        `inputs_tangent`, `outputs_tangent` and `params_tangent`, which hold only what passes
        through that layer.

    Examples:
        >>> import jax, jax.numpy as jnp, kfac_tags as kt
        >>> f = lambda w, x: kt.register_squared_error_loss(x @ w, jnp.zeros((1, 1)))[0]
        >>> w, x = jnp.ones((2, 1)), jnp.array([[1.0, 2.0]])
        >>> losses, vjp = kt.trace_estimator_vjp(kt.auto_register_tags(f, (w, x)))((w, x))
        >>> (layer,) = vjp([(jnp.ones((1, 1)),)])
        >>> print(*layer["inputs"], *layer["outputs_tangent"])
        [[1. 2.]] [[1.]]
    """
    programs = _programs(function, layers=True)

    def estimator_vjp(func_args: Sequence[Any]) -> tuple[Losses, Callable[[Any], Any]]:
        program, params = programs(*func_args), _params(func_args, params_index)
        roles = [variables for layer in program.layers for variables in layer.values()]
        sites = list(dict.fromkeys(var for variables in roles for var in variables))
        tapped = [var for var in sites if jnp.issubdtype(var.dtype, jnp.inexact)]

        def forward(taps: list[jax.Array]) -> tuple[Any, Any]:
            options = {"taps": dict(zip(tapped, taps)), "reverse": True}
            values = program.read(func_args, params_index, params, sites, **options)
            losses = program.losses(values)
            return _inputs(losses), (losses, [jnp.asarray(values[var]) for var in sites])

        _, pull, (losses, primals) = jax.vjp(forward, zero_taps(tapped), has_aux=True)
        values = dict(zip(sites, primals))

        def vjp(tangents: Any) -> tuple[dict[str, Any], ...]:
            found = {var: _no_tangent(var) for var in set(sites).difference(tapped)}
            found.update(zip(tapped, *pull(_as_cotangents(tangents, losses))))
            return tuple(
                {
                    role + suffix: tuple(source[var] for var in variables)
                    for suffix, source in (("", values), ("_tangent", found))
                    for role, variables in layer.items()
                }
                for layer in program.layers
            )

        return losses, vjp

    return estimator_vjp


def _no_tangent(var: Var) -> Any:
    return np.zeros(var.stacked_shape, jax.dtypes.float0)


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
