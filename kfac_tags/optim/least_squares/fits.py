"""How SPRING tunes itself on a loss.

Where each batch is the whole problem, it is the Levenberg-Marquardt method with a line search. A
step on a noisy batch would fit that batch alone. So, like the natural rule, it measures how well
each step predicts the next batch. As far as it does not, the steps share a momentum, keep a least
damping, and change the outputs by no more than the run's progress warrants.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.numerics import ratio
from kfac_tags.blocks.layout import Leaves
from kfac_tags.kernels.reductions import dot
from kfac_tags.optim.adaptive import tuning
from kfac_tags.optim.adaptive.step_size import usual_norm
from kfac_tags.optim.adaptive.tuning import TuningState
from kfac_tags.optim.least_squares.bending import bent
from kfac_tags.optim.least_squares.problem import Problem
from kfac_tags.optim.least_squares.systems import System
from kfac_tags.optim.step import Move, StepContext

_MOST_HALVINGS = 10  # of a step, after which the parameters stay where they are
_LEAST_GAIN = 1e-4  # Armijo's condition: the part of the predicted fall that a step must reach
_FULL_GAIN = 0.95  # a step that reaches this part needs no bending
_FALL, _RISE = 3.0, 2.0  # of the damping, after a good and after a poor prediction
_MOST_DAMPING = 1e6  # in units of the largest curvature so far
_BOLD_STEPS, _FAST_EXPONENT = 50, 4.0  # a loss falls fast if it goes like the step to minus this
_FIRST_RADIUS = 0.3  # the first damping keeps a step below this part of the parameters' norm
_RADIUS = 0.06  # on noisy batches, the damping keeps a direction below this part of the parameters
_MOST_RISE = 10.0  # a batch counts as if its loss were at most so many usual ones
_BUDGET = 0.3  # of the natural rule's, whose steps are less alike from batch to batch
_NEWTON_STEPS = 4.0  # an affine model takes this part of Newton's step, over the steps so far


class _Trial(NamedTuple):
    """The state of the line search."""

    count: Array  # type: ignore[assignment]
    gain: Array  # the fall of the loss, over the predicted one
    loss: Array
    correction: Leaves


def screen(context: StepContext, tuned: TuningState) -> tuple[Array, TuningState]:
    """Whether the batch is an outlier, and the state that notes it in `untagged` if it is skipped.

    The next batch that is as high shows that the data has changed, and gets in.
    """
    left = context.observed.evaluation.suboptimality
    assert left is not None
    limit = jnp.maximum(tuning.outlier_limit(tuned), _MOST_RISE * tuned.untagged)
    is_outlier = jnp.isfinite(left) & (left > limit)
    return is_outlier, tuned._replace(untagged=jnp.where(is_outlier, left, 0))


def observe(context: StepContext, tuned: TuningState) -> TuningState:
    """Compares the batch's loss with the one that the last step ended at, on its own batch."""
    _, loss, left = context.observed.evaluation
    assert loss is not None and left is not None
    is_first = (tuned.recent == 0) | (left > tuning.outlier_limit(tuned))
    is_first |= tuning.began_with_outlier(tuned, context.updates, left)
    tuned = tuned._replace(
        noise=jnp.where(is_first, 0, tuned.noise),
        bend=jnp.where(is_first, 0, tuned.bend),
        recent=jnp.where(is_first, left, tuned.recent),
        earlier=jnp.where(is_first, left, tuned.earlier),
    )
    clipped = jnp.minimum(left, _MOST_RISE * jnp.maximum(tuned.recent, tuned.earlier))
    return tuning.observe(tuned, context.updates, loss.astype(left.dtype), clipped)


def _caution(context: StepContext, tuned: TuningState) -> Array:
    """From 0 on a full batch to 1 on noisy ones.

    Fresh batches alone are no reason for it. Where the labels are exact, fitting each batch in turn
    converges fast. So it waits for a run's first steps to pass, and for the loss to fall slowly.
    """
    age = jnp.minimum((context.updates + 1).astype(tuned.noise.dtype) / _BOLD_STEPS, 1)
    return tuning.noise_level(tuned) * age**2 * tuning.slowness(tuned, _FAST_EXPONENT)


def momentum(context: StepContext, tuned: TuningState) -> Array:
    """Zero on a full batch, and on noisy ones the decay of the natural rule's average."""
    return _caution(context, tuned) * tuning.average_decay(tuned, context.updates)


