"""Finds the losses of a function, in a chain of passes that each return a new program."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from kfac_tags._base import manual_axes
from kfac_tags._base.errors import NoLossError, describe
from kfac_tags.estimation.options import LossFunction, Options, Purpose
from kfac_tags.graph_matcher.batch.examples import Examples, raw_keys
from kfac_tags.graph_matcher.batch.segments import find_outermost_examples
from kfac_tags.graph_matcher.facts import Facts, is_inferred, loss_inputs, loss_tags
from kfac_tags.graph_matcher.layers import matching
from kfac_tags.graph_matcher.losses import tag_losses
from kfac_tags.graph_matcher.surrogates import is_surrogate
from kfac_tags.tags.families import Score
from kfac_tags.tags.primitives import with_role
from kfac_tags.tracer import graph as graphs
from kfac_tags.tracer.dataflow import prune
from kfac_tags.tracer.editing import custom_calls, emit, open_calls
from kfac_tags.tracer.graph import Graph, Node, Var
from kfac_tags.tracer.rules import has_tags
from kfac_tags.tracer.tracing import Traced, trace


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A loss function as a graph, whose inputs are the leaves of the parameters and the batch.

    Nothing edits it once `find_losses` has returned it.

    Attributes:
        traced: the function as the user wrote it.
        original: the graph of `traced`, which gives the loss and the gradient.
        graph: the graph whose derivatives give the curvature. It is `original`, unless a custom
            derivative had to be opened.
        source: what `graph` was built from.
        names: the `keystr` of each leaf of the parameters.
        trained: the numbers of the leaves that are trained.
        unsplit: the numbers of the leaves of the batch that the user says hold no examples.
        purpose: what the losses were found for, or None if the user has tagged them.
        unknown: the lines of the terms that were not recognised.
        differentiated: gives what `jax.value_and_grad` does, where a rule holds the tags. A rule
            may return other shapes and dtypes than its function, which `original` cannot follow.
    """

    traced: Traced
    original: Graph
    graph: Graph
    source: Traced
    names: tuple[str, ...]
    trained: tuple[int, ...]
    unsplit: frozenset[int]
    purpose: Purpose | None = None
    unknown: tuple[str, ...] = ()
    differentiated: Traced | None = None

    @property
    def result(self) -> Any:
        """The shapes that the function returns while it is differentiated."""
        return self.differentiated.result[0] if self.differentiated else self.traced.result

    @functools.cached_property
    def with_gradient(self) -> Graph | None:
        """The graph of `differentiated`."""
        return self.differentiated.graph() if self.differentiated else None

    @property
    def tags_density(self) -> bool:
        """Whether the tags mark a density that the samples were drawn from."""
        return self.from_rule or any(isinstance(t.params["family"], Score) for t in self.tags)

    @functools.cached_property
    def has_objective(self) -> bool:
        """Whether the returned scalar is what the tagged losses are the curvature of."""
        bare = (t for t in self.tags if not is_inferred(t) and "targets" not in t.params["roles"])
        scalars = self.graph.outputs[:1]
        surrogates = (is_surrogate(tag, s, self.facts) for tag in bare for s in scalars)
        return not self.tags_density and not any(surrogates)

    @property
    def from_rule(self) -> bool:
        """Whether the losses are tagged in a `custom_jvp` rule, as FermiNet's are."""
        return self.source is not self.traced

    @property
    def params(self) -> dict[int, Var]:
        """The input of `graph` for each trained leaf."""
        return {i: self.graph.inputs[i] for i in self.trained}

    @property
    def batch(self) -> list[Var]:
        """The other inputs of `graph`."""
        return self.graph.inputs[len(self.names) :]

    @functools.cached_property
    def tags(self) -> list[Node]:
        """The loss tags that count, in program order."""
        return loss_tags(self.graph)

    @functools.cached_property
    def facts(self) -> Facts:
        ends = loss_inputs(self.tags) or self.graph.outputs[:1]
        return Facts(self.graph, self.params.values(), self.batch, ends)

    @functools.cached_property
    def keys(self) -> frozenset[int]:
        """The leaves of the batch that are raw PRNG keys."""
        return raw_keys(self.original, self.original.inputs[len(self.names) :])

    @functools.cached_property
    def examples(self) -> Examples:
        return find_outermost_examples(self.graph, self.tags, self.batch, self.unsplit | self.keys)


