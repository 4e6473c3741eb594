"""The rules by which the optimizer tunes itself. They see numbers only, and no parameters.

Step size and momentum minimise a quadratic approximation of the loss, and the damping follows
Levenberg-Marquardt (Martens and Grosse, 2015, sections 6.5 and 7). On a noisy batch that fits the
batch and not the data. So the optimizer measures how well each step's approximation predicts the
next batch. As far as it does not, the gradient is averaged and the step is bounded. The constants
were chosen on the MNIST autoencoder, and on small convnets and transformers.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from kfac_tags._base.numerics import ratio

LONGEST_AVERAGE = 50  # steps that the gradient is averaged over, on noisy batches
LOOKAHEAD = 0.1  # of the batch's own gradient, added to that average as in Nesterov's method
MOST_MOMENTUM = 0.9  # on noisy batches
# Longer early steps inflate a transformer's weights, and it does not recover.
RADIUS = 0.03  # the longest step, as a part of the parameters' norm
MOST_SHARE = 0.1  # the largest `δᵀGδ`, as a part of the loss that is left
SHARE_PER_PROGRESS = 8.0  # that part, against the part by which the loss falls in a step
LEAST_EXPONENT = 0.02  # the loss is taken to fall at least like step ** -LEAST_EXPONENT
# Wide factors from few rows understate the curvature in their weak directions.
LEAST_DAMPING = (1e-3, 0.3)  # the range of its floor on noisy batches, in mean eigenvalues
MOST_DAMPING = 1e4
PERIOD = 5  # steps between changes of the damping, and between measurements on noisy batches
DOUBLINGS = (20, 80)  # the steps at which that period doubles on noisy batches
JUMP = 100.0  # a loss that rises by this factor means that the data has changed
OUTLIER = 1e4  # a batch whose loss is higher by this factor is skipped
EXPONENT_AFTER_JUMP = 2.0  # stands in while the slower average still holds the old loss
SETTLE = 5  # steps that all measure their approximation


class TuningState(NamedTuple):
    """Running estimates. Checkpoints hold the names of the fields, so they cannot change.

    The comments are those of the natural rule. On a loss, SPRING predicts the next batch's in
    `slope`, and keeps its step's fall in `bend` and the largest curvature so far in `stiffness`.
    On a density, it keeps the last variance in `bend`, one over the rate in `stiffness`, the
    steps that it has tuned in `slope`, and how long it still heeds an overshoot in `untagged`.
    """

    damping: Array  # 0 until there is a curvature to set it by
    untagged: Array  # the curvature of the untagged terms along the last direction
    stiffness: Array  # the Rayleigh quotient `ΔᵀGΔ / ΔᵀPΔ`, averaged over the measurements
    noise: Array  # from 0 to 1: how far the approximations have missed the next batch's slope
    slope: Array  # along the last step, at its end, as its approximation predicts it
    bend: Array  # the curvature along the last step, or 0 if that was not measured
    recent: Array  # the loss that is left, averaged over a sixteenth of the steps so far
    earlier: Array  # and over a quarter


class Quadratic(NamedTuple):
    """The approximation `slopes @ c + c @ curvature @ c / 2` of the step `c[0] Δ + c[1] δ_last`."""

    slopes: Array
    tagged: Array  # the part of the curvature that the tagged losses make
    other: Array  # that of untagged terms and weight decay
    lengths: Array  # the inner products of the two directions
    damping: Array
    measured: Array  # if not, only the curvature along Δ is known, from earlier steps

    @property
    def curvature(self) -> Array:
        return self.tagged + self.other + self.damping * self.lengths

    def change(self, multiples: Array) -> Array:
        """The predicted change of the objective over the step with the `multiples` `c`."""
        return self.slopes @ multiples + multiples @ self.curvature @ multiples / 2


def init(dtype: Any) -> TuningState:
    """The estimates before the first step, which takes its batch to be noisy."""
    state = TuningState(*(jnp.zeros((), dtype) for _ in TuningState._fields))
    return state._replace(noise=jnp.ones((), dtype))


def noise_level(state: TuningState) -> Array:
    """1 on noisy batches; near 0 where the approximation holds, as on a full batch."""
    return jnp.clip(5 * state.noise, 1e-6, 1)


def age(state: TuningState, count: Array) -> Array:
    """The steps since the start, or about those since the loss last jumped.

    After a jump, `earlier` gains `4 / count` of the new loss at each step, and so counts them.
    """
    since = count / 4 * ratio(state.earlier, state.recent)
    return jnp.where(state.recent > 4 * state.earlier, since.astype(count.dtype), count)


def average_decay(state: TuningState, count: Array) -> Array:
    """The decay of the gradient's average on noisy batches."""
    return 1 - 1 / jnp.minimum(5 + age(state, count) / 10, LONGEST_AVERAGE).astype(
        state.noise.dtype
    )


