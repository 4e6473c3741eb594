"""How SPRING tunes itself on a density, such as a wavefunction's.

There is no loss to check a step against, only the next samples' gradient. In the first steps, the
rate rises while that still falls along the last direction, and drops if it has turned. Later that
test would be misled, since a Markov chain's next samples resemble those that the step was fitted
to. So the rate then falls like one over the steps, unless the variance is falling fast. Lengths are
root mean square changes of the log-density, so the units of the energy do not matter.
"""

import jax.numpy as jnp
from jax import Array

from kfac_tags._base.numerics import ratio
from kfac_tags.blocks.layout import Leaves
from kfac_tags.kernels.reductions import dot
from kfac_tags.optim.adaptive import tuning
from kfac_tags.optim.adaptive.tuning import TuningState
from kfac_tags.optim.least_squares.problem import Problem
from kfac_tags.optim.step import Move, StepContext

_FIRST_LENGTH, _LONGEST = 0.03, 0.5  # of a step
_RADIUS, _HALF_RADIUS_STEPS = 0.25, 200  # the longest move of the parameters
_FIRST_DAMPING = 1e-2
_EARLY_STEPS, _SEARCH_STEPS = 4, 50  # the gain of the rate's search halves, and then fades
_HALF_RATE_STEPS = 60
_OVERSHOOT = 1.5  # a slope that turns and grows so many times corrects the rate at once
_MOST_MOMENTUM, _MOMENTUM_STEPS = 0.95, 20
_FAST_EXPONENT = 8.0  # a variance that falls like the step to minus this needs no momentum


def damping(tuned: TuningState, divides_gradient: bool) -> Array:
    """Under it, a step as long as the last one moves the parameters by at most the radius.

    Args:
        divides_gradient: whether the gradient is divided by the damping, which loses digits.
    """
    least = jnp.finfo(tuned.damping.dtype).eps ** (0.5 if divides_gradient else 1)
    return jnp.maximum(jnp.where(tuned.damping > 0, tuned.damping, _FIRST_DAMPING), least)


def momentum(tuned: TuningState) -> Array:
    """It rises as the run settles. While the variance falls fast, old directions only mislead."""
    most = jnp.minimum(tuned.slope / (tuned.slope + _MOMENTUM_STEPS), _MOST_MOMENTUM)
    return most * tuning.slowness(tuned, _FAST_EXPONENT)


def move(
    context: StepContext,
    tuned: TuningState,
    problem: Problem,
    directions: tuple[Leaves, Leaves],
    momentum: Array,
) -> tuple[Move, TuningState]:
    """The step against the first of two `directions`. The second is that of the last step."""
    (new, last), gradient = directions, context.observed.evaluation.gradient
    # The variance of the local energy, as far as the parameters can explain it.
    variance, size = (problem.centred(problem.times(new)) ** 2).sum(), dot(new, new)
    length, radius = jnp.sqrt(variance), _RADIUS / (1 + tuned.slope / _HALF_RADIUS_STEPS)

    slope, age = dot(gradient, last), tuned.slope
    agreement = jnp.clip(ratio(slope, length * jnp.sqrt(tuned.bend)), -1, 1)
    gain = _EARLY_STEPS / (_EARLY_STEPS + age) / (1 + (age / _SEARCH_STEPS) ** 2)
    fall = tuning.slowness(tuned, _FAST_EXPONENT) / (_HALF_RATE_STEPS + age)
    overshoot = -ratio(slope, jnp.maximum(tuned.bend, tuned.recent))
    # An unstable rate overshoots at each step. A rare sample does so once, and if that counted, the
    # rate of a long run would dwindle to nothing.
    has_overshot, is_searching = overshoot > _OVERSHOOT, age < _SEARCH_STEPS
    is_unstable = has_overshot & ((tuned.untagged > 0) | is_searching)
    change = jnp.where(is_unstable, 1 / (1 + overshoot), jnp.exp(gain * agreement - fall))
    wanted = ratio(change, tuned.stiffness, ratio(_FIRST_LENGTH, length))
    most = jnp.minimum(ratio(_LONGEST, length, jnp.inf), ratio(radius, jnp.sqrt(size), jnp.inf))

    given = context.value("learning_rate")
    direction = {i: -context.multiplier(i) * a for i, a in new.items()}
    rate = jnp.minimum(wanted, most) if given is None else given
    found, (used, _) = context.move(direction, {}, size, rate, momentum)
    # While a bound holds the steps back, the search must not raise the rate without end.
    kept = jnp.where(is_searching, jnp.minimum(wanted, 2 * used), wanted)
    tuned = tuning.observe_size(tuned, age.astype(int), variance)
    return found, tuned._replace(
        damping=(used * length / radius) ** 2,
        stiffness=ratio(jnp.ones_like(used), kept),
        untagged=has_overshot.astype(variance.dtype),
        bend=variance,
        slope=age + 1,
    )