def find_losses(
    loss: LossFunction,
    params: Any,
    batch: Any,
    options: Options,
    purpose: Purpose,
    unsplit: set[int],
) -> Program:
    """The program of `loss` in which each tag and each layer can be reached. It may have no tag."""
    program = _as_written(loss, params, batch, options, frozenset(unsplit))
    if not has_tags(program.graph, program.params.values()):
        _check_scalar(loss, program)
        return _with_found_losses(_with_calls_opened(program), purpose)
    program = _with_derivative_rules(loss, program, (params, batch), options)
    _check_scalar(loss, program)
    program = _with_calls_opened(program)
    for tag in program.tags:
        graphs.check_visible(tag)
    return _with_residuals(program)


def _as_written(
    loss: LossFunction, params: Any, batch: Any, options: Options, unsplit: frozenset[int]
) -> Program:
    named = jax.tree.leaves_with_path(params)
    names = [jax.tree_util.keystr(path) for path, _ in named]
    _check_real(loss, names, [leaf for _, leaf in named])
    traced = trace(loss, (params, batch), options.axis_name)
    _check_result(loss, traced.result, options.has_aux)
    graph, trained = traced.graph(), tuple(options.trained(jax.tree.map(jax.typeof, params)))
    return Program(traced, graph, graph, traced, tuple(names), trained, unsplit)


def _with_found_losses(program: Program, purpose: Purpose) -> Program:
    needs = purpose is not Purpose.LIKELIHOOD, purpose is Purpose.TRAINING
    unknown = tag_losses(program.graph, program.params.values(), program.batch, *needs)
    return dataclasses.replace(program, purpose=purpose, unknown=tuple(unknown))