def bound_damping(context: StepContext, tuned: TuningState) -> TuningState:
    """Starts the damping at the curvature along the residual, and keeps it in range of that.

    For least squares, that curvature is the squared gradient over twice the loss.
    """
    gradient, _, left = context.observed.evaluation
    assert left is not None
    along = ratio(dot(gradient, gradient), 2 * left)
    unit = jnp.maximum(tuned.stiffness, along)
    norm = usual_norm(context.objective)
    # A network may hardly feel its residual at first. Long steps would then saturate it for good.
    first = 0 if context.objective.batch.analysis.is_affine else left / (_FIRST_RADIUS * norm) ** 2
    damping = jnp.where(tuned.damping > 0, tuned.damping, jnp.maximum(unit, first))
    bounding = tuned.recent / (_RADIUS * norm) ** 2
    # A batch's own curvature biases its step, by less as the damping and the momentum grow.
    least = _caution(context, tuned) * jnp.minimum(bounding, along * (1 + context.updates / 10))
    least *= jnp.maximum(ratio(left, _MOST_RISE * tuned.recent), 1)
    least = jnp.maximum(least, jnp.finfo(unit.dtype).eps ** 1.25 * unit)
    most = _MOST_DAMPING * jnp.maximum(unit, first)
    return tuned._replace(damping=jnp.clip(damping, least, most), stiffness=unit)


def _noisy_rate(context: StepContext, tuned: TuningState, curvature: Array, damped: Array) -> Array:
    """The rate on noisy batches, for a direction of that `curvature` without and with damping.

    An affine model has one optimum to settle on, and Newton's steps average the noise best if they
    shrink like one over their number. A network that is held to that stops learning too soon.
    """
    budget = _BUDGET * tuning.budget(tuned, context.updates) * tuned.recent
    rate = jnp.sqrt(ratio(budget, curvature, jnp.inf))
    if not context.objective.batch.analysis.is_affine:
        return rate
    steps = (tuning.age(tuned, context.updates) + 1).astype(rate.dtype)
    return jnp.minimum(rate, ratio(_NEWTON_STEPS * damped, steps * curvature, jnp.inf))


def search(
    context: StepContext,
    tuned: TuningState,
    problem: Problem,
    system: System,
    direction: Leaves,
    momentum: Array,
) -> tuple[Move, TuningState]:
    """The longest move along `direction` that lowers the loss enough, and the next damping.

    On noisy batches, only a loss that is not finite shortens the move that the budget allows.
    """
    batch, (gradient, loss, _) = problem.batch, context.observed.evaluation
    assert loss is not None
    image, level = problem.times(direction), _caution(context, tuned)
    slope, curvature, is_noisy = dot(gradient, direction), (image**2).sum(), level > 0.5
    loss, size = loss.astype(curvature.dtype), dot(direction, direction)
    if (given := context.value("learning_rate")) is None:
        damped = curvature + tuned.damping * (1 - momentum) * size
        given = jnp.minimum(_noisy_rate(context, tuned, curvature, damped) / level, 1)
    longest = context.move(direction, {}, size, given, momentum)[1][0]

    def move(rate: Array, correction: Leaves) -> Move:
        curved = {
            i: a + ratio(context.multiplier(i) * correction[i], rate) for i, a in direction.items()
        }
        return context.move(curved, {}, dot(curved, curved), rate, momentum)[0]

    def halved(old: _Trial) -> _Trial:
        rate = longest / 2**old.count
        predicted = -rate * (slope + rate * curvature / 2)

        def trial(correction: Leaves) -> tuple[Leaves, Array]:
            moved = move(rate, correction)
            return moved.step, batch.loss(moved.params).astype(loss.dtype)

        enough = jnp.where(is_noisy, jnp.inf, loss - _FULL_GAIN * predicted)
        correction, found = bent(problem, system, rate * image, trial, enough)
        gain = jnp.where(is_noisy, 1, ratio(loss - found, predicted))
        return _Trial(old.count + 1, jnp.where(jnp.isfinite(found), gain, 0), found, correction)

    zero = jnp.zeros_like(loss)
    last = lax.while_loop(
        lambda state: (state.gain < _LEAST_GAIN) & (state.count <= _MOST_HALVINGS),
        halved,
        _Trial(zero, zero, zero, {i: jnp.zeros_like(a) for i, a in direction.items()}),
    )
    has_failed = last.gain < _LEAST_GAIN
    rate = jnp.where(has_failed, 0, longest / 2 ** (last.count - 1))
    end = jnp.where(has_failed, loss, last.loss)

    by_gain = jnp.where(last.gain > 0.75, 1 / _FALL, jnp.where(last.gain < 0.25, _RISE, 1))
    factor = jnp.where(last.count > 1, _RISE**last.count, by_gain)
    # A change within the rounding of the loss is no sign of another batch.
    scale = jnp.abs(loss - end) + batch.analysis.rounding**0.5 * jnp.abs(loss)
    tuned = tuned._replace(damping=factor * tuned.damping, slope=end, bend=scale)
    return move(rate, last.correction), tuned
