"""Chooses how to push a direction through a model, for not every model has a forward mode."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from kfac_tags.estimation.analysis import Analysis

F = TypeVar("F", bound=Callable[..., Any])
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


def has_forward_mode(analysis: Analysis) -> bool:
    """Whether the model is free of `custom_vjp`, whose forward mode traces but does not compile."""
    return not any("custom_vjp" in name for name in _primitives(analysis))


def _primitives(analysis: Analysis) -> set[str]:
    inside = (inner for node in analysis.path for body in node.bodies for inner in body.walk())
    return {node.name for node in (*analysis.path, *inside)}


def is_plain(analysis: Analysis) -> bool:
    """Whether the backward pass is known to be a linear function that JAX can transpose."""
    if any(node.checkpoints for node in analysis.path):
        return False
    return not any(word in name for name in _primitives(analysis) for word in _DOUBTFUL)


def first_that_traces(ways: Sequence[F], *args: Any) -> F | None:
    """The first of `ways` that JAX can trace on `args`."""
    for way in ways:
        try:
            jax.eval_shape(way, *args)
        except Exception:  # Each primitive that lacks a rule fails in a way of its own.
            continue
        return way
    return None
