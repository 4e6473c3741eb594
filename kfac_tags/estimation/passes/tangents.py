"""Pushes a direction through a model to its losses' inputs, though it may have no forward mode."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from kfac_tags._base import devices
from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.graph_matcher.facts import loss_inputs
from kfac_tags.kernels.reductions import dot
from kfac_tags.tracer.forward_mode import Substitutes
from kfac_tags.tracer.tracing import can_compile

Backward = Callable[[list[Array]], Leaves]  # from the losses' inputs to the parameters
MOST_PASSES = 512  # backward, one for each output, that an exact tangent may take
# JAX differentiates these, but may be unable to transpose what that gives.
_DOUBTFUL = (
    "while",
    "custom_vjp",
    "ragged",
    "shard_map",
    "callback",
    "ffi",
    "pallas",
    "swap",
    "get",
    "hi_",
)


def push(
    analysis: Analysis,
    backward: Backward,
    forward_mode: Callable[[Substitutes, Leaves], list[Array]],
    inputs: list[Array],
    direction: Leaves,
    exactly: bool,
) -> list[Array]:
    """The tangents of the losses' `inputs`. If wanted `exactly`, an approximation is reported."""

    # The transpose of the backward pass reuses the forward pass, and needs no forward mode.
    def transposed(direction: Leaves) -> list[Array]:
        return jax.linear_transpose(backward, inputs)(direction)[0]

    if _is_plain(analysis) or can_compile(transposed, direction):
        return transposed(direction)
    substitutes = Substitutes(analysis.graph, analysis.params.values(), loss_inputs(analysis.tags))
    if exactly and not substitutes.follow_backward_rules:
        if sum(a.size for a in inputs) <= MOST_PASSES:
            return _by_elements(backward, inputs, direction)
        substitutes.report()
    return forward_mode(substitutes, direction)


def _is_plain(analysis: Analysis) -> bool:
    """Whether the backward pass is known to be a linear function that JAX can transpose."""
    if any(node.checkpoints for node in analysis.path):
        return False
    inside = (inner for node in analysis.path for body in node.bodies for inner in body.walk())
    names = {node.name for node in (*analysis.path, *inside)}
    return not any(word in name for name in names for word in _DOUBTFUL)


def _by_elements(backward: Backward, inputs: list[Array], direction: Leaves) -> list[Array]:
    """Each element's tangent, from a backward pass of its own."""
    flat, unravel = ravel_pytree(inputs)

    def element(index: Array) -> Array:
        one = unravel(jax.nn.one_hot(index, flat.size, dtype=flat.dtype))
        return dot(backward(list(map(devices.typed_like, one, inputs))), direction)

    return unravel(lax.map(element, jnp.arange(flat.size)).astype(flat.dtype))
