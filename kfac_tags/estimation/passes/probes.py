"""The cotangents that each mode sends back from the losses.

Summed over the passes, their outer products are the losses' curvature: exactly, on average, or,
in the empirical mode, as far as the model fits the data.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_tags.estimation.analysis.analysis import Analysis
from kfac_tags.estimation.passes.by_example import Cotangents, scaled
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.estimation.passes.whitening import coloured, weighted
from kfac_tags.graph_matcher.batch.axes import Subaxis
from kfac_tags.graph_matcher.facts import loss_inputs
from kfac_tags.kernels.mapping import add_up
from kfac_tags.tags.families import Loss
from kfac_tags.tracer.graph import Var

AxisParts = list[tuple[int, bool]]  # a shape, and whether the indices of each axis share a pass


def signs(key: Array, like: Array) -> Array:
    """Random ±1. They have less variance than sampled labels, and take one bit each."""
    words = jax.random.bits(key, (-(-like.size // 32), 1), jnp.uint32)
    bits = (words >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return (1 - 2 * bits.astype(like.dtype)).ravel()[: like.size].reshape(like.shape)


def sampled(forward: Forward, key: Array) -> Cotangents:
    keys = (jax.random.fold_in(key, i) for i in itertools.count())
    return [coloured(f, [signs(next(keys), a) for a in f.inputs]) for f in forward.losses]


def gradients(forward: Forward) -> Cotangents:
    """The derivative of each loss value with respect to its inputs, without its weight."""

    def of(loss: Loss, line: str) -> tuple[Array, ...]:
        if loss.targets is None and loss.family.needs_targets:
            raise ValueError(
                f'The gradients of examples, as in mode="empirical", need targets, and the loss at '
                f"{line} was tagged without them. Pass them to the tag."
            )
        return jax.grad(lambda inputs: loss.family.values(inputs, loss.targets).sum())(loss.inputs)

    return [of(loss, tag.line) for loss, tag in zip(forward.losses, forward.analysis.tags)]


def empirical(forward: Forward, key: Array) -> Cotangents:
    """Each example's gradient, with a random sign that keeps coupled examples apart."""
    rows, dtype = forward.analysis.examples, forward.analysis.layout.dtype
    sign = signs(key, jnp.zeros(rows.count, dtype))
    return scaled(forward, list(map(weighted, forward.losses, gradients(forward))), sign)


def _passes(parts: AxisParts | None) -> int:
    return 0 if parts is None else math.prod(n for n, shared in parts if not shared)


def example_parts(shape: tuple[int, ...], subaxis: Subaxis | None) -> AxisParts:
    """`shape` as [before, example, after], of which only the examples share a backward pass."""
    size = subaxis.size if subaxis else 1
    inner = subaxis.stride * math.prod(shape[subaxis.axis + 1 :]) if subaxis and size > 1 else 1
    return [(math.prod(shape) // (size * inner), False), (size, True), (inner, False)]


def _exact_parts(analysis: Analysis, by_example: bool) -> list[AxisParts | None]:
    def parts(var: Var, number: int) -> AxisParts:
        if by_example:
            return example_parts(var.stacked_shape, analysis.examples.of_loss[number])
        return analysis.row_map.independent(var, analysis.tags[number].params["family"].event_ndim)

    trained = analysis.match.facts.trained | {use.y for use in analysis.match.elementwise}
    return [
        parts(var, number) if var in trained and var.size else None
        for number, tag in enumerate(analysis.tags)
        for var in loss_inputs([tag])
    ]


def count_passes(analysis: Analysis, by_example: bool = False) -> int:
    """The backward passes that one update of the curvature takes."""
    return sum(map(_passes, _exact_parts(analysis, by_example))) if analysis.mode == "exact" else 1


def _exact(forward: Forward, by_example: bool = False) -> tuple[int, Callable[[Array], Cotangents]]:
    """The number of passes, and the cotangents of each: one column of each independent row."""
    every = _exact_parts(forward.analysis, by_example)
    starts = list(itertools.accumulate(map(_passes, every), initial=0))

    def column(parts: AxisParts | None, index: Array, like: Array) -> Array:
        if parts is None:
            return jnp.zeros_like(like)
        one = jax.nn.one_hot(index, _passes(parts), dtype=like.dtype)
        one = one.reshape([1 if shared else n for n, shared in parts])
        return jnp.broadcast_to(one, [n for n, _ in parts]).reshape(like.shape)

    def cotangents(index: Array) -> Cotangents:
        places = iter(zip(every, starts))
        return [
            coloured(f, [column(p, index - at, a) for a, (p, at) in zip(f.inputs, places)])
            for f in forward.losses
        ]

    return starts[-1], cotangents


def sum_exact(
    forward: Forward, statistic: Callable[[Cotangents], Any], by_example: bool = False
) -> Any:
    """The sum of `statistic` over the exact passes, in the memory of one."""
    count, cotangents = _exact(forward, by_example)
    return add_up(lambda index: statistic(cotangents(index)), jnp.arange(max(count, 1)))
