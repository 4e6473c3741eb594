"""How SPRING tunes itself on a density, such as a wavefunction's.

There is no loss to check a step against, only the next samples' gradient. In the first steps, the
rate drops if that has turned against the last direction, and rises if the two agree closely. A weak
agreement shows nothing, since a Markov chain's next samples resemble those that the step was fitted
to. Later the rate falls slowly: the noise of a step vanishes with the variance by itself. Lengths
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

_FIRST_LENGTH, _LONGEST = 0.03, 0.7  # of a step
_RADIUS_STEPS, _RADIUS_EXPONENT = 100, 0.75  # a move of the parameters starts about 1 long
_FIRST_DAMPING = 1e-2
_MOST_OVERFIT = 100.0  # a direction's variance on the next samples, over that on its own
_EARLY_STEPS, _SEARCH_STEPS = 12, 60  # the gain of the rate's search halves, and then fades
_CHANCE, _RISE = 0.5, 3.0  # the agreement above which the rate rises, and how steeply
_RATE_STEPS, _RATE_EXPONENT = 50, 0.4  # of the rate's later fall
_MOST_MOMENTUM, _MOMENTUM_STEPS = 0.95, 5
_FAST_EXPONENT = 8.0  # a variance that falls like the step to minus this needs no momentum


def damping(tuned: TuningState, divides_gradient: bool) -> Array:
    """Under it, a step as long as the last one moves the parameters by about the radius.

    Args:
        divides_gradient: whether the gradient is divided by the damping, which loses digits.
    """
    least = jnp.finfo(tuned.damping.dtype).eps ** (0.5 if divides_gradient else 1)
    return jnp.maximum(jnp.where(tuned.damping > 0, tuned.damping, _FIRST_DAMPING), least)


def momentum(tuned: TuningState) -> Array:
    """It rises as the run settles. While the variance falls fast, old directions only mislead."""
    most = jnp.minimum(tuned.slope / (tuned.slope + _MOMENTUM_STEPS), _MOST_MOMENTUM)
    return most * tuning.slowness(tuned, _FAST_EXPONENT)


def _rate_factor(
    tuned: TuningState, slope: Array, variance: Array, felt: Array
) -> tuple[Array, Array]:
    """What the rate is multiplied by, and whether the last step overshot.

    Args:
        slope: of the new samples' energy, against the last direction.
        variance: of the new direction on the new samples.
        felt: that of the last direction on them.
    """
    age = tuned.slope
    agreement = jnp.clip(
        ratio(slope, jnp.sqrt(felt) * jnp.sqrt(jnp.maximum(variance, felt))), -1, 1
    )
    push = jnp.minimum(agreement, 0) + _RISE * jnp.maximum(agreement - _CHANCE, 0)
    gain = _EARLY_STEPS / (_EARLY_STEPS + age) / (1 + (age / _SEARCH_STEPS) ** 2)
    fall = _RATE_EXPONENT * tuning.slowness(tuned, _FAST_EXPONENT) / (_RATE_STEPS + age)

    # An unstable rate turns the slope and lengthens it at each step. A rare sample does so once,
    # and if that counted, the rate of a long run would dwindle to nothing.
    overshoot = -ratio(slope, jnp.maximum(felt, jnp.maximum(tuned.bend, tuned.recent)))
    is_unstable = (overshoot > 1) & ((tuned.untagged > 0) | (age < _EARLY_STEPS))
    return jnp.where(is_unstable, 1 / (1 + overshoot), jnp.exp(gain * push - fall)), overshoot > 1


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
    length, slope = jnp.sqrt(variance), dot(context.observed.evaluation.gradient, last)
    factor, has_overshot = _rate_factor(tuned, slope, variance, felt)
    wanted = ratio(factor, tuned.stiffness, ratio(_FIRST_LENGTH, length))

    if (rate := context.value("learning_rate")) is None:
        rate = jnp.minimum(wanted, ratio(_LONGEST, length, jnp.inf))
    direction = {i: -context.multiplier(i) * a for i, a in new.items()}
    found, (used, _) = context.move(direction, {}, dot(new, new), rate, momentum)
    radius = (1 + age / _RADIUS_STEPS) ** -_RADIUS_EXPONENT
    overfit = jnp.clip(ratio(felt, tuned.bend), 1, _MOST_OVERFIT)
    tuned = tuning.observe_size(tuned, age.astype(int), variance)
    return found, tuned._replace(
        damping=overfit * (used * length / radius) ** 2,
        # While a bound holds the steps back, the rate must not run away.
        stiffness=ratio(jnp.ones_like(used), jnp.minimum(wanted, 2 * used)),
        untagged=has_overshot.astype(variance.dtype),
        bend=variance,
        slope=age + 1,
    )
