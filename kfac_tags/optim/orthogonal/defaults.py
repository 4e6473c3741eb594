"""The orthogonal rule's settings, as functions of the length of the run.

The length is None if it is not known. It is an array inside `optax.inject_hyperparams`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from kfac_tags.optim.schedules import Length, Setting, built_in_schedule

DAMPING = 0.02  # It matters little.
CURVATURE_PERIOD = 4
# Most settings have one value up to this many steps, and then follow a power of the length.
_SHORT_RUN, _OPEN_RUN = 200, 1000  # the second stands in for a length that is not known
_OPEN_WARM_UP = 10  # steps, in a run of unknown length
# The slow momentum averages over a span of steps, so many of which make up the run.
_SLOW_SPANS, _LEAST_SLOW_SPAN, _MOST_SLOW_SPAN = 35, 20, 500
_SLOW_SHARE, _SLOW_RAMP = 0.6, 10  # its largest share, and the spans until it has that
# The largest step of a pretrained parameter over its own size, as a part of the default rate.
# Longer steps make a language model forget, and Adam's on tables and scales do the most damage.
FINE_TUNING_HIDDEN, FINE_TUNING_OTHERS = 0.02, 0.02
# A fresh head shows that the task is new, and batch norm keeps a long step from shifting the layers
# after it.
FINE_TUNING_NORMALISED = 0.4


class Momenta(NamedTuple):
    """The decays of the running averages in one step, and the share of the slow one."""

    fast: Any
    slow: Any
    slow_share: Any
    adam_first: Any
    adam_second: Any


def _shrinkage(steps: Any, power: float) -> Any:
    """1 in a short run, and less in a longer one. A plain number stays one, also under `jit`."""
    ratio = (_OPEN_RUN if steps is None else steps) / _SHORT_RUN
    return (jnp.maximum(ratio, 1) if isinstance(ratio, Array) else max(ratio, 1)) ** -power


def peak_rate(total_steps: Length) -> Any:
    """The largest learning rate of the run. The best one falls with the length."""
    return 0.05 if total_steps is None else 0.1 * _shrinkage(total_steps, 0.3)


def rate(total_steps: Length, given: Setting | None, count: Array) -> Any:
    """The learning rate after `count` steps. A `given` number is the peak of a run that ends."""
    if callable(given):
        return given(count)
    if total_steps is not None:
        peak = peak_rate(total_steps) if given is None else given
        return peak * built_in_schedule(total_steps, count)
    if given is not None:
        return given
    return (
        peak_rate(None) * jnp.minimum((count + 0.5) / _OPEN_WARM_UP, 1) * _shrinkage(count, 1 / 2)
    )


def momenta(total_steps: Length, momentum: Setting | None, count: Array) -> Momenta:
    """A longer run has time to average more batches. The user's `momentum` is the only one.

    The slow momentum's share rises slowly, since the first gradients say little of the later ones.
    """
    adam_second = 1 - jnp.maximum(0.1 * _shrinkage(total_steps, 1), 1e-3)
    if momentum is not None:
        given = momentum(count) if callable(momentum) else momentum
        return Momenta(given, 1.0, 0.0, given, adam_second)
    length = _OPEN_RUN if total_steps is None else total_steps
    span = jnp.clip(length / _SLOW_SPANS, _LEAST_SLOW_SPAN, _MOST_SLOW_SPAN)
    share = _SLOW_SHARE * jnp.minimum(count / (_SLOW_RAMP * span), 1)
    adam_first = 1 - jnp.maximum(0.3 * _shrinkage(total_steps, 1 / 3), 0.1)
    return Momenta(0.7, 1 - 1 / span, share, adam_first, adam_second)


def whitened_share(total_steps: Length) -> Any:
    """The share of a step that the short side's root multiplies again, after orthogonalising.

    It lengthens the step where the gradient is small. Much of what lies there is noise, and more so
    in a long run, which has learned the rest.
    """
    return jnp.clip(0.75 * _shrinkage(total_steps, 1 / 3) / _shrinkage(None, 1 / 3), 0.4, 0.75)


def factor_decay(total_steps: Length) -> Any:
    """What is left of the gradient's factors after each step."""
    return 1 - 0.05 * _shrinkage(total_steps, 1 / 2)


def weight_decay(total_steps: Length) -> Any:
    """The decoupled decay of the hidden blocks."""
    return 0.0 if total_steps is None else 0.05 * _shrinkage(total_steps, 1 / 4)


def table_decay(total_steps: Length) -> Any:
    """The decay of a table's rows in the steps that do not see them, over the hidden blocks'.

    In a long run, a row remembers a fixed part of the run, and so a rare one is not wiped out.
    """
    return jnp.minimum(4, 10 * _shrinkage(total_steps, 0.45))
