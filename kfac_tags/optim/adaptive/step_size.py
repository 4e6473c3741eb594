"""The natural rule's step size and momentum, as set or as tuned on the batch."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from kfac_tags._base.numerics import ratio
from kfac_tags.blocks.layout import Leaves
from kfac_tags.estimation.passes.forward import Forward
from kfac_tags.kernels.reductions import dot
from kfac_tags.optim.adaptive import quadratic, tuning
from kfac_tags.optim.adaptive.damping import adapt_damping
from kfac_tags.optim.adaptive.tuning import Quadratic, TuningState
from kfac_tags.optim.observation import Objective
from kfac_tags.optim.schedules import Due, when
from kfac_tags.optim.settings import Settings
from kfac_tags.optim.step import Move, StepContext


class TuningDue(NamedTuple):
    """Whether a step measures its quadratic approximation, and whether it adapts the damping."""

    measurement: Due = False
    damping: Due = False


def due(settings: Settings, tuned: TuningState, count: Array) -> TuningDue:
    """What step `count` has to tune."""
    return TuningDue(
        tuning.needs_measurement(tuned, count) if settings.averages else settings.tunes,
        settings.damping is None and tuning.ends_period(tuned, count),
    )


def average_gradient(
    context: StepContext, tuned: TuningState, old: Leaves
) -> tuple[Leaves, Leaves]:
    """The gradient that the step follows, and the new average. That is empty if none is kept."""
    gradient = context.observed.evaluation.gradient
    if not context.settings.averages:
        return gradient, {}
    keep, ahead = tuning.averaging(tuned, context.steps)
    average = {i: keep * old[i] + (1 - keep) * g for i, g in gradient.items()}
    return {i: average[i] + ahead * g for i, g in gradient.items()}, average


def choose_move(
    context: StepContext,
    tuned: TuningState,
    work: TuningDue,
    damping: Array,
    size: Array,
    direction: Leaves,
    last: Leaves,
) -> tuple[Move, TuningState]:
    """The step along `direction`, which is `Δ = -P⁻¹g` of `size` `ΔᵀPΔ`, and the `last` step."""
    rate, momentum = context.value("learning_rate"), context.value("momentum")
    if not context.settings.tunes:
        assert rate is not None and momentum is not None
        return context.move(direction, last, size, rate, momentum)[0], tuned

    approximation, tuned = _approximate(
        context, tuned, work.measurement, [direction, last], size, damping
    )
    best_rate, momentum = _best_multiples(context, tuned, approximation, size)
    move, multiples = context.move(direction, last, size, best_rate, momentum)
    tuned = tuning.record(tuned, approximation, multiples, size)
    if work.damping is not False:
        predicted = approximation.change(multiples)
        tuned = adapt_damping(context, tuned, work.damping, predicted, move.params)
    return move._replace(rate=best_rate if rate is None else rate), tuned


def _approximate(
    context: StepContext,
    tuned: TuningState,
    measured: Due,
    directions: list[Leaves],
    size: Array,
    damping: Array,
) -> tuple[Quadratic, TuningState]:
    """The quadratic approximation of the objective in the plane of the two `directions`."""
    objective, lengths = context.objective, quadratic.inner_products(directions)

    def curvatures(forward: Forward) -> tuple[Array, Array]:
        return quadratic.gauss_newton(forward, directions), quadratic.untagged(forward, directions)

    def estimated() -> tuple[Array, Array]:
        corner = jnp.zeros_like(lengths).at[0, 0]
        return corner.set(tuned.stiffness * size), corner.set(tuned.untagged * lengths[0, 0])

    tagged, untagged = when(measured, lambda: objective.batch.mean(curvatures), estimated)
    slopes = jnp.stack([dot(context.observed.evaluation.gradient, d) for d in directions])
    other = untagged + objective.penalty_form(directions)
    approximation = Quadratic(slopes, tagged, other, lengths, damping, jnp.asarray(measured))
    return approximation, tuned._replace(untagged=ratio(untagged[0, 0], lengths[0, 0]))


def _best_multiples(
    context: StepContext, tuned: TuningState, approximation: Quadratic, size: Array
) -> tuple[Array, Array]:
    """The step size and the momentum that minimise `approximation` within the trust region."""
    rate, momentum = context.value("learning_rate"), context.value("momentum")
    step = tuning.minimise(tuned, approximation, rate, momentum)
    if rate is not None and context.settings.damping is not None:
        return step[0], step[1]
    slopes, _, other, lengths, damping, _ = approximation
    averaged = size - other[0, 0] - damping * lengths[0, 0]
    # A fixed momentum adds up the new part of many steps, so that part gets less room.
    bounded = step if momentum is None else step.at[1].set(0) / jnp.sqrt(1 - momentum**2)
    objective, norm = context.objective, usual_norm(context.objective)
    norm = jnp.full_like(norm, jnp.inf) if objective.batch.analysis.is_affine else norm
    others = objective.batch.analysis.has_untagged_term or bool(objective.weight_decay)
    factor = tuning.shrinkage(tuned, context.steps, approximation, bounded, averaged, norm, others)
    if rate is not None:
        best = ratio(-slopes @ bounded, bounded @ approximation.curvature @ bounded, 1)
        factor = jnp.clip(best, 0, factor)
    return factor * step[0], step[1] * (factor if momentum is None else 1)


def usual_norm(objective: Objective) -> Array:
    """The parameters' norm. Weights near zero count as if they had half the usual initial size."""
    layout, params = objective.batch.analysis.layout, objective.params
    usual = sum(block.source.shape[0] * block.source.shape[2] for block in layout.blocks)
    return jnp.sqrt(jnp.maximum(dot(params, params), max(usual, 1) / 4))
