"""How SPRING tunes itself on a density, such as a wavefunction's.

There is no loss to check a step against, only the next samples' gradient. In the first steps, the
rate rises while that still falls along the last direction, and drops if it has turned. Later that
test would be misled, since a Markov chain's next samples resemble those that the step was fitted
to. So the rate then falls slowly, and a shrinking radius bounds the move of the parameters. Lengths
are root mean square changes of the log-density, so the units of the energy do not matter.
"""

import jax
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
_RADIUS, _RADIUS_STEPS, _RADIUS_EXPONENT = 0.25, 80, 0.6  # the longest move of the parameters
_FIRST_DAMPING = 1e-2
_SLACK, _SLACK_STEPS = 1.2, 300  # the damping comes to allow so much more than the radius
_EARLY_STEPS, _SEARCH_STEPS = 12, 60  # the gain of the rate's search halves, and then fades
_RATE_EXPONENT = 0.4  # of the rate's later fall
_SUSPECT_STEPS = 2  # after an overshoot, in which another one cuts the rate
_MOST_MOMENTUM, _MOMENTUM_STEPS = 0.95, 15
_FAST_EXPONENT = 8.0  # a variance that falls like the step to minus this needs no momentum


def damping(tuned: TuningState, divides_gradient: bool) -> Array:
    """Under it, a step as long as the last one moves the parameters by about the radius.

    Args:
        divides_gradient: whether the gradient is divided by the damping, which loses digits.
    """
    least = jnp.finfo(tuned.damping.dtype).eps ** (0.5 if divides_gradient else 1)
    return jnp.maximum(jnp.where(tuned.damping > 0, tuned.damping, _FIRST_DAMPING), least)


def momentum(tuned: TuningState) -> Array:
    """It rises as the run settles. While the variance falls fast, old directions only mislead.

    In the first steps, it would let the density collapse before a state has found its signs.
    """
    most = jnp.minimum(1 - 1 / (1 + (tuned.slope / _MOMENTUM_STEPS) ** 2), _MOST_MOMENTUM)
    return most * tuning.slowness(tuned, _FAST_EXPONENT)


def _rate_factor(
    tuned: TuningState, slope: Array, variance: Array, felt: Array
) -> tuple[Array, Array]:
    """What the rate is multiplied by, and for how many steps another overshoot would cut it.

    Args:
        slope: of the new samples' energy, against the last direction.
        variance: of the new direction on the new samples.
        felt: that of the last direction on them.
    """
    age, larger = tuned.slope, jnp.maximum(variance, felt)
    agreement = jnp.clip(ratio(slope, jnp.sqrt(felt) * jnp.sqrt(larger)), -1, 1)
    gain = _EARLY_STEPS / (_EARLY_STEPS + age) / (1 + (age / _SEARCH_STEPS) ** 2)
    fall = _RATE_EXPONENT * tuning.slowness(tuned, _FAST_EXPONENT) / (_SEARCH_STEPS + age)

    # An unstable rate turns the slope and lengthens it, at every other step if the radius holds it
    # back. A rare sample does so once, and if that counted, a long run's rate would dwindle away.
    overshoot = -ratio(slope, jnp.maximum(felt, tuned.bend))
    is_suspect = (overshoot > 1) & (-slope > tuned.recent)
    is_unstable = jnp.where(age < _EARLY_STEPS, is_suspect, (overshoot > 1) & (tuned.untagged > 0))
    factor = jnp.where(is_unstable, 1 / (1 + overshoot), jnp.exp(gain * agreement - fall))
    return factor, jnp.where(is_suspect, _SUSPECT_STEPS, jnp.maximum(tuned.untagged - 1, 0))


def move(
    context: StepContext,
    tuned: TuningState,
    problem: Problem,
    directions: tuple[Leaves, Leaves],
    momentum: Array,
) -> tuple[Move, TuningState]:
    """The step against the first of two `directions`. The second is that of the last step."""
    (new, last), age = directions, tuned.slope
    # The first is the variance of the local energy, as far as the parameters can explain it.
    both = {i: jnp.stack([new[i], last[i]]) for i in new}
    variance, felt = jax.vmap(lambda a: (problem.centred(problem.times(a)) ** 2).sum())(both)
    length, size = jnp.sqrt(variance), dot(new, new)
    slope = dot(context.observed.evaluation.gradient, last)
    factor, suspicion = _rate_factor(tuned, slope, variance, felt)
    wanted = ratio(factor, tuned.stiffness, ratio(_FIRST_LENGTH, length))
    radius = _RADIUS * (1 + age / _RADIUS_STEPS) ** -_RADIUS_EXPONENT
    most = jnp.minimum(ratio(_LONGEST, length, jnp.inf), ratio(radius, jnp.sqrt(size), jnp.inf))

    given = context.value("learning_rate")
    direction = {i: -context.multiplier(i) * a for i, a in new.items()}
    rate = jnp.minimum(wanted, most) if given is None else given
    found, (used, _) = context.move(direction, {}, size, rate, momentum)
    # While a bound holds the steps back, the search must not raise the rate without end.
    kept = jnp.where(age < _SEARCH_STEPS, jnp.minimum(wanted, 2 * used), wanted)
    # Early steps are safer near the gradient. Later, short and exact ones leave less variance.
    allowed = radius * (1 + _SLACK * age / (age + _SLACK_STEPS))
    tuned = tuning.observe_size(tuned, age.astype(int), variance)
    return found, tuned._replace(
        damping=(used * length / allowed) ** 2,
        stiffness=ratio(jnp.ones_like(used), kept),
        untagged=suspicion,
        bend=variance,
        slope=age + 1,
    )