def _with_derivative_rules(
    loss: LossFunction, program: Program, args: tuple[Any, Any], options: Options
) -> Program:
    """Puts `custom_jvp` rules in the place of their functions, if that uncovers more loss tags."""
    calls = [node for node in program.graph.walk() if node.name == "custom_jvp_call"]
    if not any(not program.tags or matching.takes_weights(n, program.facts) for n in calls):
        return program

    def of_trained(transform: Callable[[Any, dict[int, Any]], Any], *args: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        trained = {i: leaves[i] for i in program.trained}
        axes = {axis for a in trained.values() for axis in manual_axes.varying(jax.typeof(a))}

        def scalar(chosen: dict[int, Any]) -> tuple[Any, Any]:
            given = jax.tree.unflatten(tree, [chosen.get(*leaf) for leaf in enumerate(leaves)])
            result = loss(*given)
            return manual_axes.vary(result[0] if options.has_aux else result, axes), result

        return transform(scalar, trained)

    def primal(scalar: Any, trained: dict[int, Any]) -> Any:
        return jax.jvp(scalar, (trained,), (trained,), has_aux=True)[0]

    def with_gradient(scalar: Any, trained: dict[int, Any]) -> Any:
        return jax.grad(scalar, has_aux=True)(trained)[::-1]

    source = trace(functools.partial(of_trained, primal), args, options.axis_name)
    graph = source.graph()
    if not _places(graph) - _places(program.graph):
        return program
    program = dataclasses.replace(program, graph=pruned(graph), source=source)
    _check_scalar(loss, program)
    try:
        both = trace(functools.partial(of_trained, with_gradient), args, options.axis_name)
    except ValueError:  # JAX has no reverse mode for a while loop, and the interpreter has.
        return program
    return dataclasses.replace(program, differentiated=both)


def _with_calls_opened(program: Program) -> Program:
    """Puts bodies in the place of the calls with custom derivatives that hide a loss or a layer."""
    if not any(_hides_in(program)(call) for call in custom_calls(program.graph)):
        return program
    graph = pruned(program.source.graph()) if program.from_rule else program.source.graph()
    opened = dataclasses.replace(program, graph=graph)
    while open_calls(graph, _hides_in(opened)):
        opened = dataclasses.replace(program, graph=pruned(graph))
    return opened


def _with_residuals(program: Program) -> Program:
    """Makes a loss of a difference, whose targets are trained too, a loss of that difference."""
    tags = [
        t
        for t in program.tags
        if t.params["family"].is_of_difference and has_trained_targets(t, program.facts)
    ]
    for tag in tags:
        roles, nodes = list(tag.params["roles"]), tag.inputs[0].graph.nodes
        at, target = roles.index("input"), roles.index("targets")
        made: list[Node] = []
        residual = emit(jnp.subtract, [tag.inputs[at], tag.inputs[target]], tag, made)
        tag.inputs[target] = emit(lambda a: jnp.zeros_like(a), [residual], tag, made)
        # The first operand is what the tag returns, so it stays.
        tag.inputs[at : at + 1] = [residual] if at else [tag.inputs[0], residual]
        tag.params = tag.params | {"roles": tuple(roles if at else ["result", *roles])}
        tag.apply = lambda first, *_: [first]
        nodes[nodes.index(tag) : nodes.index(tag)] = made
    return dataclasses.replace(program) if tags else program


def has_trained_targets(tag: Node, facts: Facts) -> bool:
    """Whether a derivative reaches the targets of a loss from the parameters."""
    return not facts.trained.isdisjoint(with_role(tag.params, tag.inputs, "targets"))


def _hides_in(program: Program) -> Callable[[Node], bool]:
    """Tells whether a call in `program` holds a loss tag or a layer."""
    facts, is_tag = program.facts, set(program.tags).__contains__
    return lambda call: matching.hides_layers(call, facts) or graphs.holds(call, is_tag)


def pruned(graph: Graph) -> Graph:
    """Cuts a new `graph` down to its tags, and to its scalar if that gives a loss its weight."""
    tags = loss_tags(graph)
    graph.outputs = graph.outputs[:1] if not tags or any(map(is_inferred, tags)) else []
    prune(graph)
    return graph


def _places(graph: Graph) -> set[tuple[Any, ...]]:
    tags = filter(graphs.is_loss_tag, graph.walk())
    return {(type(tag.params["family"]), tag.params["roles"], tag.line) for tag in tags}


def _check_real(loss: LossFunction, names: list[str], leaves: list[Any]) -> None:
    for name, leaf in zip(names, leaves):
        if jnp.issubdtype(jax.typeof(leaf).dtype, jnp.complexfloating):
            raise TypeError(
                f"The parameter params{name} of {describe(loss)} is complex. This call needs "
                "its two parts as real arrays."
            )


def _check_result(loss: LossFunction, result: Any, has_aux: bool) -> None:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise TypeError(
            f"With has_aux=True, {describe(loss)} must return a pair (loss, aux). "
            "Return one, or leave out has_aux."
        )
    scalar = result[0] if has_aux else result
    if not isinstance(scalar, jax.ShapeDtypeStruct):
        remedy = "Pass has_aux=True." if is_pair and not has_aux else "Return one number."
        raise TypeError(
            f"{describe(loss)} returns a {type(scalar).__name__}, not a scalar. {remedy}"
        )
    if scalar.shape or not jnp.issubdtype(scalar.dtype, jnp.inexact):
        raise _no_real_scalar(loss, scalar)


def _check_scalar(loss: LossFunction, program: Program) -> None:
    """A complex scalar will do only if a derivative rule makes it real."""
    scalar = jax.tree.leaves(program.source.result)[0]
    if not jnp.issubdtype(scalar.dtype, jnp.floating):
        raise _no_real_scalar(loss, scalar)


def _no_real_scalar(loss: LossFunction, scalar: Any) -> ValueError:
    return ValueError(
        f"{describe(loss)} returns {scalar.dtype} values of shape {scalar.shape}, not a real "
        "scalar. Reduce them, for example with `.mean()`, and take the real part."
    )


def no_loss_error(loss: LossFunction, program: Program) -> NoLossError:
    """The error for a `loss` in whose `program` the search found nothing."""
    if program.purpose is None:
        return NoLossError(
            f"No tagged loss in {describe(loss)} reaches the scalar that it returns, so its "
            "curvature is undefined. Compute the scalar from the values of a tagged loss."
        )
    if program.unknown:
        return NoLossError(
            f"{describe(loss)} calls no tagged loss, and what it computes at "
            f"{', '.join(program.unknown)} is no cross-entropy, and no convex function of each of "
            "a model's outputs. So it has no Gauss-Newton matrix. If it is convex, write it with "
            "`kfac_tags.convex_loss`. To leave it out, write the other terms with the losses of "
            "kfac_tags. Otherwise use `hessian`, `kfac` or `empirical_fisher`."
        )
    return NoLossError(
        f"{describe(loss)} has no parameter to train: the scalar that it returns has a derivative "
        "in none. Compute it from floating-point arrays in `params`, and leave some unfrozen."
    )
