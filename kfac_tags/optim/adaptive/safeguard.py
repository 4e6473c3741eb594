"""SPRING on a loss: a backtracking line search, and Levenberg-Marquardt damping.

The direction solves the batch's damped Gauss-Newton system exactly. So the loss falls along it, and
the ratio of that fall to the predicted one says how far the system can be trusted.
"""

import jax.numpy as jnp
from jax import Array, lax

from kfac_tags._base.numerics import ratio
from kfac_tags.blocks.layout import Leaves
from kfac_tags.kernels.reductions import dot
from kfac_tags.optim.adaptive.tuning import TuningState
from kfac_tags.optim.step import Move, StepContext

_MOST_HALVINGS = 10  # of a step, after which the parameters stay where they are
_LEAST_GAIN = 1e-4  # Armijo's condition: the part of the predicted fall that a step must reach
_FALL, _RISE = 3.0, 2.0  # of the damping, after a good and after a poor prediction
_MOST_DAMPING = 1e6  # in units of the largest curvature so far


def bound_damping(context: StepContext, tuned: TuningState) -> TuningState:
    """Starts the damping at the curvature along the residual, and keeps it in range of that.

    For least squares, that curvature is the squared gradient over twice the loss.
    """
    gradient, _, suboptimality = context.observed.evaluation
    assert suboptimality is not None
    unit = jnp.maximum(tuned.stiffness, ratio(dot(gradient, gradient), 2 * suboptimality))
    damping = jnp.where(tuned.damping > 0, tuned.damping, unit)
    damping = jnp.clip(damping, jnp.finfo(unit.dtype).eps * unit, _MOST_DAMPING * unit)
    return tuned._replace(damping=damping, stiffness=unit)


def search(
    context: StepContext, direction: Leaves, correction: Leaves, damping: Array
) -> tuple[Move, Array]:
    """The longest move that lowers the loss enough, and the factor for the next damping.

    The moves lie on the parabola `rate · direction + rate² · correction`, which follows a curved
    valley. A correction that is longer than the direction cannot be trusted, and is left out.
    """
    batch, (gradient, loss, _) = context.objective.batch, context.observed.evaluation
    given, momentum = context.value("learning_rate"), context.value("momentum")
    assert loss is not None and momentum is not None
    first = jnp.ones_like(damping) if given is None else given
    size, slope = dot(direction, direction), dot(gradient, direction)
    curvature = jnp.maximum(-slope - damping * size, 0)
    longest = context.move(direction, {}, size, first, momentum)[1][0]
    is_trusted = dot(correction, correction) < size

    def move(rate: Array) -> Move:
        curved = {
            i: a + jnp.where(is_trusted, rate * correction[i], 0) for i, a in direction.items()
        }
        return context.move(curved, {}, dot(curved, curved), rate, momentum)[0]

    def halved(state: tuple[Array, Array]) -> tuple[Array, Array]:
        rate = longest / 2 ** state[0]
        fall = (loss - batch.loss(move(rate).params).astype(loss.dtype)).astype(damping.dtype)
        predicted = -rate * (slope + rate * curvature / 2)
        return state[0] + 1, jnp.where(jnp.isfinite(fall), ratio(fall, predicted), 0)

    tries, gain = lax.while_loop(
        lambda state: (state[1] < _LEAST_GAIN) & (state[0] <= _MOST_HALVINGS),
        halved,
        (jnp.zeros_like(damping), jnp.zeros_like(damping)),
    )
    rate = jnp.where(gain < _LEAST_GAIN, 0, longest / 2 ** (tries - 1))
    by_gain = jnp.where(gain > 0.75, 1 / _FALL, jnp.where(gain < 0.25, _RISE, 1))
    factor = jnp.where(tries > 1, _RISE**tries, by_gain)
    return move(rate), factor
