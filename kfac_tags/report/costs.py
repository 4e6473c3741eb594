"""What a K-FAC step costs, counted from its jaxpr without running it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from kfac_tags._base.flags import lenient
from kfac_tags.blocks import statistics
from kfac_tags.blocks.damping import damped_inverse
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.factors.measure import measure
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.graph_matcher.flops import count_flops
from kfac_tags.tracer.dataflow import Flow
from kfac_tags.tracer.graph import Var
from kfac_tags.tracer.tracing import trace


class Costs(NamedTuple):
    """FLOPs are those of products, convolutions and decompositions.

    `Optimizer.explain` gives its own state and step. That step includes the inverses.
    """

    gradient_flops: int
    step_flops: int  # the gradient, new factors and the preconditioned gradient
    inverse_flops: int
    state_bytes: int  # of the default optimizer: sums, inverses, last step and gradient's average
    largest_array: jax.ShapeDtypeStruct


def _count(function: Callable[..., Any], *args: Any, axes: Any = None) -> tuple[int, set[Var]]:
    """The FLOPs of `function`, and the values that its results need."""
    graph = trace(function, args, axes).graph()
    needed = Flow(graph, derivatives=False).upstream(graph.outputs)
    return count_flops(graph, needed), needed


def _bytes(a: Any) -> int:
    return a.size * getattr(a.dtype, "itemsize", 0)


def _largest(arrays: set[Var]) -> jax.ShapeDtypeStruct:
    largest = max(arrays, key=lambda a: (_bytes(a), a.shape, str(a.dtype)))  # ties are stable
    return jax.ShapeDtypeStruct(largest.shape, largest.dtype)


def _gradient_flops(analysis: Analysis, params: Any, batch: Any) -> int:
    def gradient(params: Any, batch: Any) -> Any:
        return Forward(analysis, params, batch).value_and_grad()[2]

    return _count(gradient, params, batch, axes=analysis.options.axis_name)[0]


@lenient
def count_step_costs(
    analysis: Analysis, step: Callable[..., Any], params: Any, state: Any, batch: Any
) -> Costs:
    """The costs of an optimizer's `step(params, state, batch)`."""
    flops, arrays = _count(step, params, state, batch, axes=analysis.options.axis_name)
    held = sum(map(_bytes, jax.tree.leaves(state)))
    return Costs(_gradient_flops(analysis, params, batch), flops, 0, held, _largest(arrays))


@lenient
def count_costs(analysis: Analysis, params: Any, batch: Any) -> Costs:
    """The costs of a plain K-FAC step."""
    sums = jax.eval_shape(lambda: statistics.empty_state(analysis.layout))
    inverse = jax.eval_shape(statistics.estimate, sums)

    def step(params: Any, batch: Any, inverse: statistics.Curvature) -> Any:
        forward = Forward(analysis, params, batch)
        direction = statistics.multiply(analysis.layout, inverse, forward.value_and_grad()[2])
        return direction, measure(forward, jax.random.key(0)).state()

    step_flops, arrays = _count(step, params, batch, inverse, axes=analysis.options.axis_name)
    dampings = dict.fromkeys(analysis.layout.weights, 1.0)
    vector = sum(var.size for var in analysis.params.values()) * analysis.layout.dtype.itemsize
    return Costs(
        _gradient_flops(analysis, params, batch),
        step_flops,
        _count(lambda curvature: damped_inverse(curvature, dampings), inverse)[0],
        sum(map(_bytes, jax.tree.leaves((sums, inverse)))) + (1 + analysis.has_objective) * vector,
        _largest(arrays),
    )