def averaging(state: TuningState, count: Array) -> tuple[Array, Array]:
    """The decay of the gradient's average, and the part of the gradient that is added to it."""
    return average_decay(state, count) * noise_level(state), LOOKAHEAD * noise_level(state)


def _period(state: TuningState, count: Array) -> Array:
    doublings = (age(state, count) >= jnp.array(DOUBLINGS)).sum()
    return jnp.where(noise_level(state) < 1, PERIOD, PERIOD * 2**doublings)


def ends_period(state: TuningState, count: Array) -> Array:
    """Whether step `count` is one at which the damping is adapted."""
    return (count + 1) % _period(state, count) == 0


def damping_factor(state: TuningState, count: Array) -> Array:
    """What the damping is multiplied by after a period of good predictions."""
    return (0.95 ** _period(state, count)).astype(state.damping.dtype)


def needs_inverses(state: TuningState, count: Array) -> Array:
    """Whether the damping has just moved, and fast enough to leave the inverses behind."""
    return (count % PERIOD == 0) & (noise_level(state) < 0.5)


def needs_measurement(state: TuningState, count: Array) -> Array:
    """Whether the step measures the curvature along its directions on the batch.

    On noisy batches the trust region decides most steps, and an estimate serves as well.
    """
    return ends_period(state, count) | (age(state, count) < SETTLE) | (noise_level(state) < 1)


def outlier_limit(state: TuningState) -> Array:
    """The loss above which a batch is skipped, since the running means would hold it for long."""
    usual = jnp.maximum(state.recent, state.earlier)
    return jnp.where(usual > 0, OUTLIER * usual, jnp.inf)


def after_outlier(state: TuningState, suboptimality: Array) -> TuningState:
    """Raises the limit after a batch above it, so that a lasting change of the data gets in."""
    limit = outlier_limit(state)
    is_outlier = jnp.isfinite(suboptimality) & (suboptimality > limit)
    raised = jnp.maximum(limit, jnp.sqrt(limit) * jnp.sqrt(suboptimality))
    return state._replace(recent=jnp.where(is_outlier, raised, state.recent))


def began_with_outlier(state: TuningState, count: Array, suboptimality: Array) -> Array:
    """Whether the second batch shows the first to be an outlier, which had none to compare with."""
    return (count == 1) & (OUTLIER * suboptimality < state.recent)


def observe(state: TuningState, count: Array, slope: Array, suboptimality: Array) -> TuningState:
    """Takes in a new batch: its `slope` along the last step, and the loss that is left."""
    miss = jnp.minimum(ratio(jnp.abs(slope - state.slope), state.bend, state.noise), 1)
    has_jumped = suboptimality > JUMP * jnp.maximum(state.recent, state.earlier)
    return observe_size(state, count, suboptimality)._replace(
        damping=jnp.where(has_jumped, 0, state.damping),
        noise=state.noise + (miss - state.noise) / 4,
    )


def observe_size(state: TuningState, count: Array, left: Array) -> TuningState:
    """Takes the loss that is `left` on a new batch into its two averages."""
    has_jumped = left > JUMP * jnp.maximum(state.recent, state.earlier)
    horizon = jnp.where(has_jumped, 1, 1 + age(state, count) / 16).astype(left.dtype)
    # In a run's first steps the age cannot show that `recent` stands for one skipped batch.
    is_void = (state.recent > JUMP * state.earlier) & (state.recent > JUMP * left)
    recent = jnp.where(is_void, state.earlier, state.recent)
    return state._replace(
        recent=recent + (left - recent) / horizon,
        earlier=state.earlier + (left - state.earlier) / (1 + count / 4).astype(left.dtype),
    )


def bound_damping(
    state: TuningState, mean_eigenvalue: Array, unit: Array, width: float
) -> TuningState:
    """Keeps the damping between its floor and its ceiling.

    Args:
        unit: the curvature that the floor is a part of.
        width: that of a typical factor, divided by the rows that one batch gives it.
    """
    damping = jnp.where(state.damping > 0, state.damping, mean_eigenvalue)
    floor = min(max(0.08 * width**2, LEAST_DAMPING[0]), LEAST_DAMPING[1])
    least, most = floor * noise_level(state), MOST_DAMPING
    return state._replace(damping=jnp.clip(damping, least * unit, most * mean_eigenvalue))


def adapt_damping(state: TuningState, count: Array, change: Array, predicted: Array) -> Array:
    """Levenberg-Marquardt. It moves faster where the ratio can be trusted."""
    factor = damping_factor(state, count) ** (5 - 4 * noise_level(state))
    gain = ratio(-change, -predicted)
    return state.damping * jnp.where(gain > 0.75, factor, jnp.where(gain >= 0.25, 1, 1 / factor))


def minimise(
    state: TuningState, quadratic: Quadratic, rate: Array | None, momentum: Array | None
) -> Array:
    """The step size and the momentum that minimise `quadratic`, but for those that are given."""
    (a, b), (_, d) = quadratic.curvature
    first, second = quadratic.slopes
    if momentum is None:
        if rate is None:
            # What is left of the last step beside Δ. If that is only rounding, they are parallel.
            left = d - b * ratio(b, a)
            momentum = ratio(first * ratio(b, a) - second, jnp.where(left > 1e-4 * d, left, 0))
        else:
            momentum = ratio(-second - rate * b, d)
        momentum = jnp.clip(momentum, 0, quadratic.measured * MOST_MOMENTUM / noise_level(state))
    if rate is None:
        rate = jnp.maximum(ratio(-first - momentum * b, a), 0)
    return jnp.stack([rate, momentum])


def exponent(state: TuningState) -> Array:
    """The `a` of a loss that falls like `step ** -a`."""
    # The two averages lag by about 1/17 and 1/5 of the steps.
    return jnp.log(ratio(state.earlier, state.recent, 1)) / 0.17


def slowness(state: TuningState, fast: float) -> Array:
    """1 while the loss falls slowly. It is ½ where the `exponent` is `fast`, and then vanishes."""
    return 1 / (1 + (jnp.maximum(exponent(state), 0) / fast) ** 4)


def budget(state: TuningState, count: Array) -> Array:
    """The largest `δᵀGδ` on noisy batches, as a part of the loss that is left."""
    power = jnp.where(age(state, count) < count, EXPONENT_AFTER_JUMP, exponent(state))
    progress = jnp.maximum(power, LEAST_EXPONENT) / (age(state, count) + 1).astype(power.dtype)
    return jnp.minimum(SHARE_PER_PROGRESS * progress, MOST_SHARE)


def shrinkage(
    state: TuningState,
    count: Array,
    quadratic: Quadratic,
    step: Array,
    averaged: Array,
    norm: Array,
    has_other_terms: bool,
) -> Array:
    """The factor that brings `step` into the trust region.

    Args:
        averaged: `ΔᵀFΔ` under the averaged K-FAC matrix, which a small batch may fall short of.
        norm: of the parameters; infinite if a long step cannot leave the approximation's range.
        has_other_terms: whether the objective has weight decay or an untagged term.
    """
    # `recent` knows only the tagged losses. If there are other terms, they may fall by more.
    gain = ratio((quadratic.slopes @ step) ** 2, 2 * step @ quadratic.curvature @ step)
    left = jnp.maximum(state.recent, gain) if has_other_terms else state.recent
    spent = jnp.maximum(step @ quadratic.tagged @ step, step[0] ** 2 * averaged)
    by_loss = jnp.sqrt(ratio(budget(state, count) * left, spent, jnp.inf))
    by_length = ratio(
        RADIUS * norm, jnp.sqrt(jnp.maximum(step @ quadratic.lengths @ step, 0)), jnp.inf
    )
    return jnp.minimum(jnp.minimum(by_loss, by_length) / noise_level(state), 1)


def record(state: TuningState, quadratic: Quadratic, step: Array, size: Array) -> TuningState:
    """Notes what the approximation predicts for the end of `step`. `size` is `ΔᵀPΔ`."""
    quotient = (state.stiffness + ratio(quadratic.tagged[0, 0], size, state.stiffness)) / 2
    slope = quadratic.slopes @ step + step @ (quadratic.tagged + quadratic.other) @ step
    curvature = quadratic.measured * (step @ quadratic.curvature @ step)
    return state._replace(stiffness=quotient, slope=slope, bend=curvature)
